"""Read YAML, check it, freeze it into an IR, and render the templates."""
