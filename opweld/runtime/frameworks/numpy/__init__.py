"""NumPy arrays, and other libraries' arrays in host memory, run the reference."""
