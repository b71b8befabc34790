"""Compare how two versions of an op run, as far as a caller can tell without reading results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...runtime.abi import AUTO, BACKEND
from ..frontend.independence import independent_groups
from ..ir.ops import Op
from .calls import Change, breaking, compatible, unproven
from .signatures import spellings


def compare_bodies(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    yield from compare_kernels(old, new)
    yield from compare_layouts(old, new)
    if old.composite and not new.composite:
        yield breaking("it is no longer a composite, so its `torch.ops` entry has only a gradient")
    elif _is_smooth(old) and not _is_smooth(new):
        yield breaking("it has no formula or `twin` now, so second derivatives raise")
    elif new.composite and not (old.composite or old.gradient):
        yield breaking("it is now a composite, whose results may have any strides")
    if old.infer_meta != new.infer_meta:
        text = f"`infer_meta` was `{old.infer_meta or None}` and is `{new.infer_meta or None}`"
        yield unproven(text, "it accepts and gives the same")
    values = {tensor.name: tensor.values for tensor in new.inputs}
    for tensor in old.inputs:
        if (rule := values.get(renamed.get(tensor.name, ""))) and rule != tensor.values:
            text = f"`{tensor.name}` must now have {rule}"
            yield unproven(text, "every old value does")
    if len(independent_groups(new)) < len(independent_groups(old)):
        yield compatible("it has fewer independent axes, so `vmap` and sharding may be slower")
    rising = {tensor.name for tensor in new.inputs if tensor.is_sorted}
    for tensor in old.inputs:
        if renamed.get(tensor.name) in rising and not tensor.is_sorted:
            yield unproven(f"`{tensor.name}` must now be sorted", "every old value is")
    if old.attention and new.attention and old.attention != new.attention:
        yield compatible("its `attention` has changed, and its results may have")
    if old.formula and new.formula:
        if old.formula.text != new.formula.text:
            yield compatible("its formula has changed, and its results may have")
        before, after = dict(old.formula.absent), dict(new.formula.absent)
        for name in (tensor.name for tensor in old.inputs if tensor.optional):
            was, now = before.get(name, 0.0), after.get(renamed.get(name, name), 0.0)
            if was != now:
                yield breaking(f"an absent `{name}` read as {was} and reads as {now}")


def _is_smooth(op: Op) -> bool:
    return bool(op.composite or op.twin or (op.formula and op.gradient))


def compare_layouts(old: Op, new: Op) -> Iterator[Change]:
    """A caller may `view` a result, or pass on its address."""
    layouts = {output.name: output.layout for output in new.outputs}
    for output in old.outputs:
        if (layout := layouts.get(output.name, output.layout)) != output.layout:
            yield breaking(f"the layout of `{output.name}` is now {[*layout] or 'C order'}")


def compare_kernels(old: Op, new: Op) -> Iterator[Change]:
    if (old.kernel or old.composite) and not (new.kernel or new.composite):
        yield breaking("`kernel` is removed, so a call on a GPU raises")
    for key in ("kernel", "reference", "composite", "twin"):
        if (now := getattr(new, key)) and now != getattr(old, key):
            spelt = now if isinstance(now, str) else ", ".join(map(": ".join, now))
            yield compatible(f"`{key}` is now `{spelt}`")
    if isinstance(new.kernel, str):
        return
    before, after = (
        next((arg for arg in op.attributes if arg.name == BACKEND), None) for op in (old, new)
    )
    assert after is not None
    chosen = (_on_cpu(old) or before.choices) if before else [str(after.default or AUTO)]
    for value in chosen:
        if spellings(after).get(value, AUTO) not in _on_cpu(new):
            yield breaking(f"kernel `{value}` is not the last, so a call on a CPU cannot name it")


def _on_cpu(op: Op) -> tuple[str, ...]:
    """The values of `backend` that the reference stands in for, if the kernels have names."""
    return () if isinstance(op.kernel, str) else (AUTO, op.kernel[-1][0])
