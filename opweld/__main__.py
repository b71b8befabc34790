"""`python -m opweld` is the `opweld` command."""

from .codegen.cli import main

if __name__ == "__main__":
    main()
