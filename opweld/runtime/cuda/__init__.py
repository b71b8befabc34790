"""Compile, load and launch CUDA kernels."""
