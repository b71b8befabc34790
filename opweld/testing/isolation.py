"""Hold composites' bodies to their declarations, by running them in another process.

That process imports the library with freshly rendered code in place of its `generated/` folder,
which may be stale, broken or missing. `dry_run.py` is its program.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..codegen.frontend.library import Loaded
from ..codegen.ir.ops import Library, Op
from ..codegen.source.diagnostics import FaultCode, Report, Severity, Source, Span, brief

TIME_LIMIT_SECONDS = 300
_PROGRAM = "from opweld.testing import dry_run; dry_run.main()"


class Finding(NamedTuple):
    """A fault in the body of `op`: at a line of Python, at an output, or else at `composite`."""

    folder: Path
    op: str
    code: FaultCode
    message: str
    hint: str = ""
    line: tuple[Path, int] | None = None
    output: str | None = None
    severity: Severity = "error"


def check_composites(sound: Sequence[tuple[Path, Loaded]], report: Report) -> None:
    libraries = {folder: loaded.library for folder, loaded in sound if loaded.library}
    entries: dict[tuple[Path, str], tuple[Op, Span]] = {
        (folder, op.name): (op, body.span)
        for folder, loaded in sound
        for fields, op in loaded.declared
        if loaded.library and op and op.composite and (body := fields.get("composite"))
    }
    if not entries:
        return
    for fault in _run_in_subprocess(libraries, next(iter(entries))):
        op, span = entries[fault.folder, fault.op]
        span = next((output.span for output in op.outputs if output.name == fault.output), span)
        span = _python_span(*fault.line) if fault.line else span
        report.add(fault.severity, span, fault.code, fault.message, fault.hint)


def _run_in_subprocess(libraries: dict[Path, Library], current: tuple[Path, str]) -> list[Finding]:
    import pickle  # These are slow to import, and most libraries have no composite.
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory(prefix="opweld-") as scratch:
        log = Path(scratch, "log")
        log.touch()
        try:
            done = subprocess.run(
                [sys.executable, "-B", "-P", "-c", _PROGRAM, scratch],
                input=pickle.dumps(libraries),
                capture_output=True,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                timeout=TIME_LIMIT_SECONDS,
                check=False,
            )
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            ending = f"ended Python with status {done.returncode}"
            ending += f": {brief(last)}" if last else ""
        except subprocess.TimeoutExpired:
            ending = f"did not finish in {TIME_LIMIT_SECONDS} s"
        findings: list[Finding] = []
        with log.open("rb") as file:  # The op being run, or a finding, or None at the very end.
            while file.peek():
                if (record := pickle.load(file)) is None:
                    return findings
                if isinstance(record, Finding):
                    findings.append(record)
                else:
                    current = record
    return [*findings, Finding(*current, "body-fails", f"running `{current[1]}` {ending}")]


def _python_span(path: Path, number: int) -> Span:
    lines = tuple(path.read_text("utf-8-sig", "replace").split("\n"))
    text = "".join(lines[number - 1 : number])
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    indent = len(text) - len(text.lstrip())
    return Span(Source(str(shown), lines), number, indent + 1, len(text.strip()))
