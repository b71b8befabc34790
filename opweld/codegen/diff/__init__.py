"""Compare two versions of a set of ops, and say which changes would break a caller."""
