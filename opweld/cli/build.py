"""`opweld build`, and the options that choose calls for it and for `bench`."""

from __future__ import annotations

import tempfile
from typing import Annotated

import typer

from ..codegen.source.diagnostics import count
from ..codegen.source.project import UsageError
from .app import app, complain
from .test import Folder, Ops, open_ops

Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", help="A dimension, as H=4096 or B=8x2048. May be repeated."),
]
DTypes = Annotated[
    list[str] | None,
    typer.Option("--dtype", help="As bfloat16, or for one symbol W=float32. May be repeated."),
]
Attributes = Annotated[
    list[str] | None, typer.Option("--set", help="An attribute, as eps=1e-5. May be repeated.")
]
Without = Annotated[
    list[str] | None, typer.Option(help="An optional input to leave out. May be repeated.")
]
Length = Annotated[int, typer.Option(min=1, max=4096, help="How many tensors each list has.")]


@app.command()
def build(
    folder: Folder = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(help="As sm_90. May be repeated. By default, this machine's GPU."),
    ] = None,
    op: Ops = None,
    size: Sizes = None,
    dtype: DTypes = None,
    attribute: Attributes = None,
    without: Without = None,
    length: Length = 4,
) -> None:
    """Compile kernels into the cache ahead of time. It needs no GPU."""
    from rich.console import Console
    from rich.progress import track

    from ..runtime.cuda import cache, nvrtc
    from ..testing import compiling, planning
    from ..testing.faults import Fault, blamed_on
    from .selection import Selection

    local = planning.local_device()
    known = planning.ARCHITECTURES | ({f"sm_{local.capability}": local} if local else {})
    for name in (name for name in arch or () if name not in known):
        raise UsageError(f"--arch: `{name}` is unknown; expected one of {', '.join(known)}")
    devices = [known[name] for name in arch] if arch else [local] if local else []
    if not devices:
        raise UsageError(f"there is no GPU here, so name one with --arch: {', '.join(known)}")
    selection = Selection(size or (), dtype or (), attribute or (), without or (), length)
    specs = selection.specs(open_ops(folder, op), every_dtype=True)
    try:
        nvrtc.version()
        cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()  # The cache ignores a failed write.
    except (ImportError, OSError) as error:
        cause = (
            f"cannot write to the cache {cache.folder()}: " if isinstance(error, OSError) else ""
        )
        complain(f"error: {cause}{error}")
        raise typer.Exit(1) from None

    variants = []
    faults: list[Fault] = []
    for spec in specs:
        function, arguments = spec.subject.function, spec.arguments(data=False)
        try:
            with blamed_on("plan", vars(function)["op"]):
                variants += compiling.distinct(
                    planned
                    for device in devices
                    for training in (False, True)
                    for planned in planning.plans(
                        function, arguments, device, differentiate=training
                    )
                )
        except Fault as fault:
            if isinstance(fault.__cause__, NotImplementedError):
                complain(f"{spec.subject.op.name}: skipped: {fault.__cause__}")
            else:
                faults.append(fault)
    variants = compiling.distinct(variants)
    outcomes = compiling.compile_all(variants)
    faults += filter(
        None,
        track(
            outcomes, "Compiling", len(variants), console=Console(stderr=True), disable=not variants
        ),
    )
    # One mistake in a source fails every variant of every op in it.
    for message in {
        str(fault).partition("\n")[2] or str(fault): str(fault) for fault in faults
    }.values():
        complain(message)
    if faults:
        raise typer.Exit(1)
    targets = ", ".join(f"sm_{device.capability}" for device in devices)
    print(f"{count(len(variants), 'kernel variant')} for {targets} in {cache.folder()}")
