"""Write the launch plan of a formula's kernel."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..ir.graph import COMPARISONS, REDUCTIONS, Kind, Store, Window
from ..ir.ops import DType, Expr
from ..ir.sizes import ZERO, Size
from ..source.names import cpp_name
from . import python_code
from .formula_body import Body
from .python_code import Code, Group, call, keyword, literal, tuple_of


class Symbols:
    """Writes sizes and dtypes as Python, and remembers the names that they read."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self.read: dict[str, None] = {}

    def size(self, size: Size) -> str:
        tree = size.tree
        functions = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
        names = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and n not in functions]
        self.read |= dict.fromkeys(n for n in names if n not in ("true", "false", "null", "inf"))
        return python_code.expression(Expr(str(size), tree, frozenset(names)))

    def dtype(self, dtype: DType) -> Code:
        self.read |= {} if dtype.literal else {dtype.name: None}
        return python_code.dtype(dtype)

    def bindings(self, attributes: str, tensors: str, symbols: str) -> Iterator[Code]:
        """Each table is an expression, or empty for names that are bound already."""
        op = self._body.op
        for name in self.read:
            table = attributes if any(arg.name == name for arg in op.attributes) else symbols
            table = tensors if any(arg.name == name for arg in op.inputs) else table
            yield from [f"{name}: Any = {table}.get({literal(name)})"] if table else []


def plan(body: Body) -> list[Code]:
    """The statements of the plan function."""
    op, kernel, symbols = body.op, body.kernel, Symbols(body)
    nodes, roles = kernel.nodes, body.formula.roles
    reduces = any(node.op in REDUCTIONS for node in nodes)
    passes = len({node.depth for node in nodes if node.op in REDUCTIONS})
    passes += any(store.width for store in kernel.stores)
    inputs = [tensor.name for tensor in op.inputs]
    summed = {store.output for store in body.broadcast_sums}
    lists = {
        "weights": [name for name in inputs if roles[name] == "weight"],
        "per_row": [t.name for t in (*op.inputs, *op.outputs) if body.is_per_row(t.name)],
        "broadcast": [name for name in inputs if roles[name].startswith("broadcast")],
        "sums": list(dict.fromkeys(store.output for store in body.column_sums)),
    }
    fields: dict[str, Code | None] = {
        "function": literal(body.function),
        "like": literal(body.formula.like),
        **{key: literal(tuple(names)) for key, names in lists.items() if names},
        "held": str((2 if op.forward else 1) * reduces),
        "one_pass": "True" if reduces and passes == 1 else None,
        "heavy": "True" if _is_heavy(body) else None,
        "repeatable": "True" if _finds_an_extreme_again(body) else None,
        "parts": _parts(body, symbols) if kernel.in_parts else None,
        "broadcast_sums": _stores(body, body.broadcast_sums, symbols) if summed else None,
        "arguments": _table({name: symbols.size(size) for size, name in body.sizes.items()}),
        "casts": tuple_of(map(symbols.dtype, body.casts)) if body.casts else None,
        "elementwise": "True" if op.lists and _is_elementwise(body) else None,
        "apart": literal(tuple(_read_across_threads(body)) or None) if op.inplace else None,
        "nullable": _table({cpp_name(name): literal(name) for name in body.nullable}),
    }
    given = (keyword(key, value) for key, value in fields.items() if value and value != "None")
    result = call("return _formula.plan", "_call", "_SOURCE", *given)
    return [*symbols.bindings("_call.attributes", "_call.metas", "_call.symbols"), result]


def _is_elementwise(body: Body) -> bool:
    kernel, roles = body.kernel, body.formula.roles
    placed = (*REDUCTIONS, "size", "columns", "before", "lanes", "lane_of", "element")
    return (
        not (kernel.in_parts or any(node.op in placed for node in kernel.nodes))
        and all(roles[output.name] == "full" for output in body.op.outputs)
        and all(roles[tensor.name] == "full" or not tensor.dims for tensor in body.op.inputs)
    )


def _read_across_threads(body: Body) -> Iterator[str]:
    """The inputs in place of which a thread may read what another writes."""
    gathered = {node.value for node in body.kernel.nodes if node.op == "element"}
    for name, _ in body.op.inplace:
        if body.kernel.in_parts or name in gathered or body.formula.roles[name] != "full":
            yield name


def _is_heavy(body: Body) -> bool:
    """Whether each row takes several exchanges between threads, or finds rows that it shares."""
    nodes, roles = body.kernel.nodes, body.formula.roles
    exchanges = {(node.op, node.depth) for node in nodes if node.op in REDUCTIONS}
    loads = (node for node in nodes if node.op == "load" and node.kind != Kind.BOOL)
    return len(exchanges) > 1 or any(roles[node.value[0]] == "broadcast" for node in loads)


def _finds_an_extreme_again(body: Body) -> bool:
    comparisons = (node for node in body.kernel.nodes if node.op in COMPARISONS)
    args = (arg for node in comparisons for arg in node.args)
    return any(arg.op in ("max", "min") and arg.kind == Kind.FLOAT for arg in args)


def _parts(body: Body, symbols: Symbols) -> Code:
    kernel, size = body.kernel, symbols.size
    reduced = dict.fromkeys(node.value for node in kernel.nodes if node.op in REDUCTIONS)
    reads = dict.fromkeys(node.value for node in kernel.nodes if node.op == "load")
    dropouts = (node.value for node in kernel.nodes if node.op == "dropout")
    cuts = dict.fromkeys(cut for _, width, window in dropouts for cut in (width, *window[::2]))
    return call(
        "_formula.Parts",
        keyword("reads", tuple_of(_read(name, window, symbols) for name, window in reads)),
        keyword(
            "writes", _stores(body, [store for store in kernel.stores if store.width], symbols)
        ),
        *([keyword("reduced", tuple_of(map(size, reduced)))] if reduced else []),
        *([keyword("cuts", tuple_of(map(size, cuts)))] if cuts else []),
    )


def _read(name: str, window: Window, symbols: Symbols) -> Code:
    changed = (
        f"{key}={symbols.size(value) if isinstance(value, Size) else value}"
        for key, value, default in zip(Window._fields, window, Window(), strict=True)
        if value != default
    )
    return call("_formula.Read", literal(name), *changed)


def _stores(body: Body, stores: list[Store], symbols: Symbols) -> Code:
    def write(store: Store) -> Code:
        is_whole = (store.offset, store.width) == (ZERO, body.formula.widths.get(store.output))
        sizes = () if is_whole or not store.width else (store.offset, store.width)
        return call("_formula.Write", literal(store.output), *map(symbols.size, sizes))

    return tuple_of(map(write, stores))


def _table(items: dict[str, Code]) -> Code | None:
    return Group("{", (f"{literal(k)}: {v}" for k, v in items.items()), "}") if items else None
