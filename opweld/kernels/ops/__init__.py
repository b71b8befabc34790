"""The built-in ops: their plans, references, kernels and composites' bodies."""
