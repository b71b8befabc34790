"""Arrays of other libraries, which opweld reads through DLPack."""

import gc
import importlib.util
import weakref

import numpy as np
import pytest
import torch

import opweld
from support import backends, blocks, cases


class Other:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Old(Other):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class Elsewhere(Other):
    def __dlpack_device__(self):
        return self._array, 0


@pytest.fixture
def native(torch_backend):
    """The backend whose arrays come back."""
    return backends.get("cupy" if torch_backend.on_gpu else "numpy")


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("kind", [Other, Old])
def test_outputs_and_gradients(torch_backend, native, kind, dtype):
    for name in ("fused_bias_dropout_residual_layer_norm", "fused_scale_mask_softmax"):
        case = cases.BY_NAME[name]
        given, grads = case.arguments((2, 3, 19), dtype), case.output_grads((2, 3, 19), dtype)
        others = {
            name: kind(array) if isinstance(array, torch.Tensor) else array
            for name, array in torch_backend.arrays(given).items()
        }
        assert type(case.op(**others)) is type(native.array(0))
        got = native.differentiate(case.op, others, [kind(torch_backend.array(grads[0]))])
        cases.assert_identical(got, cases.run(native, case, given, grads))


def test_a_result_can_be_passed_on_beside_other_arrays(torch_backend, native):
    host = np.random.default_rng(0).standard_normal((9, 8), np.float32)
    x, weight = Other(torch_backend.array(host)[1:].T), Other(torch_backend.array(host)[:8, 0])
    got = opweld.fused_rms_norm(opweld.fused_swiglu(x, x), weight)
    want = opweld.fused_rms_norm(opweld.fused_swiglu(host[1:].T, host[1:].T), host[:8, 0])
    np.testing.assert_allclose(native.host(got), want, rtol=1e-5)
    assert opweld.raw.fused_swiglu(x, x).out.shape == (8, 8)
    assert opweld.explain(opweld.fused_swiglu, x, x).backend == ("numpy", "cuda")[native.on_gpu]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_composites(torch_backend, native, dtype):
    op = opweld.fused_attention
    given = blocks.attention_arguments(dtype, cached=True) | {"generator": blocks.STATE}
    grads = [np.sin(output) for output in op(**given)]
    want = blocks.differentiate(native, op, given, grads)
    others = {
        name: Other(array) if isinstance(array, torch.Tensor) else array
        for name, array in torch_backend.arrays(given).items()
    }
    got = native.differentiate(op, others, [Other(torch_backend.array(grad)) for grad in grads])
    cases.assert_identical(got, want)
    for function in (op, opweld.raw.fused_attention):
        outputs = function(**others | {"x": native.array(given["x"])})
        cases.assert_identical(([*map(native.host, outputs)], {}), (want[0], {}))
    assert opweld.explain(op, **others).backend == "composite"
    with pytest.raises(TypeError, match=r"^fused_attention: `ln_bias`: it must be in"):
        op(**others | {"ln_bias": Elsewhere(8)})


def test_each_shape_and_dtype_is_checked():
    x = Other(torch.ones(2, 4))
    opweld.fused_swiglu(x, x)
    with pytest.raises(ValueError, match=r"`up` must have shape .* got \[2, 3\]"):
        opweld.fused_swiglu(x, Other(torch.ones(2, 3)))
    with pytest.raises(TypeError, match=r"`up` must have dtype float32 .* got bfloat16"):
        opweld.fused_swiglu(x, Other(torch.ones(2, 4, dtype=torch.bfloat16)))


def test_an_array_is_given_back():
    array = np.ones(4, np.float32)
    array.flags.writeable = False
    alive = weakref.ref(array)
    opweld.skip_layernorm(Other(array))
    del array
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("gate", "up", "message"),
    [
        (Elsewhere(8), None, "`gate` must be in host or CUDA memory, got DLPack's device type 8"),
        (np.ones(4), Elsewhere(2), "`up`: it must be in host memory like the other inputs"),
        (Other(torch.ones(4, requires_grad=True)), None, "`gate`: it cannot be read .* gradient"),
        (Other(torch.zeros(4, dtype=torch.float8_e5m2)), np.ones(4), "`gate`.* dtype"),
        (torch.ones(4), Other(np.ones(4)), "`up` must be a torch tensor, like `gate`"),
        (Other(np.ones(4)), torch.ones(4), "`up` must be a NumPy array, like `gate`"),
    ],
)
def test_bad_calls(gate, up, message):
    with pytest.raises(TypeError, match=f"^fused_swiglu: {message}"):
        opweld.fused_swiglu(gate, up)


@pytest.mark.skipif(bool(importlib.util.find_spec("cupy")), reason="CuPy is installed")
def test_an_array_on_a_gpu_needs_cupy():
    with pytest.raises(ImportError, match="`x` is on a GPU, which needs CuPy"):
        opweld.skip_layernorm(Elsewhere(2))


@pytest.mark.parametrize("slow", ["theirs", "ours"])
@pytest.mark.parametrize("name", backends.parameters(["cupy"]))
def test_both_streams_are_ordered(name, slow):
    cupy = backends.get(name).cupy
    x = torch.zeros(4096, 4096, device="cuda")
    opweld.fused_dropout_add(Other(x), Other(x), training=False)  # Compiles it.
    torch.cuda.synchronize()
    theirs = torch.cuda.Stream()
    with torch.cuda.stream(theirs), cupy.cuda.Stream(non_blocking=True) as ours:
        with torch.cuda.stream(theirs if slow == "theirs" else torch.cuda.ExternalStream(ours.ptr)):
            torch.cuda._sleep(3 * 10**8)
        x.fill_(3)
        y = opweld.fused_dropout_add(Other(x), Other(x), training=False)
        x.fill_(5)
        assert (y.get() == 6).all()
