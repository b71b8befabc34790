"""JAX arrays and tracers. A call is staged as one primitive, which XLA runs later."""
