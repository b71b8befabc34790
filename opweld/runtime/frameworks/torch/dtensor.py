"""An op on DTensors: each rank runs it on its own part, cut along axes that are independent."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ... import axes
from ...checking import infer
from ...linear_loss import LinearLoss
from ...op import Op
from ...protocol import Framework, State, Tensors
from ...spec import Attributes


def library() -> Any:
    """None until the program has imported it, which is slow."""
    return sys.modules.get("torch.distributed.tensor")


def mesh_of(op: str, tensors: Tensors) -> Any:
    """None if no tensor is a DTensor."""
    dtensor = getattr(library(), "DTensor", ())
    meshes = [tensor.device_mesh for tensor in tensors if isinstance(tensor, dtensor)]
    if any(mesh != meshes[0] for mesh in meshes):
        raise ValueError(f"{op}: its DTensors must be on one mesh, got {meshes}")
    return meshes[0] if meshes else None


def call(
    op: Op,
    framework: Framework,
    mesh: Any,
    tensors: Tensors,
    attributes: Attributes,
    draw: Callable[[Tensors], State],
) -> Tensors:
    """An ordinary tensor counts as replicated. `draw` gives the local call's random state."""
    attributes, draws = op.check_attributes(*attributes)
    named = dict(zip(op.inputs, tensors, strict=True))
    metas = [framework.meta(x) if isinstance(x, Tensor) else x for x in tensors]
    cuts = axes.cuts(op, metas, attributes, op.public, _mesh_axes(mesh, named), may_be_uneven=True)
    local, state = _local(mesh, named, cuts), None
    if draws:
        state, arrays = draw(local), framework.primitives
        for dim in range(mesh.ndim):
            state = arrays.agreed_state(op.name, state, mesh.get_group(dim), local[op.anchor])
        for dim in (dim for dim, axis in enumerate(cuts) if axis):
            state = arrays.fold(state, dim, mesh.get_group(dim))
    whole = infer(op, metas, attributes, op.public).outputs
    results = zip(op.output_names, op.dispatch(local, attributes, state), strict=False)
    return [
        _whole(result, mesh, name, cuts, whole[name].shape)
        if result is not None and name in whole
        else None
        for name, result in results
    ]


def linear_loss(
    loss: LinearLoss, mesh: Any, tensors: Tensors, run: Callable[[Tensors], Tensor]
) -> Tensor:
    """Its rows may stay cut. The weight is gathered."""
    named = dict(zip(map(str, range(len(tensors))), tensors, strict=True))
    rows = {name: 0 for name in named if name not in ("1", "2")} | (
        {} if loss.summed else {"loss": 0}
    )
    cuts = [rows if ("0", 0) in axis.sharded else {} for axis in _mesh_axes(mesh, named)]
    result = run(_local(mesh, named, cuts))
    return _whole(result, mesh, "loss", cuts, () if loss.summed else tensors[0].shape[:1])


def _mesh_axes(mesh: Any, named: Mapping[str, Any]) -> list[axes.MeshAxis]:
    spread = {name: x.placements for name, x in named.items() if isinstance(x, library().DTensor)}
    return [
        axes.MeshAxis(
            mesh.size(dim),
            [
                (name, at[dim].dim)
                for name, at in spread.items()
                if type(at[dim]) is library().Shard
            ],
        )
        for dim in range(mesh.ndim)
    ]


def _placements(name: str, cuts: Sequence[axes.Axis], shared: Any) -> list[Any]:
    """`shared` is for the mesh axes along which the call is cut and this tensor is not."""
    kinds = library()
    return [
        kinds.Shard(axis[name]) if name in axis else shared if axis else kinds.Replicate()
        for axis in cuts
    ]


def _local(mesh: Any, named: Mapping[str, Any], cuts: Sequence[axes.Axis]) -> list[Any]:
    kinds, found = library(), []
    for name, tensor in named.items():
        if isinstance(tensor, Tensor):
            if not isinstance(tensor, kinds.DTensor):
                tensor = kinds.DTensor.from_local(tensor, mesh, run_check=False)
            # Even a move to where it lies would sum a gradient that could stay partial.
            if [*tensor.placements] != (placements := _placements(name, cuts, kinds.Replicate())):
                tensor = tensor.redistribute(mesh, placements)
            tensor = tensor.to_local(grad_placements=_placements(name, cuts, kinds.Partial()))
        found.append(tensor)
    return found


def _whole(
    local: Tensor, mesh: Any, name: str, cuts: Sequence[axes.Axis], shape: axes.Shape
) -> Tensor:
    """It has the local tensor's order of axes in memory."""
    order = sorted(range(local.ndim), key=lambda axis: (local.stride(axis), -axis))
    strides, step = [0] * local.ndim, 1
    for axis in order:
        strides[axis], step = step, step * max(shape[axis], 1)
    placements = _placements(name, cuts, library().Partial())
    return library().DTensor.from_local(
        local, mesh, placements, run_check=False, shape=shape, stride=tuple(strides)
    )
