"""CUDA sources, and beside each family its launch plans and NumPy references."""
