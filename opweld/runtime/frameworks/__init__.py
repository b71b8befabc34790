"""A folder for each framework. Its `framework` module has the `FRAMEWORK` that `registry` loads."""
