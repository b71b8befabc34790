"""An op on arrays whose types hold their shardings: a `shard_map` along its independent axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ... import axes
from ...checking import check_inputs, infer
from ...op import Op
from ...protocol import Framework, Tensors
from ...spec import Attributes


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, jax.Array) and any(jax.typeof(tensor).sharding.spec)


def mesh_axes(sizes: Mapping[str, int], specs: Mapping[str, Sequence[Any]]) -> list[axes.MeshAxis]:
    """For each name in `sizes`. A spec has an entry for each of its input's axes."""
    places = [
        (name, at, names_in(entry)) for name, spec in specs.items() for at, entry in enumerate(spec)
    ]
    return [
        axes.MeshAxis(devices, [(name, at) for name, at, over in places if axis in over])
        for axis, devices in sizes.items()
    ]


def ordered_sizes(mesh: Any, specs: Mapping[str, Sequence[Any]]) -> dict[str, int]:
    """The mesh axes that are in use. Those that cut one array axis stay in their order."""
    used = (name for spec in specs.values() for entry in spec for name in names_in(entry))
    return {name: mesh.shape[name] for name in used}


def names_in(entry: Any) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else ()


def spec_of(name: str, order: Sequence[int], cuts: Mapping[str, axes.Axis]) -> PartitionSpec:
    over = (tuple(key for key, axis in cuts.items() if axis.get(name) == at) for at in order)
    return PartitionSpec(*(names or None for names in over))


def call(
    framework: Framework, op: Op, tensors: Tensors, attributes: Attributes, generator: Any
) -> Tensors:
    attributes, draws = op.check_attributes(*attributes)
    metas = check_inputs(op, framework, tensors)
    arrays = {name: x for name, x in zip(op.inputs, tensors, strict=True) if x is not None}
    specs = {name: jax.typeof(array).sharding.spec for name, array in arrays.items()}
    mesh = jax.typeof(next(filter(is_sharded, tensors))).sharding.mesh
    sizes = ordered_sizes(mesh, specs)
    found = axes.cuts(op, metas, attributes, op.public, mesh_axes(sizes, specs))
    cuts = dict(zip(sizes, found, strict=True))
    state = (
        op.random_state(framework, draws, generator, tensors)
        if draws or generator is not None
        else None
    )
    outputs = infer(op, metas, attributes, op.public).outputs

    def local(arrays: Mapping[str, Any], state: Any) -> dict[str, Any]:
        for index, key in enumerate(cuts):
            if draws and cuts[key]:
                state = framework.primitives.fold(state, index, key)
        results = op.dispatch([*map(arrays.get, op.inputs)], attributes, state)
        return {
            name: x for name, x in zip(op.output_names, results, strict=True) if name in outputs
        }

    in_specs, out_specs = (
        {name: spec_of(name, range(x.ndim), cuts) for name, x in given.items()}
        for given in (arrays, outputs)
    )

    @jax.jit
    def run(arrays: Mapping[str, Any], state: Any) -> dict[str, Any]:
        with jax.sharding.use_abstract_mesh(mesh):
            placed = {name: jax.reshard(array, in_specs[name]) for name, array in arrays.items()}
            mapped = jax.shard_map(
                local,
                in_specs=(in_specs, PartitionSpec()),
                out_specs=out_specs,
                axis_names={*mesh.explicit_axes},
            )
            return mapped(placed, state)

    return [*map(run(arrays, state).get, op.output_names)]
