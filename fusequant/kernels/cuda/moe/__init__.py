"""Routing, and the expert path around its GEMMs."""
