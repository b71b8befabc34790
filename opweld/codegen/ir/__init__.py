"""The frozen form of a checked library: its ops, their gradients and their formulas."""
