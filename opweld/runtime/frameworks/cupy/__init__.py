"""CuPy arrays, and other libraries' arrays in CUDA memory, run the kernels."""
