"""`opweld bench`."""

from __future__ import annotations

from typing import Annotated

import typer

from .app import app, complain
from .build import Attributes, DTypes, Length, Sizes, Without
from .test import Folder, open_ops


@app.command()
def bench(
    op: Annotated[str, typer.Argument(help="The op's name.")],
    folder: Folder = None,
    size: Sizes = None,
    dtype: DTypes = None,
    attribute: Attributes = None,
    without: Without = None,
    length: Length = 4,
) -> None:
    """Time an op on the GPU, against the time that copying its bytes would take."""
    from ..testing import planning
    from ..testing.faults import Fault, blamed_on
    from .selection import Selection

    selection = Selection(size or (), dtype or (), attribute or (), without or (), length)
    specs = selection.specs(open_ops(folder, [op]), every_dtype=False)
    if not (device := planning.local_device()):
        complain("error: `bench` needs a GPU and CuPy, and found none. See `opweld doctor`")
        raise typer.Exit(1)
    from .measuring import timing

    try:
        with blamed_on("copy", vars(specs[0].subject.function)["op"]):
            ceiling = timing.copy_bytes_per_microsecond()
        print(f"{device.name}: a copy of 1 GiB runs at {ceiling / 1000:.0f} GB/s")
        for spec in specs:
            counts = dict.fromkeys(spec.subject.op.lists, f"{length} x ")
            given = [
                f"{k}: {counts.get(k, '')}{v.dtype}{list(v.shape)}" for k, v in spec.metas.items()
            ]
            given += [f"{name}={value!r}" for name, value in spec.attributes.items()]
            print(f"\n{spec.subject.op.name}({', '.join(given)})")
            print(f"  {'':18} {'time':>12} {'bandwidth':>11} {'floor':>12}  share of floor")
            for label, time, moved in timing.measure(spec, device):
                floor = moved / ceiling
                note = "  (fits in the L2 cache)" if moved < timing.cache_bytes() else ""
                print(
                    f"  {label:18} {time:9.1f} us {moved / time / 1000:6.0f} GB/s "
                    f"{floor:9.1f} us  {floor / time:.0%}{note}"
                )
            if spec.subject.op.composite:
                print("  The floor counts only the op's own tensors, and no arithmetic.")
    except Fault as fault:
        complain(f"error: {fault}")
        raise typer.Exit(1) from None
