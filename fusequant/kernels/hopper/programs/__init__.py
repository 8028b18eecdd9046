"""TileLang programs that need sm_90a. Importing one imports TileLang."""
