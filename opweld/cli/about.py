"""`opweld doctor` and `opweld schema`: commands that read no declarations."""

from __future__ import annotations

from ..codegen.emit.schema import json_schema
from .app import app


@app.command()
def doctor() -> None:
    """Show the backends, the card, the versions, and what to install."""
    from .findings import print_findings

    print_findings()


@app.command()
def schema() -> None:
    """Print the op language's JSON Schema, for an editor."""
    print(json_schema(), end="")
