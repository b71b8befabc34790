"""Files as located nodes, with the diagnostics that point into them."""
