"""What formulas mean at their edges, and what is said of one outside the language."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

import opweld
from opweld.codegen.emit import describe
from opweld.codegen.frontend.library import load_documents
from opweld.codegen.source.diagnostics import Report
from opweld.codegen.source.nodes import read_bytes
from opweld.kernels.dropout import keep_mask
from opweld.runtime.cuda import nvrtc
from support import backends, formulas, planning
from support.cases import STATE

FLOATS = {"T": ["float16", "bfloat16", "float32", "float64"]}
ROW = "T[*B, H]"

# Each formula has a branch whose slope is infinite or NaN at the zeros and negatives of X.
X = [[0.0, 4.0, -1.0], [0.0, 0.0, 0.0]]
SWITCHED_OFF = {
    "y = cap * tanh(x / cap) if cap > 0 else x": [[1, 1, 1], [1, 1, 1]],
    "y = where(x > 0, log(x), 0)": [[0, 0.25, 0], [0, 0, 0]],
    "y = where(x <= 0, 3 * x, where(x < 9, sqrt(x), 1 / x))": [[3, 0.25, 3], [3, 3, 3]],
    "t = sqrt(x)\ny = where(x > 0, t, 0) + where(x > 1, 2 * t, x)": [[1, 0.75, 1], [1, 1, 1]],
    "y = where(x > 0, x * rsqrt(sum(relu(x))), 0)": [[0, 0.25, 0], [0, 0, 0]],
    "y = x + (log(max(x)) if max(x) > 0 else 0)": [[1, 1.75, 1], [1, 1, 1]],
    "y = maximum(sqrt(abs(x)), 1.5)": [[0, 0.25, 0], [0, 0, 0]],
    "y = minimum(1 / (x * x), 0.5)": [[0, -1 / 32, 0], [0, 0, 0]],
    "y = relu(log(abs(x)) - 1)": [[0, 0.25, 0], [0, 0, 0]],
    "y = max(sqrt(abs(x)) if sum(x) > 0 else x)": [[0, 0.75, 0], [1, 1, 1]],
    "y = x + dropout(sqrt(x), 1)": [[1, 1, 1], [1, 1, 1]],
}

MOMENTS = """\
d = x - mean(x)
n = d * rsqrt(mean(d * d) + 1e-5)
y = (n * w + b) * (max(x) + max(-x)) + mean(d**3) * x + mean(d**4) * d + mean(d**5)
"""

HEAD = """\
format: 1
library: demo
ops:
  - op: demo
    dtypes: {T: [float32]}
    args:
      x: T[*B, H]
      w: T[H]
      mode: enum(fast, slow) = fast
      p: float = 0.5
    output:
      y: T[*B, H]
    optional: [w]
"""


def op(name, compute, args=None, output=None, **more):
    declared = {"dtypes": FLOATS, "args": args or {"x": ROW}, "output": output or {"y": ROW}}
    return {"op": name, **declared, "compute": compute, "backward": "auto", **more}


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    awkward = {"row": ROW, "c": "T[H]", "register": "T[*B]", "p": "float = 2", "exp": "int = 3"}
    entries = [
        op("largest", "y = max(x)", output={"y": "T[*B]"}),
        op("scaled_largest", "y = max(x * 1.1 + x * x)", output={"y": "T[*B]"}),
        op("two_outputs", "y = 2 * x\nz = log(x)", output={"y": ROW, "z": ROW}),
        op(
            "two_masks",
            "y = dropout(x, p) + 4 * dropout(x, q)",
            {"x": ROW, "p": "float", "q": "float"},
        ),
        op(
            "gated",
            "y = dropout(x, p if training else 0)",
            {"x": ROW, "p": "float = 0.5", "training": "bool = true"},
        ),
        op(
            "choose",
            "y = relu(x) if act == relu else x * (act != none)",
            {"x": ROW, "act": "enum(none, relu, same)"},
        ),
        op(
            "double",
            "Acc = row * c\nAcc += register\nsums = exp(0 * Acc) * exp\ny = Acc * p + sums",
            awkward,
        ),
        op("anything", "y = x * x", {"x": "T[*X]"}, {"y": "T[*X]"}),
        op(
            "narrow",
            "y = x - mean(x)\nwide = y",
            output={"y": "float16[*B, H]", "wide": "float64[*B, H]"},
        ),
        op("offset", "y = r + sum(x + w)", {"x": ROW, "w": "T[H]", "r": "T[*B]"}, {"y": "T[*B]"}),
        op("moments", MOMENTS, {"x": ROW, "w": "T[H]", "b": "T[H]"}),
        op("products", "y = (a * b + c * d) * w", dict.fromkeys("abcd", ROW) | {"w": "T[H]"}),
        op(
            "mixed",
            "y = x * 0.1 + w * e",
            {"x": ROW, "w": "float64[H]", "e": "float"},
            {"y": "float64[*B, H]"},
        ),
        *(
            op(f"switched_off{i}", formula, {"x": ROW, "cap": "float = 0"})
            for i, formula in enumerate(SWITCHED_OFF)
        ),
        op("identity", "y = x"),
        op("divide", "y = x * (1 / d)", {"x": ROW, "d": "float"}),
    ]
    return formulas.build(tmp_path_factory.mktemp("edges") / "edge_formulas", entries)


def differentiate(backend, function, output_grads, **arguments):
    grads = [None if grad is None else backend.array(grad) for grad in output_grads]
    return backend.differentiate(function, backend.arrays(arguments), grads)


def test_ties_for_the_maximum_share_its_gradient_and_a_nan_spreads(ops, backend):
    x = np.array([[1, 3, 3, 2], [1, math.nan, 5, 0]], np.float32)
    (y,), grads = differentiate(backend, ops.largest, [np.ones(2, np.float32)], x=x)
    np.testing.assert_array_equal(y, [3, math.nan])
    assert grads["x"][0].tolist() == [0, 0.5, 0.5, 0]


@pytest.mark.parametrize("width", [1000, 100_001])
def test_the_gradient_finds_the_maximum_again(ops, body, width):
    x = np.random.default_rng(0).standard_normal((40, width)).astype(np.float32)
    _, grads = differentiate(body, ops.scaled_largest, [np.ones(40, np.float32)], x=x)
    assert (grads["x"] != 0).sum(-1).tolist() == [1] * 40


def test_an_output_with_no_gradient_adds_no_nan(ops, backend):
    x = np.zeros((2, 8), np.float32)
    _, grads = differentiate(backend, ops.two_outputs, [np.ones_like(x), None], x=x)
    assert (grads["x"] == 2).all()


@pytest.mark.parametrize(("i", "formula"), [*enumerate(SWITCHED_OFF)])
def test_a_branch_that_is_not_chosen_adds_nothing_to_the_gradient(ops, body, i, formula):
    x = np.array(X, np.float32)
    _, grads = differentiate(body, getattr(ops, f"switched_off{i}"), [np.ones_like(x)], x=x)
    np.testing.assert_allclose(grads["x"], SWITCHED_OFF[formula], rtol=1e-6, equal_nan=False)


def test_each_dropout_has_its_own_mask(ops, backend):
    x = np.ones((512, 512), np.float32)
    y = backend.call(ops.two_masks, x=x, p=0.5, q=0.5, generator=STATE)
    values, counts = np.unique(y, return_counts=True)
    assert values.tolist() == [0, 2, 8, 10]
    np.testing.assert_allclose(counts / x.size, 0.25, atol=0.01)
    y = backend.call(ops.two_masks, x=x, p=0.5, q=0.0, generator=STATE)
    np.testing.assert_array_equal(y, 2 * keep_mask(STATE, 0.5, x.shape) + 4)


def test_a_rate_decides_when_the_op_draws_and_is_checked(ops, backend):
    x, generator = np.ones((4, 64), np.float32), opweld.Generator(0)
    assert (backend.call(ops.gated, x=x, training=False, generator=generator) == 1).all()
    assert generator.state.offset == 0
    assert set(backend.call(ops.gated, x=x, generator=generator).flat) == {0, 2}
    with pytest.raises(ValueError, match=r"requires 0 <= \(p if training else 0\) <= 1"):
        backend.call(ops.gated, x=x, p=1.5)


def test_enums_choose_and_conditions_count_as_numbers(ops, backend):
    x = np.array([-1, 2], np.float32)
    found = [backend.call(ops.choose, x=x, act=act).tolist() for act in ("none", "relu", "same")]
    assert found == [[0, 0], [0, 2], [-1, 2]]


def test_names_that_the_kernel_or_cpp_also_uses(ops, backend):
    ones = np.ones((2, 5), np.float32)
    (y,), grads = differentiate(
        backend, ops.double, [ones], row=3 * ones, c=2 * ones[0], register=ones[:, 0]
    )
    assert (y == 17).all()
    assert {name: set(grad.flat) for name, grad in grads.items()} == {
        "row": {4},
        "c": {12},
        "register": {10},
    }


@pytest.mark.parametrize("shape", [(), (3,), (2, 0), (2, 3, 4)])
def test_a_formula_on_any_shape(ops, backend, shape):
    x = np.full(shape, 3, np.float32)
    (y,), grads = differentiate(backend, ops.anything, [x], x=x)
    np.testing.assert_array_equal(y, x * 3, strict=True)
    np.testing.assert_array_equal(grads["x"], x * 6, strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [64, 65])
def test_outputs_of_other_dtypes(ops, backend, dtype, width):
    x = np.tile(np.arange(width), (5, 1)).astype(dtype)
    want = x.astype(np.float64) - (width - 1) / 2
    outputs, grads = differentiate(backend, ops.narrow, [want.astype(np.float16), want], x=x)
    np.testing.assert_array_equal(outputs[0], want.astype(np.float16), strict=True)
    np.testing.assert_array_equal(outputs[1], want, strict=True)
    np.testing.assert_array_equal(grads["x"], (2 * want).astype(dtype), strict=True)


@pytest.mark.parametrize("width", [0, 3])
def test_a_per_row_output_and_a_gradient_that_reads_no_row(ops, backend, width):
    r = np.array([1, 2], np.float32)
    ones = np.ones((2, width), np.float32)
    (y,), grads = differentiate(backend, ops.offset, [r], x=ones, w=ones[0], r=r)
    np.testing.assert_array_equal(y, r + 2 * width)
    np.testing.assert_array_equal(grads["x"], ones * r[:, None])
    np.testing.assert_array_equal(grads["w"], 3 * ones[0])
    np.testing.assert_array_equal(grads["r"], r)


def test_a_gradient_that_only_passes_through(ops):
    x = np.ones((2, 3))
    _, pullback = opweld.vjp(ops.identity, x)
    grad = pullback(2 * x)["x"]
    assert (grad.tolist(), np.shares_memory(pullback(x)["x"], x)) == ([[2, 2, 2]] * 2, False)
    with pytest.raises(ValueError, match="`y_grad` must have shape"):
        pullback(x[0])


def test_one_float64_tensor_makes_all_the_arithmetic_float64(ops, backend):
    y = backend.call(ops.mixed, x=np.ones((2, 3), np.float32), w=np.ones(3), e=0.1)
    assert (y == 0.2).all()


def test_many_reductions_share_one_small_buffer(ops):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs the `nvrtc` extra")
    arguments = {"x": np.ones((3, 1024)), "w": np.ones(1024), "b": np.ones(1024)}
    _, unit = planning.units(SimpleNamespace(op=ops.moments), arguments, planning.RTX_3090)
    log = nvrtc.compile_unit(unit, ["--ptxas-options=--verbose"])[1]
    assert 0 < int(re.search(r"(\d+) bytes smem", log.partition("grad_kernel")[2])[1]) <= 1024


@pytest.mark.parametrize(
    ("name", "inputs", "dtype", "width"),
    [
        ("moments", "x", "float64", 7168),
        ("moments", "x", "float32", 1001),
        ("products", "abcd", "float32", 10241),
    ],
)
def test_formulas_that_strain_shared_memory_and_registers(ops, gpu, name, inputs, dtype, width):
    rng = np.random.default_rng(0)
    arguments = {tensor: rng.standard_normal((150, width)).astype(dtype) for tensor in inputs}
    weights = "wb" if name == "moments" else "w"
    arguments |= {weight: rng.standard_normal(width).astype(dtype) for weight in weights}
    dy = [rng.standard_normal((150, width)).astype(dtype)]
    (y,), grads = differentiate(gpu, getattr(ops, name), dy, **arguments)
    (want,), want_grads = differentiate(backends.get("numpy"), getattr(ops, name), dy, **arguments)
    for got, expected in [(y, want), *((grads[key], value) for key, value in want_grads.items())]:
        assert np.linalg.norm(got - expected) <= 64 * np.finfo(dtype).eps * np.linalg.norm(expected)


def test_an_attribute_divides_by_zero_as_a_tensor_does(ops, backend):
    assert backend.call(ops.divide, x=np.ones(2, np.float32), d=0).tolist() == [math.inf] * 2


def read(text):
    report = Report()
    return load_documents(
        [read_bytes(text.encode(), "ops.yaml", report)], report
    ).library, report.diagnostics


def faults(text):
    """Each fault's code, the text that it points at, and what it says."""
    found = []
    for fault in read(text)[1]:
        source, line, column, length = fault.span
        found.append(
            (
                fault.code,
                source.lines[line - 1][column - 1 :][:length],
                f"{fault.message} {fault.hint}",
            )
        )
    return found


def block(formula):
    return HEAD + "    compute: |\n" + "".join(f"      {line}\n" for line in formula.split("\n"))


@pytest.mark.parametrize(
    ("formula", "code", "place", "says"),
    [
        ("a = x\n\n# é\ny = a * wieght", "unbound-name", "wieght", "`wieght` is unbound"),
        ("y = cumsum(x)", "unknown-name", "cumsum", "write it in terms of"),
        ("y = clamp(x, 0, 1)", "unknown-name", "clamp", "`clip(v, low, high)`"),
        ("y = rsqt(x)", "unknown-name", "rsqt", "did you mean `rsqrt`?"),
        ("y = x[0, 1]", "unsupported-expression", "0, 1", "`v[a:b]` or `v[i]`"),
        ("y = x[-1]", "wrong-type", "-1", "`H - 1`"),
        ("y = x[p]", "wrong-type", "p", "`v[cast(i, int64)]`"),
        ("y = x[columns(x)]", "wrong-type", "columns(x)", "use a slice"),
        ("y = x[::-1]", "wrong-type", "-1", "a step must be 1 or 2"),
        ("y = x[:H / 2]", "wrong-type", "H / 2", "use `//`"),
        ("y = x[:argmax(x)]", "wrong-type", "argmax(x)", "`where(columns(v) < n, v, 0)`"),
        ("y = x + concat(x, w)", "wrong-type", "concat(x, w)", "is 2 * H wide, and `x` is H"),
        ("y = interleave(x, w)", "wrong-type", "y", "declared H wide, but this is 2 * H"),
        ("y = concat([x, w])", "unsupported-expression", "[x, w]", "`concat(a, b)`"),
        ("y = concat(x, sum(x))", "wrong-type", "sum(x)", "`r + 0 * columns(n)`"),
        ("y = x\ny[:1] = w", "unsupported-expression", "y[:1] = w", "`concat(a, b)`"),
        ("y = cast(x, half)", "unknown-dtype", "half", "`cast(v, T)`"),
        ("y = np.exp(x)", "unsupported-expression", "np.exp(x)", "bare name"),
        ("y = sum(x, axis=1)", "unsupported-expression", "sum(x, axis=1)", "as in `sum(x)`"),
        ("y = clip(x, 0, max=1)", "unsupported-expression", "clip(x, 0, max=1)", "by position"),
        ("y = x.detach()", "unsupported-expression", "x.detach()", "`stop_gradient(x)`"),
        ("y = x * math.pi", "unsupported-expression", "math.pi", "write `pi`"),
        ("y = x % 2", "wrong-type", "x", "`a - b * floor(a / b)`"),
        ("y = __import__('os')", "unknown-name", "__import__", "there is no function"),
        ("for y in x: pass", "unsupported-expression", "for y in x: pass", "straight-line"),
        ("a = x\ny = (a + 1", "syntax", "(", "'(' was never closed"),
        ("y = max(x, 0)", "wrong-type", "max", "use `maximum(a, b)`"),
        ("y = x - sum(mean(x))", "wrong-type", "mean(x)", "nothing to reduce"),
        ("y = where(x, 1, 0)", "wrong-type", "x", "expected a condition"),
        ("y = x * mode", "wrong-type", "mode", "`mode == fast`"),
        ("y = x * (mode == quick)", "unknown-name", "quick", "not a value of `mode`"),
        ("y = x * present(x)", "wrong-type", "x", "expected an optional input"),
        ("y = x + 1 / 0", "wrong-type", "1 / 0", "has no value"),
        ("y = dropout(x, mean(x))", "wrong-type", "mean(x)", "a dropout's rate"),
        ("y = dropout(x, 1.5)", "wrong-type", "1.5", "must lie in [0, 1]"),
        ("z = x", "unbound-name", "y", "never assigns the output `y`"),
        ("_rows = x\ny = x", "invalid-name", "_rows", "cannot name a value"),
        ("y = " + "-" * 40 + "x", "limit", "-" * 8 + "x", "limit of 32 levels"),
        ("y = x\n" * 2000, "limit", "|", "limit of 10000 characters"),
    ],
    ids=lambda value: value[:24],
)
def test_a_formula_outside_the_language(formula, code, place, says):
    ((found_code, found_place, message),) = faults(block(formula))
    assert (found_code, found_place) == (code, place)
    assert says in message


@pytest.mark.parametrize(
    ("old", "new", "code", "place"),
    [
        ("w: T[H]", "w: T[2, H]", "wrong-type", "w"),
        ("w: T[H]", "w: T[~*B, ~H]", "wrong-type", "w"),
        ("y: T[*B, H]", "y: T[H]", "wrong-type", "y"),
        ("y: T[*B, H]", "y: T[*B]", "wrong-type", "y"),
        ("[w]", "[w]\n    absent: {x: 1}", "unknown-name", "x"),
        ("[w]", "[w]\n    absent: {w: one}", "invalid-default", "one"),
        ("[w]", "[w]\n    kernel: a.b", "wrong-form", "kernel"),
        ("compute: y = x * w", "compute: y = x * v", "unbound-name", "v"),
        ("compute: y = x * w", "kernel: a.b\n    reference: a.b", "not-differentiable", "auto"),
    ],
)
def test_an_entry_that_a_formula_cannot_serve(old, new, code, place):
    text = (HEAD + "    compute: y = x * w\n    backward: auto\n").replace(old, new)
    assert [found[:2] for found in faults(text)] == [(code, place)]


def test_every_faulty_line_is_reported_and_none_twice():
    assert [
        place for _, place, _ in faults(block("a = q\nb = a + x[0]\nc = x.T\ny = a + b + c"))
    ] == ["q", "x.T"]


@pytest.mark.parametrize(
    ("formula", "unused"),
    [
        ("y = x * w * eps", []),
        ("y = x * w", ["eps"]),
        ("y = x * eps\nt = w + 1", ["w", "t"]),
        ("y = x\ny = x * w * eps", ["y"]),
        ("t = x * x\nu = t + w\ny = x * x + w * eps", ["t", "u"]),
        ("t = w\nt *= eps\ny = x + t", []),
        ("w = 2\ny = x * w * eps", ["w"]),
    ],
)
def test_what_a_formula_never_uses(run, tmp_path, formula, unused):
    entry = op("f", formula, {"x": ROW, "w": "T[H]", "eps": "float = 1"})
    (tmp_path / "ops.yaml").write_text(json.dumps({"format": 1, "library": "demo", "ops": [entry]}))
    found = json.loads(run("check", "--format=json").out)["diagnostics"]
    assert {fault["code"] for fault in found} <= {"unused"}
    assert sorted(fault["message"].split("`")[1] for fault in found) == sorted(unused)
    assert (run("check").status, run("check", "--strict").status) == (0, int(bool(unused)))


def test_a_flat_sum_is_not_nesting(tmp_path):
    total = " + ".join(f"{i} * x" for i in range(1, 401))
    entry = op("f", f"y = {total}", require=[" + ".join(["H"] * 90) + " >= 180"])
    f = formulas.build(tmp_path / "flat_sums", [entry]).f
    y, pullback = opweld.vjp(f, np.ones(2))
    assert y.tolist() == pullback(np.ones(2))["x"].tolist() == [80200, 80200]
    with pytest.raises(ValueError, match="requires H "):
        f(np.ones(1))


def test_a_formula_prints_back_to_its_declaration():
    library, _ = read(
        block("a = dropout(x, p)  # why\ny = a * w") + "    absent: {w: 1}\n    backward: auto\n"
    )
    again, _ = read(f"format: 1\nlibrary: demo\nops:\n{describe.declaration(library.ops[0])}")
    assert again == library
