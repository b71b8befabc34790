"""How a jitted function launches the kernels.

With no GPU, the CUDA lowering is compiled for XLA's CPU, and its callback is given copies of XLA's
buffers in the emulator's memory.
"""

import contextlib
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

import opweld
from opweld.runtime import dlpack
from opweld.runtime.cuda import driver, nvrtc
from opweld.runtime.frameworks.jax import gpu as jax_gpu
from opweld.runtime.frameworks.jax import staging
from opweld.testing.emulator.arrays import Array
from support import attention, backends, cases, planning, state
from support.backends import Emulated
from support.jax_backend import assert_close, assert_same, running_on

STREAM = 0x5EED


class Buffer:
    """Says what one of XLA's GPU buffers says, of an emulated array."""

    def __init__(self, array):
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "data": (array.address, False),
            "shape": (1,),
            "typestr": "|u1",
        }

    def __dlpack__(self):
        return np.asarray(self).__dlpack__()

    def __dlpack_device__(self):
        return 2, self.array.device


@contextlib.contextmanager
def fresh_lowerings():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def card():
    try:
        nvrtc.version()
    except ImportError:
        pytest.skip("needs NVRTC")
    return Emulated(planning.H100._replace(multiprocessors=2))


@pytest.fixture
def emulated(card, monkeypatch):
    current, streams = [-1], []
    stream_of = jax_gpu.BUFFERS.stream

    def checked_stream(index):
        streams.append((stream_of(index), current[-1]))
        return streams[-1][0]

    monkeypatch.setattr(jax_gpu.BUFFERS, "stream", checked_stream)

    @contextlib.contextmanager
    def on_device(index):
        current.append(index)
        yield
        current.pop()

    def through_the_emulator(callback, metas, **options):
        def on_cpu(context, results, *operands):
            inputs = [card.array(np.asarray(operand)) for operand in operands]
            outputs = [Array.empty(card.index, meta) for meta in metas]
            for i, tensor in enumerate(inputs):
                if i in options["input_output_aliases"]:
                    outputs[options["input_output_aliases"][i]] = tensor
                else:
                    tensor.allocation.read_only = True
            callback(SimpleNamespace(stream=STREAM), [*map(Buffer, outputs)], *map(Buffer, inputs))
            for result, output in zip(results, outputs, strict=True):
                np.asarray(result)[...] = output.get()

        return buffer_callback(on_cpu, metas, **options)

    cuda = SimpleNamespace(Device=on_device, runtime=SimpleNamespace(getDevice=lambda: current[-1]))
    monkeypatch.setattr(driver, "cupy", lambda: SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(driver, "gpu", {card.index: card.gpu}.get)
    monkeypatch.setattr(jax_gpu, "local_devices", lambda: [card.index])
    monkeypatch.setattr(jax_gpu, "buffer_callback", through_the_emulator)
    monkeypatch.setitem(staging.BODIES, "cpu", jax_gpu.launch)
    with fresh_lowerings(), running_on("cpu") as backend:
        yield backend
    assert set(streams) <= {(STREAM, card.index)}


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        # Random state, saved intermediates, scratch memory and a second launch.
        ("fused_bias_dropout_residual_layer_norm", (5, 24), "bfloat16"),
        # A boolean input that broadcasts, and two outputs.
        ("fused_scale_mask_softmax_dropout", (2, 2, 3, 19), "float32"),
    ],
)
def test_kernels_run_on_xlas_buffers(emulated, card, name, shape, dtype):
    case, executed = cases.BY_NAME[name], card.stream.executed
    cases.check(emulated, case, case.arguments(shape, dtype))
    assert card.stream.executed > executed


def test_layouts_and_tensor_maps(emulated):
    """The output and its gradient reach the gradient's kernels with their heads inside rows."""
    attention.check(emulated, attention.arguments((1, 2), L=5, S=9, D=64, backend="hopper"))


def test_lists_are_written_in_xlas_buffers(emulated, stateful):
    params, grads, velocities = (state.normal((3, 8), (0,), (5,), seed=i) for i in range(3))
    given = state.put(emulated, [params, grads, velocities, np.array(0.5, np.float32)])
    got = jax.jit(stateful.momentum_step)(*given)
    state.assert_close(state.get(emulated, given[0]), params, 0)
    want = stateful.momentum_step(params, grads, velocities, np.array(0.5, np.float32))
    state.assert_close(state.get(emulated, got), want)


def test_a_donated_cache_is_not_copied(emulated):
    caches, tokens = state.normal((2, 64, 1, 4), (2, 64, 1, 4)), state.normal((2, 1, 1, 4)) * 2
    given = state.put(emulated, [*caches, *tokens, np.array([3, 63], np.int32)])
    compiled = jax.jit(opweld.append_kv, donate_argnums=(0, 1)).lower(*given).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == 2 * caches[0].nbytes
    assert " copy(" not in compiled.as_text()
    want = opweld.append_kv(*caches, *tokens, np.array([3, 63], np.int32))
    state.assert_close(state.get(emulated, compiled(*given)), want, 0)


def test_the_addresses_of_xlas_own_buffers():
    """On a GPU they are of the same class, and export themselves by the same code."""
    pairs = []

    def callback(context, result, *operands):
        for array in (result, *operands):
            pairs.append((dlpack.address(array), np.asarray(array).ctypes.data))

    with running_on("cpu"):
        arrays = [jnp.ones(5, dtype) for dtype in ("bool", "bfloat16", "uint32")]
        buffer_callback(callback, opweld.Meta((3,), "uint8"))(*arrays).block_until_ready()
    assert len(pairs) == 4
    assert all(got == want for got, want in pairs)


def test_the_key_is_read_from_device_memory(emulated):
    x = np.ones((2, 32), np.float32)
    drop = jax.jit(lambda x, key: opweld.fused_dropout_add(x, x, generator=key))
    for seed in (1, 2):
        want = opweld.fused_dropout_add(x, x, generator=opweld.RandomState(seed))
        assert_same(drop(x, jax.random.key(seed)), want)


def test_a_plan_with_no_launches_gives_zeros(emulated, card):
    case, executed = cases.BY_NAME["skip_layernorm"], card.stream.executed
    _, grads = cases.check(emulated, case, case.arguments((0, 16)))
    assert_same(grads["scale"], np.zeros(16, np.float32))
    assert card.stream.executed == executed


def test_an_input_that_the_kernel_cannot_index_is_copied(emulated):
    rng = np.random.default_rng(0)
    given = {
        "x": rng.standard_normal((2, 2, 2, 2, 2, 8), np.float32),
        "mask": rng.random((2, 1, 2, 1, 2, 8)) < 0.7,
    }
    lowered = jax.jit(opweld.fused_scale_mask_softmax).lower(**given)
    assert "broadcast_in_dim" in lowered.as_text()
    assert_close(lowered.compile()(**given), opweld.fused_scale_mask_softmax(**given))


@pytest.mark.parametrize(("setting", "suffix"), [("", ""), ("1", "_cmd_buffer")])
def test_the_platform_chooses_the_body(card, monkeypatch, setting, suffix):
    monkeypatch.setattr(jax_gpu, "local_devices", lambda: [card.index])
    monkeypatch.setattr(driver, "gpu", {card.index: card.gpu}.get)
    monkeypatch.setenv(jax_gpu.COMMAND_BUFFERS, setting)
    with fresh_lowerings():
        x = jax.ShapeDtypeStruct((2, 32), np.float32)
        traced = jax.jit(lambda x: opweld.fused_dropout_add(x, x, generator=cases.STATE)).trace(x)
        for platform, target in (("cuda", f"gpu_callback{suffix}("), ("cpu", "cpu_callback(")):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            assert f"@xla_buffer_python_{target}" in text


@pytest.mark.parametrize("setting", [pytest.param(s, marks=backends.GPU_MARKS) for s in ("0", "1")])
def test_launches_keep_their_place_among_xlas_own(monkeypatch, setting):
    """Each product is slow enough that a launch on another stream would overtake it."""

    def chain(x, w, key, drop):
        for part in jax.random.split(key, 6):
            x = drop(x @ w, part)
        return x

    def ours(x, key):
        return opweld.fused_residual_dropout_bias(x, generator=key)

    monkeypatch.setenv(jax_gpu.COMMAND_BUFFERS, setting)
    with fresh_lowerings(), running_on("cuda"):
        x, w = jnp.ones((4096, 4096), "bfloat16"), jnp.eye(4096, dtype="bfloat16")
        jitted = jax.jit(lambda x, w, key: chain(x, w, key, ours))
        for seed in range(3):
            key = jax.random.key(seed)
            want = chain(x, w, key, lambda x, key: ours(x.block_until_ready(), key))
            assert 0.01 < (want != 0).mean() < 0.02
            assert_same(jitted(x, w, key), want)
