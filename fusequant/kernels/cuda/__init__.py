"""The CUDA back ends. Importing a file of device code imports TileLang or the CuTe DSL, so only the compiler does."""
