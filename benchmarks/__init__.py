"""The benchmark. Run `python -m benchmarks` from the repository root, on a GPU."""
