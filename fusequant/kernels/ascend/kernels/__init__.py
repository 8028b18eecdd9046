"""TileLang kernels for the vector cores, in SIMD form. Importing any of them imports TileLang."""
