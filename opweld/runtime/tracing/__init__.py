"""A composite's body as a graph: traced once, and then replayed, differentiated or explained."""
