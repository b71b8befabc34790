"""Ops written as a formula: read it, differentiate it, and write it as CUDA and as NumPy."""
