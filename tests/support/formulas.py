"""Random formulas, libraries made of them, and their meaning according to PyTorch."""

import ast
import functools
import importlib
import math
import random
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
    "t": "int64[*B]",
    "n": "int32[*B, H]",
    "g": "T[~*B, H]",
    "u": "acc(T)[~*B]",
    "k": "acc(T)[()]",
    "b": "T[H]",
    "s": "T[*B]",
    "alpha": "float = 0.75",
    "p": "float = 0.25",
    "flip": "bool = false",
    "cut": "int = 1",
}
ABSENT = {"b": 1.5, "s": 0.0}

# Each keeps its argument in its domain, and its result near 1, so that differences are accurate.
_UNARY = [
    "tanh({})", "erf({})", "sigmoid({})", "relu({})", "gelu({})", "silu({})", "abs({})", "-{}",
    "exp(tanh({}))", "log(abs({}) + 0.5)", "sqrt(abs({}) + 0.25)", "rsqrt(({}) ** 2 + 0.5)",
    "tanh({}) ** 3", "(abs({}) + 0.5) ** alpha", "(abs({}) + 1) ** -2", "alpha * {}",
    "{} * (2 if flip else 0.5)", "{} * (1 if present(b) else -1)",
    "gelu_tanh({})", "softplus({})", "log1p(abs({}))", "expm1(tanh({}))", "sin({})",
    "cos(pi * tanh({}))", "clip({}, -0.5, alpha)", "stop_gradient({}) * x",
    "softmax({}) * H", "log_softmax({}) / 8",
    # A step is taken only of an input, which every precision sees alike.
    "{} * sign(z)", "{} + floor(x) / 2", "{} - round(2 * z) / 4", "{} * tanh(cast(z, bfloat16))",
    "{} + (n // 3 % 4 - cast(x, int8)) / 4", "{} * (columns(x) + 1) / H",
]  # fmt: skip
# Each moves columns about, and keeps the width.
_PARTS = [
    "concat(-{0}[H // 2:], {0}[:H // 2])", "concat({0}[cut:], {1}[:cut])",
    "concat({0}[::2], {1}[1::2])", "interleave({0}, {1})[:H]", "concat({0}, {1})[1::2]",
    "interleave({0}[::2], {1}[::2])[:H]", "concat(softmax({0}[:cut]), dropout({1}[cut:], p))",
]  # fmt: skip
_BINARY = [
    "{} + {}", "{} - {}", "{} * tanh({})", "{} / (abs({}) + 1)", "minimum({}, {})",
    "maximum({}, {})", "(sigmoid({}) + 0.5) ** tanh({})",
]  # fmt: skip
_CONDITIONS = ["x > z", "keep", "-1 < x <= 0.5", "not keep or w < 0", "r >= 0 and z != 0"]
_CONDITIONS += ["columns(x) <= t", "n % 2 == 0"]
_REDUCTIONS = [
    "mean({})", "sum({}) / H", "max({})", "min({})", "logsumexp({}) / 4", "{}[t]", "{}[argmax(z)]",
    "sum({}[cut:]) / H", "logsumexp({}[::2]) / 4", "{}[H - 1] + max(n) / 9",
]  # fmt: skip


def random_formula(seed):
    """Lines that assign `y` and `extra` (each [*B, H]), `stat` ([*B]) and `even` (half as wide).

    Every third formula has no parts, as those get a tile of their own.
    """
    draw = random.Random(seed)
    along = ["x", "z", "w", "b", *draw.sample(["g"], seed % 2)]
    per_row = ["r", "s", *draw.sample(["u", "k"], draw.randrange(3) * (seed % 2))]
    in_parts = seed % 3 > 0
    moves = iter([True] * 3)  # Nested more deeply, they would pass the limit on offsets.
    reductions = [text for text in _REDUCTIONS if in_parts or ":" not in text]

    def row_value(depth):
        if depth == 0:
            return draw.choice(per_row)
        if draw.random() < 0.6:
            return draw.choice(reductions).format(f"({element_value(depth - 1)})")
        return draw.choice(_BINARY).format(f"({row_value(depth - 1)})", draw.choice(per_row))

    def element_value(depth):
        if depth == 0:
            return draw.choice([*along, along[-1]])
        first = f"({element_value(depth - 1)})"
        other = f"({draw.choice([element_value, row_value])(draw.randrange(depth))})"
        kind = draw.random()
        if in_parts and draw.random() < 0.3 and next(moves, None):
            return draw.choice(_PARTS).format(first, f"({element_value(depth - 1)})")
        if kind < 0.45:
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
    lines.append(f"extra = {draw.choice([element_value, row_value])(1)}")
    return "\n".join([*lines, *[f"even = ({element_value(1)})[::2]"] * (seed % 3 == 2)])


def entry(name, compute):
    even = {"even": "T[*B, cdiv(H, 2)]"} if "even =" in compute else {}
    return {
        "op": name,
        "dtypes": {"T": ["float16", "bfloat16", "float32", "float64"], "W": ["T", "acc(T)"]},
        "args": dict(ARGS),
        "output": {"y": "T[*B, H]", "stat": "acc(T)[*B]", "extra": "T[*B, H]", **even},
        "optional": ["b", "s"],
        "absent": {"b": 1.5},
        "compute": compute,
        "backward": "auto",
    }


def build(folder, entries, files=()):
    """Generate a library in `folder`, and import it."""
    folder.mkdir()
    for name, text in dict(files).items():
        (folder / name).write_text(text)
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

    def some_axes():
        sizes = [size if rng.random() < 0.5 else 1 for size in shape[:-1]]
        return sizes[int(sizes[:1] == [1] and rng.random() < 0.5) :]

    found = {
        "x": normal(shape),
        "z": normal(shape),
        "w": normal(shape[-1], wide),
        "r": normal(shape[:-1], wide),
    }
    found |= {"keep": rng.random(shape[-2:]) < 0.6, "flip": seed % 2 == 0}
    found |= {"b": normal(shape[-1])} if seed % 3 else {}
    found |= {"s": normal(shape[:-1])} if seed % 4 else {}
    found |= {"t": rng.integers(shape[-1], size=shape[:-1])}
    found |= {"n": rng.integers(-9, 10, shape, np.int32), "k": normal((), wide)}
    found |= {"g": normal((*some_axes(), shape[-1])), "u": normal(some_axes(), wide)}
    found |= {"cut": [1, shape[-1] // 2, -3, 8, 0][seed % 5]}
    grads = [normal(shape), normal(shape[:-1], wide), normal(shape)]
    grads += [normal((*shape[:-1], (shape[-1] + 1) // 2))] * (seed % 3 == 2)
    return found, [grad if i == 0 or seed % 5 != i else None for i, grad in enumerate(grads)]


class _AsPytorch(ast.NodeTransformer):
    """Python's own logic and indices do not mean on tensors what they do in a formula."""

    def _call(self, function, *args):
        return ast.Call(ast.Name(function, ast.Load()), [*map(self.visit, args)], [])

    def visit_BoolOp(self, node):
        return self._call("all_of" if isinstance(node.op, ast.And) else "any_of", *node.values)

    def visit_UnaryOp(self, node):
        is_not = isinstance(node.op, ast.Not)
        return self._call("logical_not", node.operand) if is_not else self.generic_visit(node)

    def visit_Compare(self, node):
        if len(node.ops) == 1:
            return self.generic_visit(node)
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        return self._call("all_of", *(ast.Compare(a, [op], [b]) for a, op, b in links))

    def visit_Subscript(self, node):
        if not isinstance(index := node.slice, ast.Slice):
            return self._call("take", node.value, index)
        bounds = (bound or ast.Constant(None) for bound in (index.lower, index.upper, index.step))
        return self._call("part", node.value, *bounds)


def _functions(shape, state):
    streams = iter(range(100))

    def rows(value):
        return value.expand(*shape[:-1], value.shape[-1])

    def dropout(value, rate):
        # A value for each row is spread along it. A part of one column is told by the caller.
        value = value if getattr(value, "is_part", False) else value.expand(shape)
        keep = keep_mask(state, rate, value.shape, next(streams) << 48)
        return value * torch.from_numpy(keep) / (1 - rate)

    def part(value, *bounds):
        result = rows(value)[..., slice(*bounds)]
        result.is_part = True
        return result

    def cast(value, dtype):
        if not dtype.is_floating_point:
            return value.detach().round().to(dtype)
        return value + (value.detach().to(dtype).double() - value.detach())

    def reduction(function):
        return lambda value: function(value, -1, keepdim=True)

    same = """tanh erf sigmoid relu abs exp expm1 log log1p sqrt rsqrt sin cos sign floor round clip
        minimum maximum where logical_not bfloat16 int8"""
    names = {name: getattr(torch, name) for name in same.split()}
    names |= {name: reduction(getattr(torch, name)) for name in ("sum", "mean", "argmax")}
    return names | {
        "max": reduction(torch.amax),
        "min": reduction(torch.amin),
        "logsumexp": reduction(torch.logsumexp),
        # `torch.softmax` sums in sequence, and is a hundred roundings off on a wide row.
        "softmax": lambda x: (x - x.logsumexp(-1, keepdim=True)).exp(),
        "log_softmax": lambda x: x - x.logsumexp(-1, keepdim=True),
        "gelu": functional.gelu,
        "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
        "silu": functional.silu,
        "softplus": lambda value: torch.logaddexp(value, torch.zeros_like(value)),
        "stop_gradient": torch.detach,
        "columns": lambda value: torch.arange(value.shape[-1]),
        "concat": lambda *parts: torch.cat([*map(rows, parts)], -1),
        "interleave": lambda a, b: torch.stack([rows(a), rows(b)], -1).flatten(-2),
        "take": lambda value, i: rows(value).gather(-1, torch.as_tensor(i).expand(*shape[:-1], 1)),
        "all_of": lambda *tests: functools.reduce(torch.logical_and, tests),
        "any_of": lambda *tests: functools.reduce(torch.logical_or, tests),
        "cast": cast,
        "dropout": dropout,
        "part": part,
        "pi": math.pi,
    }


def in_pytorch(compute, arguments, output_grads, state):
    """Run a formula as Python over float64 tensors: its outputs, and autograd's gradients."""
    shape = arguments["x"].shape
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    leaves = {
        name: torch.tensor(value.astype(np.float64), requires_grad=True)
        for name, value in arrays.items()
        if value.dtype.kind not in "bi"
    }
    tensors = {"b": torch.full(shape[-1:], ABSENT["b"]), "s": torch.tensor(ABSENT["s"])}
    tensors = {name: value.double() for name, value in tensors.items()} | leaves
    tensors |= {name: torch.tensor(value) for name, value in arrays.items() if name not in leaves}
    names = _functions(shape, state) | {"alpha": 0.75, "p": 0.25, "H": shape[-1]}
    names |= {"flip": arguments["flip"], "cut": arguments["cut"]}
    names |= {
        name: value[..., None] if name in "rstuk" else value for name, value in tensors.items()
    }
    tree = _AsPytorch().visit(ast.parse(compute.replace("present(b)", str("b" in arguments))))
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # That of a quotient of integers.
    try:
        exec(ast.unparse(tree), names)
    finally:
        torch.set_default_dtype(default)

    outputs = [
        names["y"].expand(shape),
        names["stat"].expand(*shape[:-1], 1)[..., 0],
        names["extra"].expand(shape),
        *([names["even"]] if "even" in names else []),
    ]
    pairs = zip(outputs, output_grads, strict=True)
    loss = sum((y * torch.tensor(dy.astype(np.float64))).sum() for y, dy in pairs if dy is not None)
    grads = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    return [y.detach().numpy() for y in outputs], dict(
        zip(leaves, (g.numpy() for g in grads), strict=True)
    )
