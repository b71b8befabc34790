"""CuPy's products: on a GPU, and on host memory under a model of cuBLASLt's contract."""

import contextlib
import ctypes
import enum
import importlib
import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import opweld
from opweld.runtime.cuda import cublas
from opweld.runtime.frameworks.numpy.framework import FRAMEWORK
from opweld.testing import tensor
from support import backends, blocks

DTYPES = {2: np.float16, 14: ml_dtypes.bfloat16, 0: np.float32, 1: np.float64}
LAYOUTS = ["contiguous", "transposed", "padded", "strided", "misaligned"]
STREAM = 77


def _names(text):
    return enum.Enum("Names", {name: name for name in text.split()}, type=str)


def _memory(address, count, dtype):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


class Model:
    """The calls that opweld makes, as NVIDIA documents them: matrices are stored by columns."""

    Epilogue = enum.IntEnum(
        "Epilogue",
        {"DEFAULT": 1, "RELU": 2, "BIAS": 4, "RELU_BIAS": 6, "GELU": 32, "GELU_BIAS": 36},
    )
    ReductionScheme = SimpleNamespace(COMPUTE_TYPE=2)
    MatmulDescAttribute = _names("TRANSA TRANSB EPILOGUE BIAS_POINTER")
    MatmulPreferenceAttribute = _names(
        "MAX_WORKSPACE_BYTES REDUCTION_SCHEME_MASK "
        + " ".join(f"MIN_ALIGNMENT_{letter}_BYTES" for letter in "ABCD")
    )
    matmul_heuristic_result_dtype = np.dtype([("algo", "u8", 8), ("workspace_size", "u8")])
    cuBLASLtError = RuntimeError

    def __init__(self):
        self.has_epilogues, self.planned = True, 0
        self.create = self.matmul_preference_create = dict
        self.matmul_desc_create = lambda compute, scale: {"scale": DTYPES[scale]}
        self.matmul_preference_set_attribute = self.matmul_desc_set_attribute
        self.matmul_desc_destroy = self.matmul_preference_destroy = dict.clear
        self.matrix_layout_destroy = list.clear

    def matmul_desc_set_attribute(self, owner, name, address, size):
        assert size == (8 if name in ("BIAS_POINTER", "MAX_WORKSPACE_BYTES") else 4)
        owner[name] = int(_memory(address, 1, f"u{size}")[0])

    def matrix_layout_create(self, element, rows, columns, leading):
        assert leading >= rows > 0 and columns > 0
        return [DTYPES[element], rows, columns, leading]

    def matmul_algo_get_heuristic(self, _, description, a, b, c, d, preference, n, choice, found):
        self.planned += 1
        _memory(found, 1, np.int32)[0] = self.has_epilogues or description["EPILOGUE"] == 1
        alignments = [preference[f"MIN_ALIGNMENT_{letter}_BYTES"] for letter in "ABCD"]
        _memory(choice, 9, np.uint64)[[0, 1, 2, 3, 8]] = *alignments, 64

    def matmul(self, _, description, alpha, a, la, b, lb, beta, c, lc, d, ld, algorithm, *rest):
        workspace, workspace_bytes, stream = rest
        assert (bool(workspace), workspace_bytes, stream) == (True, 64, STREAM)
        assert not (np.array([a, b, c, d], np.uint64) % _memory(algorithm, 4, np.uint64)).any()
        a, b, c, d = (self._matrix(*pair) for pair in ((a, la), (b, lb), (c, lc), (d, ld)))
        wide, epilogue = description["scale"], description["EPILOGUE"]
        alpha, beta = (_memory(pointer, 1, wide)[0] for pointer in (alpha, beta))
        a, b = (a.T if description["TRANSA"] else a), (b.T if description["TRANSB"] else b)
        z = alpha * a.astype(wide) @ b.astype(wide) + (beta * c.astype(wide) if beta else 0)
        assert z.shape == d.shape
        if epilogue & 4:
            assert description["BIAS_POINTER"] % 16 == 0
            z += _memory(description["BIAS_POINTER"], len(d), d.dtype).astype(wide)[:, None]
        d[...] = activated(z, "relu" if epilogue & 2 else "gelu_tanh" if epilogue & 32 else "none")

    def _matrix(self, address, layout):
        dtype, rows, columns, leading = layout
        flat = _memory(address, (columns - 1) * leading + rows, dtype)
        return np.ndarray((rows, columns), dtype, flat, 0, (flat.itemsize, leading * flat.itemsize))


class HostArray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data, device_id=0)


def activated(z, activation):
    return opweld.fused_dropout_act_bias(z, activation=activation, dropout_rate=0)


@contextlib.contextmanager
def _modelled():
    def made_by(function):
        return lambda *args: function(*args).view(HostArray)

    cupy = SimpleNamespace(
        ndarray=HostArray,
        empty=made_by(lambda shape, dtype: np.full(shape, np.nan, dtype)),
        zeros=made_by(np.zeros),
        full=made_by(np.full),
        cuda=SimpleNamespace(
            Device=contextlib.nullcontext,
            alloc=lambda size: SimpleNamespace(ptr=size),
            get_current_stream=lambda: SimpleNamespace(ptr=STREAM),
        ),
    )
    model = Model()
    enums = SimpleNamespace(
        ComputeType={"COMPUTE_32F": 68, "COMPUTE_64F": 70}, Operation={"N": 0, "T": 1}
    )
    nvmath = SimpleNamespace(
        CudaDataType={"CUDA_R_16F": 2, "CUDA_R_16BF": 14, "CUDA_R_32F": 0, "CUDA_R_64F": 1},
        bindings=SimpleNamespace(cublasLt=model, cublas=enums),
    )
    package = "opweld.runtime.frameworks.cupy"
    capture = SimpleNamespace(graph_memory=contextlib.nullcontext)
    with mock.patch.dict(sys.modules, {"cupy": cupy, f"{package}.capture": capture}):
        sys.modules.pop(f"{package}.primitives", None)
        arrays = importlib.import_module(f"{package}.primitives").CupyPrimitives()
    with mock.patch.multiple(cublas, _nvmath=lambda: nvmath, _handle=lambda device: None):
        cublas.plan.cache_clear()
        yield SimpleNamespace(
            arrays=arrays, model=model, upload=lambda x: x.view(HostArray), download=np.asarray
        )
        cublas.plan.cache_clear()


@pytest.fixture(params=["model", pytest.param("gpu", marks=backends.GPU_MARKS)])
def device(request):
    if request.param == "model":
        with _modelled() as modelled:
            yield modelled
        return
    from opweld.runtime.frameworks.cupy.primitives import CupyPrimitives
    from opweld.testing.device import _Upload

    yield SimpleNamespace(
        arrays=CupyPrimitives(), upload=lambda x: _Upload(x).array, download=lambda x: x.get()
    )


def assert_close(got, exact, dtype, roundings=1):
    """To a rounding of the dtype at the largest value, and the error of a sum."""
    unit = roundings * float(ml_dtypes.finfo(dtype).eps) + 8 * np.finfo(cublas.acc(dtype)).eps
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    slack = unit * np.abs(exact).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float64), exact, rtol=0, atol=slack)


def check_linear(device, shape, dtype, layouts, activation="none", bias=True, roundings=1):
    rows, depth, width = shape
    shapes = [(rows, depth), (depth, width), (width,)]
    host = [
        tensor(shape, dtype, seed=i, layout=layout)
        for i, (shape, layout) in enumerate(zip(shapes, layouts, strict=True))
    ][: 2 + bias]
    operands = [*map(device.upload, host), None][:3]
    exact = FRAMEWORK.primitives.linear(
        *[*(array.astype(np.float64) for array in host), None][:3], "none"
    )
    got = device.download(device.arrays.linear(*operands, activation))
    assert_close(got, activated(exact, activation), dtype, roundings)


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_every_layout_and_shape(device, dtype):
    shapes = [(5, 7, 3), (16, 24, 8), (1, 7, 3), (5, 1, 3), (5, 7, 1), (0, 7, 3), (5, 0, 3)]
    for shape, (a, b) in itertools.product(shapes, itertools.product(LAYOUTS, repeat=2)):
        check_linear(device, shape, dtype, (a, b, a))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", ["none", "relu", "gelu_tanh"])
def test_every_epilogue(device, activation, bias):
    for shape, layout in itertools.product([(16, 24, 8), (5, 7, 3), (1, 1, 1)], LAYOUTS):
        check_linear(device, shape, np.float16, [layout] * 3, activation, bias)


def test_a_product_with_no_kernel_for_its_epilogue():
    with _modelled() as device:
        device.model.has_epilogues = False
        check_linear(device, (5, 7, 3), np.float16, ["contiguous"] * 3, roundings=2)
        with pytest.raises(RuntimeError, match="cuBLASLt has no kernel"):
            check_linear(device, (5, 7, 3), np.float16, ["contiguous"] * 3, "relu")


def test_a_plan_is_made_once_and_takes_each_calls_bias():
    with _modelled() as device:
        x, weight = (device.upload(np.ones((4, 4), np.float32)) for _ in range(2))
        biases = [device.upload(np.full(4, i, np.float32)) for i in range(40)]
        assert [device.arrays.linear(x, weight, b, "none")[0, 0] for b in biases] == [*range(4, 44)]
        assert device.model.planned <= 5  # One for each alignment of the result, 16 to 256.


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("rows", [0, 1, 6])
def test_products_accumulate_and_fill_slices(device, dtype, layout, rows):
    a, grad = tensor((5, rows), dtype, seed=1), tensor((rows, 3), dtype, layout="strided")
    start = tensor((5, 9), dtype, layout=layout)

    def gradients(arrays, move):
        out, sums = move(start.copy(order="K")), move(np.zeros(3, dtype))
        arrays.multiply_into(out[:, :3], move(a), move(grad))
        arrays.multiply_into(out[:, 6:], move(a), move(grad), accumulate=True)
        arrays.sum_rows_into(sums, move(grad))
        return out, sums

    exact = gradients(FRAMEWORK.primitives, lambda array: array.astype(np.float64))
    for got, want in zip(gradients(device.arrays, device.upload), exact, strict=True):
        assert_close(device.download(got), want, dtype, roundings=2)


def test_concatenate(device):
    pieces = [tensor((2, size, 3), ml_dtypes.bfloat16, layout="padded") for size in (2, 0, 1)]
    joined = device.arrays.concatenate([*map(device.upload, pieces)], 1)
    np.testing.assert_array_equal(device.download(joined), np.concatenate(pieces, 1))


def test_a_nan_survives_the_epilogue(backend):
    arguments = blocks.normal({"input": (16, 16), "w": (16, 16), "bias": (16,)}, np.float16)
    arguments["input"][3, 0] = np.nan
    out = backend.call(opweld.fc, **arguments, activation_type="relu")
    assert np.isnan(out).all(1).tolist() == [row == 3 for row in range(16)]


@pytest.mark.parametrize("name", backends.parameters(["cupy"]))
def test_a_block_and_its_gradient_in_a_graph_on_a_side_stream(name):
    backend = backends.get(name)
    cupy, host = backend.cupy, blocks.feedforward_arguments(np.float32)
    arguments = backend.arrays(host) | {"generator": blocks.STATE}
    dy = backend.array(tensor(host["x"].shape, np.float32))

    def step():
        out, pullback = opweld.vjp(opweld.fused_feedforward, **arguments)
        return [out, *pullback(dy).values()]

    cupy.cuda.Device().synchronize()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        step()
        stream.begin_capture()
        captured = step()
        graph = stream.end_capture()
        arguments["x"] *= 2
        graph.launch(stream)
        replayed = [array.get() for array in captured]
        for got, want in zip(replayed, step(), strict=True):
            np.testing.assert_array_equal(got, want.get())
