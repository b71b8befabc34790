"""From the IR to Python, CUDA, NumPy, YAML and the JSON Schema."""
