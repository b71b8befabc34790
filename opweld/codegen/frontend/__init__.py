"""From entries to the IR, with every check."""
