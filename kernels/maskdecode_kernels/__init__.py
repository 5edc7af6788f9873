"""The byte machine and its CPU and CUDA drivers: integer arrays in, integer arrays out."""
