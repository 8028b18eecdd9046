"""TileLang programs for any CUDA GPU. Importing one imports TileLang."""
