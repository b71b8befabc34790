"""`opweld test`, and how it, `build` and `bench` find their ops."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..codegen.source import project
from ..codegen.source.diagnostics import count
from .app import BY_DEFAULT, app, complain, read_or_stop

if TYPE_CHECKING:
    from ..testing.libraries import Subject

Folder = Annotated[
    Path | None,
    typer.Argument(help=f"A folder with an ops.yaml. {BY_DEFAULT} Outside one, the built-in ops."),
]
Ops = Annotated[list[str] | None, typer.Option("--op", help="Only this op. May be repeated.")]


def open_ops(folder: Path | None, names: list[str] | None) -> list[Subject]:
    """The ops of the library that a command was pointed at, imported and ready to call."""
    from ..testing import libraries

    folders = [folder] if folder else project.libraries_near(Path.cwd()) or [project.BUILT_IN]
    read_or_stop(folders)
    gc.enable()  # These commands run a library's own code, on large arrays.
    return libraries.subjects(folders, names or ())


@app.command("test")
def run_tests(
    folder: Folder = None,
    op: Ops = None,
    calls: Annotated[int, typer.Option(min=1, help="How many calls to draw for each op.")] = 24,
    seed: Annotated[int, typer.Option(help="Another seed draws other calls.")] = 0,
    kernels: Annotated[
        bool, typer.Option(help="Run the kernels: on the GPU, or else on an emulator.")
    ] = True,
    require_kernels: Annotated[
        bool, typer.Option("--require-kernels", help="Fail an op if any kernel is not run.")
    ] = False,
) -> None:
    """Test ops against their references, finite differences and InferMeta."""
    from ..testing import checks, kernel_checks
    from ..testing.faults import Fault, GpuLostError

    if require_kernels and not kernels:
        raise project.UsageError("--require-kernels cannot go with --no-kernels")
    subjects = open_ops(folder, op)
    level = kernel_checks.level(kernels)
    passed = failed = incomplete = 0
    for subject in subjects:
        try:
            result = checks.check_subject(subject, calls, seed, level)
            if require_kernels:
                checks.require_kernels(result)
            print(f"ok    {result}", flush=True)
            incomplete += bool(result.not_run)
            passed += 1
        except Fault as fault:
            print(f"FAIL  {fault}\n", flush=True)
            failed += 1
            if isinstance(fault, GpuLostError):
                complain("A crash leaves the GPU unusable to this process, so testing stops here.")
                break
    note = "; kernels were emulated" if level == "emulated" and passed > incomplete else ""
    if level in ("planned", "skipped"):
        note = "; no kernel was run"
    elif incomplete:
        note += f"; {count(incomplete, 'op has', 'ops have')} kernels that were NOT RUN"
    print(f"{count(passed, 'op')} passed, {failed} failed{note}")
    if failed:
        raise typer.Exit(1)
