"""Random formulas, libraries made of them, and their meaning according to PyTorch."""

import importlib
import random
import re
import sys

import numpy as np
import torch
import yaml
from torch.nn import functional

from opweld import cli
from opweld.kernels.dropout import keep_mask

ARGS = {
    "x": "T[*B, H]",
    "z": "T[*B, H]",
    "w": "W[H]",
    "r": "acc(T)[*B]",
    "keep": "bool[~*B, ~H]",
    "b": "T[H]",
    "s": "T[*B]",
    "alpha": "float = 0.75",
    "p": "float = 0.25",
    "flip": "bool = false",
}
ABSENT = {"b": 1.5, "s": 0.0}

# Each keeps its argument in its domain, and its result near 1, so that differences are accurate.
_UNARY = [
    "tanh({})", "erf({})", "sigmoid({})", "relu({})", "gelu({})", "silu({})", "abs({})", "-{}",
    "exp(tanh({}))", "log(abs({}) + 0.5)", "sqrt(abs({}) + 0.25)", "rsqrt(({}) ** 2 + 0.5)",
    "tanh({}) ** 3", "(abs({}) + 0.5) ** alpha", "(abs({}) + 1) ** -2", "alpha * {}",
    "{} * (2 if flip else 0.5)", "{} * (1 if present(b) else -1)",
]  # fmt: skip
_BINARY = [
    "{} + {}", "{} - {}", "{} * tanh({})", "{} / (abs({}) + 1)", "minimum({}, {})",
    "maximum({}, {})", "(sigmoid({}) + 0.5) ** tanh({})",
]  # fmt: skip
_CONDITIONS = ["x > z", "keep", "-1 < x <= 0.5", "not keep or w < 0", "r >= 0 and z != 0"]
_REDUCTIONS = ["mean({})", "sum({}) / H", "max({})"]


def random_formula(seed):
    """Lines that assign `y` and `extra` (each [*B, H]) and `stat` ([*B])."""
    draw = random.Random(seed)
    along = ["x", "z", "w", "b"]
    per_row = ["r", "s"]

    def row_value(depth):
        if depth == 0:
            return draw.choice(per_row)
        if draw.random() < 0.6:
            return draw.choice(_REDUCTIONS).format(element_value(depth - 1))
        return draw.choice(_BINARY).format(f"({row_value(depth - 1)})", draw.choice(per_row))

    def element_value(depth):
        if depth == 0:
            return draw.choice([*along, along[-1]])
        first = f"({element_value(depth - 1)})"
        other = f"({draw.choice([element_value, row_value])(draw.randrange(depth))})"
        kind = draw.random()
        if kind < 0.35:
            return draw.choice(_UNARY).format(first)
        if kind < 0.8:
            return draw.choice(_BINARY).format(*draw.sample([first, other], 2))
        if kind < 0.9:
            return f"where({draw.choice(_CONDITIONS)}, {first}, {other})"
        return f"dropout({draw.choice([first, other])}, {draw.choice(['p', '0.5', 'p * alpha'])})"

    lines = []
    for i in range(draw.randint(1, 4)):
        pool, value = draw.choice([(along, element_value), (per_row, row_value)])
        lines.append(f"v{i} = {value(2)}")
        pool.append(f"v{i}")
    lines += [
        f"y = x * {along[-1]} + {per_row[-1]} * ({element_value(2)})",
        f"stat = {row_value(2)}",
    ]
    return "\n".join([*lines, f"extra = {draw.choice([element_value, row_value])(1)}"])


def entry(name, compute):
    return {
        "op": name,
        "dtypes": {"T": ["float16", "bfloat16", "float32", "float64"], "W": ["T", "acc(T)"]},
        "args": dict(ARGS),
        "output": {"y": "T[*B, H]", "stat": "acc(T)[*B]", "extra": "T[*B, H]"},
        "optional": ["b", "s"],
        "absent": {"b": 1.5},
        "compute": compute,
        "backward": "auto",
    }


def build(folder, entries):
    """Generate a library in `folder`, and import it."""
    folder.mkdir()
    document = {"format": 1, "library": folder.name, "ops": entries}
    (folder / "ops.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
    assert cli.run(["gen", str(folder)]) == 0
    sys.path.insert(0, str(folder.parent))
    try:
        return importlib.import_module(folder.name)
    finally:
        sys.path.pop(0)


def inputs(seed, shape, dtype):
    """Random arguments, which leave out optional inputs by the seed; and output gradients."""
    rng = np.random.default_rng(seed)
    wide = "float64" if dtype == "float64" else "float32"

    def normal(size, kind=dtype):
        return np.asarray(rng.standard_normal(size)).astype(kind)

    found = {
        "x": normal(shape),
        "z": normal(shape),
        "w": normal(shape[-1], wide),
        "r": normal(shape[:-1], wide),
    }
    found |= {"keep": rng.random(shape[-2:]) < 0.6, "flip": seed % 2 == 0}
    found |= {"b": normal(shape[-1])} if seed % 3 else {}
    found |= {"s": normal(shape[:-1])} if seed % 4 else {}
    grads = [normal(shape), normal(shape[:-1], wide), normal(shape)]
    return found, [grad if i == 0 or seed % 5 != i else None for i, grad in enumerate(grads)]


def in_pytorch(compute, arguments, output_grads, state):
    """Run a formula as Python over float64 tensors: its outputs, and autograd's gradients."""
    shape = arguments["x"].shape
    leaves = {
        name: torch.tensor(value.astype(np.float64), requires_grad=True)
        for name, value in arguments.items()
        if isinstance(value, np.ndarray) and value.dtype != bool
    }
    streams = iter(range(100))

    def dropout(value, rate):
        return (
            value
            * torch.from_numpy(keep_mask(state, rate, shape, next(streams) << 48))
            / (1 - rate)
        )

    def reduction(function):
        return lambda value: function(value.expand(shape), -1, keepdim=True)

    same = [
        "tanh",
        "erf",
        "sigmoid",
        "relu",
        "abs",
        "exp",
        "log",
        "sqrt",
        "rsqrt",
        "minimum",
        "maximum",
        "where",
    ]
    names = {name: getattr(torch, name) for name in same}
    names |= {"gelu": functional.gelu, "silu": functional.silu, "dropout": dropout}
    names |= {
        "sum": reduction(torch.sum),
        "mean": reduction(torch.mean),
        "max": reduction(torch.amax),
    }
    names |= {name: torch.tensor(value, dtype=torch.float64) for name, value in ABSENT.items()}
    names |= {
        name: leaf[..., None] if name in ("r", "s") else leaf for name, leaf in leaves.items()
    }
    names |= {
        "keep": torch.tensor(arguments["keep"]),
        "flip": arguments["flip"],
        "alpha": 0.75,
        "p": 0.25,
        "H": shape[-1],
    }
    for ours, theirs in {
        "present(b)": str("b" in arguments),
        "-1 < x <= 0.5": "(-1 < x) & (x <= 0.5)",
        "not keep or w < 0": "~keep | (w < 0)",
        "r >= 0 and z != 0": "(r >= 0) & (z != 0)",
    }.items():
        compute = re.sub(re.escape(ours), theirs, compute)
    exec(compute, names)

    outputs = [
        names["y"].expand(shape),
        names["stat"].expand(*shape[:-1], 1)[..., 0],
        names["extra"].expand(shape),
    ]
    pairs = zip(outputs, output_grads, strict=True)
    loss = sum((y * torch.tensor(dy.astype(np.float64))).sum() for y, dy in pairs if dy is not None)
    grads = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    return [y.detach().numpy() for y in outputs], dict(
        zip(leaves, (g.numpy() for g in grads), strict=True)
    )
