"""Scaled dot-product attention: its reference, and a launch plan and sources for each backend."""
