"""Broadcasting, parts of a row, integers and narrow outputs: what each means at its edges."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import yaml

import opweld
from opweld.testing import emulation
from support import backends, formulas, jax_backend, planning

ENTRIES = """
- op: z_loss
  dtypes: &floats {T: [float16, bfloat16, float32, float64]}
  args:
    logits: T[*B, V]
    target: int64[*B]
  output:
    loss: acc(T)[*B]
  compute: |
    z = logsumexp(logits)
    loss = where(target < 0, 0, z - logits[target] + 1e-4 * z * z)
  backward: auto
- op: turn
  dtypes: *floats
  args:
    x: T[*B, D]
    cos: T[~*B, D]
    sin: T[~*B, D]
  output:
    y: T[*B, D]
  require: [D % 2 == 0]
  compute: y = x * cos + concat(-x[D // 2:], x[:D // 2]) * sin
  backward: auto
- op: swiglu_fp8
  dtypes: {T: [float16, bfloat16, float32]}
  args:
    x: T[*B, W]
  output:
    q: float8_e4m3fn[*B, W // 2]
    scale: float32[*B]
  require: [W % 2 == 0]
  compute: |
    y = silu(x[:W // 2]) * x[W // 2:]
    scale = maximum(max(abs(y)) / 448, 1e-12)
    q = y / scale
- op: quantize
  dtypes: *floats
  args: {x: "T[*B, H]"}
  output: {q: "float8_e4m3fn[*B, H]", scale: "float32[*B]"}
  compute: |
    scale = maximum(max(abs(x)) / 448, 1e-12)
    q = x / scale
  backward: auto
- op: convert
  dtypes: *floats
  args: {x: "T[*B, H]", to: dtype}
  output: {y: "to[*B, H]", back: "float64[*B, H]"}
  compute: "y = x\\nback = cast(x, to)"
  backward: auto
- op: narrow
  args: {x: "float32[*B, H]"}
  output: {a: "float8_e4m3fn[*B, H]", b: "float8_e5m2[*B, H]", c: "int8[*B, H]", d: "int64[*B, H]"}
  compute: "a = x\\nb = x\\nc = x\\nd = x"
- op: widen
  args: {a: "float8_e4m3fn[*B, H]", b: "float8_e5m2[*B, H]"}
  output: {x: "float32[*B, H]", y: "float32[*B, H]"}
  compute: "x = a\\ny = b"
- op: integers
  args: {a: "int64[*B, H]", b: "int16[*B, H]"}
  output:
    q: int64[*B, H]
    r: int32[*B, H]
    odd: bool[*B, H]
    total: int64[*B]
    least: int64[*B]
  compute: "q = a // b\\nr = a % b\\nodd = a % 2 == 1\\ntotal = sum(a)\\nleast = min(a)"
- op: thirds
  args: {x: "bfloat16[*B, H]"}
  output: {whole: "bfloat16[*B, H]", nearest: "int32[*B, H]"}
  compute: "whole = floor(x / 7)\\nnearest = x / 14"
- op: pick
  dtypes: *floats
  args: {x: "T[*B, H]", i: "int64[*B]"}
  output: {y: "T[*B]", top: "int32[*B]"}
  compute: "y = (2 * x)[i]\\ntop = argmax(x)"
  backward: auto
- op: window
  dtypes: *floats
  args: {x: "T[*B, H]", w: "T[K]", start: int}
  output: {y: "T[*B, K]"}
  compute: y = x[start:start + K] * w
  backward: auto
- op: shared
  dtypes: *floats
  args: {x: "T[B, N, D]", tail: "T[N, D]", row: "T[~B, ~N]", one: "T[()]"}
  output: {y: "T[B, N, D]"}
  compute: y = x + tail + row + one
  backward: auto
- op: focal
  dtypes: *floats
  args: {logits: "T[*B, V]", target: "int32[*B]", pi: "acc(T)[*B]", softmax: float = 2}
  output: {loss: "acc(T)[*B]"}
  values: {target: 0 <= target < V}
  compute: |
    p = softmax(logits)[target]
    loss = -pi * stop_gradient(1 - p) ** softmax * log(p)
  backward: auto
"""


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    return formulas.build(tmp_path_factory.mktemp("features") / "features", yaml.safe_load(ENTRIES))


@pytest.fixture(params=backends.parameters(["numpy", "emulated", "cupy"], quick=True))
def body(request):
    return backends.get(request.param)


def differentiate(backend, function, output_grads, **arguments):
    grads = [None if grad is None else backend.array(grad) for grad in output_grads]
    return backend.differentiate(function, backend.arrays(arguments), grads)


@pytest.mark.parametrize("name", ["z_loss", "turn", "swiglu_fp8", "convert", "focal", "shared"])
@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_opweld_test_passes_them(ops, name, kernels):
    result = opweld.testing.check_op(ops, name, calls=6, kernels=kernels, require_kernels=kernels)
    assert bool(result.gradients) == (name != "swiglu_fp8")


def test_a_logsumexp_is_saved_for_the_gradient(ops):
    assert ops.z_loss.op.gradient.saves == ("logits", "target", "row_max", "exp_sum")


def test_a_row_of_zeros_is_quantised(ops, body):
    q, scale = body.call(ops.quantize, x=np.array([[0, 0, 0, 0], [896, -2, 1, 0]], "bfloat16"))
    assert q.tolist() == [[0, 0, 0, 0], [448, -1, 0.5, 0]]
    assert scale.tolist() == [np.float32(1e-12), 2]


def every_fp8(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("card", ["numpy", "sm_80", "sm_90", *backends.parameters(["cupy"])])
def test_narrow_outputs_round_to_even_and_saturate(ops, card):
    devices = {"sm_80": planning.A100, "sm_90": emulation.DEVICE}
    backend = backends.Emulated(devices[card]) if card in devices else backends.get(card)
    kinds = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
    grids = [np.unique(every_fp8(kind).astype(np.float32)) for kind in kinds]
    ties = np.concatenate([(grid[1:] + grid[:-1]) / 2 for grid in grids])
    ties = ties[np.isfinite(ties)]
    near = [np.nextafter(ties, np.float32(side)) for side in (-math.inf, math.inf)]
    x = np.concatenate([*grids, ties, *near, np.float32([126.5, 127.5, -128.5, 1e30, -0.0])])
    a, b, c, d = backend.call(ops.narrow, x=x)
    for got, kind in zip((a, b), kinds, strict=True):
        largest = float(ml_dtypes.finfo(kind).max)
        want = np.clip(x, -largest, largest).astype(kind).astype(np.float32)
        np.testing.assert_array_equal(got.astype(np.float32), want)
        assert (np.signbit(got.astype(np.float32)) == np.signbit(want))[~np.isnan(x)].all()
    for got, bits in ((c, 7), (d, 63)):
        finite = [min(max(value, -1e30), 1e30) if value == value else 0 for value in x.tolist()]
        assert got.tolist() == [min(max(round(value), -(2**bits)), 2**bits - 1) for value in finite]


def test_fp8_inputs(ops, body):
    a, b = every_fp8("float8_e4m3fn"), every_fp8("float8_e5m2")
    x, y = body.call(ops.widen, a=a, b=b)
    np.testing.assert_array_equal([x, y], [a.astype(np.float32), b.astype(np.float32)])


@pytest.mark.parametrize(
    ("to", "want"),
    [("uint8", [0, 2, 255]), ("bool", [1, 1, 1]), ("float8_e4m3fn", [-1.25, 2.5, 448])],
)
def test_an_attribute_names_a_dtype(ops, body, to, want):
    x, ones = np.float32([-1.3, 2.5, 1000]), np.ones(3)
    (y, back), grads = differentiate(body, ops.convert, [None, ones], x=x, to=to)
    assert (y.dtype, y.tolist(), back.tolist()) == (to, want, want)
    assert grads["x"].tolist() == [to.startswith("float")] * 3


def test_fp8_outputs_carry_no_gradient(ops):
    x = torch.tensor([[896.0, -2, 1, 0]], requires_grad=True)
    for call in (ops.quantize, torch.compile(ops.quantize, backend="aot_eager", fullgraph=True)):
        q, scale = call(x)
        assert (q.dtype, q.requires_grad) == (torch.float8_e4m3fn, False)
        (grad,) = torch.autograd.grad(q.float().sum() + 448 * scale.sum(), x)
        assert grad.tolist() == [[1, 0, 0, 0]]
    with jax_backend.running_on("cpu") as on_jax:
        for backend in (on_jax, backends.get("numpy")):
            dys = [np.ones(3, "float8_e5m2"), None]
            with jax_backend.jax.enable_x64():
                _, grads = differentiate(backend, ops.convert, dys, x=np.ones(3), to="float8_e5m2")
            assert not grads["x"].any()


def test_integers_are_exact_and_divide_as_in_python(ops, body):
    a, b = [7, -7, 7, -7, 2**62 + 1, -(2**62) - 3, 5], [2, 2, -2, -2, 3, -1, 0]
    q, r, odd, total, least = body.call(ops.integers, a=np.int64([a]), b=np.int16([b]))
    assert q.tolist() == [[x // y if y else 0 for x, y in zip(a, b, strict=True)]]
    assert r.tolist() == [[x % y if y else 0 for x, y in zip(a, b, strict=True)]]
    assert (odd.all(), total.tolist(), least.tolist()) == (True, [sum(a)], [min(a)])


def test_an_exact_quotient_stays_exact_in_half_precision(ops, body):
    whole, nearest = body.call(ops.thirds, x=(7 * np.arange(-36, 37)).astype("bfloat16"))
    assert whole.tolist() == [*range(-36, 37)]
    assert nearest.tolist() == [round(n / 2) for n in range(-36, 37)]


@pytest.mark.parametrize("width", [5, 300])
def test_an_index_outside_the_row_and_the_first_of_the_largest(ops, body, width):
    x = np.zeros((5, width), np.float32)
    x[0, [2, -1]], x[1, [3, -1]], x[2] = 4, math.nan, -math.inf
    i = np.int64([2, -1, width, 2**32, -(2**63)])
    (y, top), grads = differentiate(body, ops.pick, [np.ones(5, np.float32), None], x=x, i=i)
    np.testing.assert_array_equal(y, [8, *[math.nan] * 4])
    assert top.tolist() == [2, 3, 0, 0, 0]
    assert (np.argwhere(grads["x"]).tolist(), grads["x"].sum()) == ([[0, 2]], 2)


@pytest.mark.parametrize("start", [0, 3, 8, -12])
def test_a_slice_by_an_attribute(ops, body, start):
    x, w = np.arange(40, dtype=np.float32).reshape(2, 20), np.arange(8, dtype=np.float32)
    (y,), grads = differentiate(body, ops.window, [x[:, :8]], x=x, w=w, start=start)
    columns, want = slice(start, start + 8), np.zeros_like(x)
    want[:, columns] = x[:, :8] * w
    np.testing.assert_array_equal(y, x[:, columns] * w)
    np.testing.assert_array_equal(grads["x"], want)
    np.testing.assert_array_equal(grads["w"], (x[:, :8] * x[:, columns]).sum(0))


def test_widths_that_only_a_call_can_compare(ops):
    with pytest.raises(ValueError, match=r"`x\[start:start \+ K\]` and `w` to have one width"):
        ops.window(np.ones((2, 20)), np.ones(8), 15)


@pytest.mark.parametrize(
    ("shape", "row"),
    [((3, 50, 8), (3, 1)), ((70, 2, 5), (2,)), ((0, 2, 4), (1, 1)), ((1, 1, 4), ())],
)
def test_gradients_are_summed_over_what_was_broadcast(ops, body, shape, row):
    dy = np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)
    sizes = {"x": shape, "tail": shape[1:], "row": row, "one": ()}
    arguments = {name: np.ones(size, np.float32) for name, size in sizes.items()}
    _, grads = differentiate(body, ops.shared, [dy], **arguments)
    by_row = torch.tensor(dy.sum(-1)).sum_to_size(row)
    assert [grads[name].tolist() for name in ("tail", "row", "one")] == [
        want.tolist() for want in (dy.sum(0), by_row, dy.sum())
    ]


@backends.needs_nvrtc
def test_a_broadcast_sum_repeats_bit_for_bit_and_has_no_full_size_temporary(ops):
    rng = np.random.default_rng(0)
    x, table = (
        rng.standard_normal(shape).astype(np.float32) for shape in ((2, 99, 16), (2, 1, 16))
    )
    forwards, backwards = (
        differentiate(
            backends.Emulated(emulation.DEVICE, reverse), ops.turn, [x], x=x, cos=table, sin=table
        )
        for reverse in (False, True)
    )
    np.testing.assert_array_equal(forwards[1]["cos"], backwards[1]["cos"])
    x, table = (opweld.Meta(shape, "bfloat16") for shape in ((8, 4096, 3072), (8, 1, 3072)))
    arguments = {"x": x, "cos": table, "sin": table}
    _, gradient = opweld.testing.planning.plans(ops.turn, arguments, planning.H100)
    assert 0 < gradient.plan.scratch_bytes < 2 * math.prod(x.shape) / 8


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_librarys_own_loss_behind_a_linear_layer(ops, reduction):
    generator = torch.Generator().manual_seed(0)
    x, weight, pi = (
        torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 5, 3), (7, 3), (2, 5))
    )
    others = {"target": torch.arange(10, dtype=torch.int32).view(2, 5) % 7, "pi": pi}
    got = opweld.primitives.linear_loss(
        ops.focal, x, weight, reduction=reduction, rows_at_once=3, **others
    )
    want = ops.focal(x @ weight.T, **others)
    want = want.sum() if reduction == "sum" else want
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.square().sum(), (x, weight, pi))] for y in (got, want))
    )
