"""GEMMs on the block-scaled tensor cores."""
