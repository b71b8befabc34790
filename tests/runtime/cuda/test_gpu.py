"""Streams, graphs, devices and allocators."""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import opweld
from opweld.kernels.dropout import keep_mask
from support import backends
from support.backends import as_tuple
from support.cases import BY_NAME, CASES, STATE, assert_identical, check, name_of, run

pytestmark = backends.GPU_MARKS

every_op = pytest.mark.parametrize("case", CASES, ids=name_of)

BUSY_CYCLES = 200_000_000


@pytest.fixture
def cupy():
    return backends.get("cupy").cupy


@pytest.fixture
def cuda():
    return backends.get("torch-cuda")


def test_torch_work_is_ordered_on_a_side_stream_with_no_sync():
    x = torch.zeros(64, 256, device="cuda", requires_grad=True)
    dy = torch.zeros_like(x)
    torch.autograd.grad(opweld.fused_dropout_act_bias(x, activation="relu", training=False), x, dy)
    with torch.no_grad():
        x.fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for warm_up in (True, False):  # The first pass may wait, in the allocator.
            torch.cuda._sleep(BUSY_CYCLES)
            with torch.no_grad():
                x.fill_(1 if warm_up else 3)
            y = opweld.fused_dropout_act_bias(x, activation="relu", training=False)
            torch.cuda._sleep(BUSY_CYCLES)
            (dx,) = torch.autograd.grad(y, x, dy.fill_(1 if warm_up else 5))
        assert not side.query()
    side.synchronize()
    assert (y == 3).all()
    assert (dx == 5).all()


def test_cupy_work_is_ordered_on_a_side_stream(cupy):
    x = cupy.zeros((64, 256), "float32")
    opweld.vjp(opweld.fused_residual_dropout_bias, x, training=False)[1](x)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with cupy.cuda.Stream.from_external(side), torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        x.fill(3)
        y, pullback = opweld.vjp(opweld.fused_residual_dropout_bias, x, training=False)
        dx = pullback(x)["x"]
    side.synchronize()
    assert (y.get() == 3).all()
    assert (dx.get() == 3).all()


@every_op
def test_torch_graph_capture(cuda, case):
    shape = (3, 5, 72)
    tensors = cuda.arrays(case.arguments(shape, seed=1))
    leaves = {name: tensors[name].requires_grad_() for name in (*case.full, *case.weights)}
    output_grads = case.output_grads(shape, "float32")
    grad_tensors = [*map(cuda.array, output_grads)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = as_tuple(case.op(**tensors))
        grads = torch.autograd.grad(outputs, [*leaves.values()], grad_tensors)
    arguments = case.arguments(shape, seed=2)
    with torch.no_grad():
        for name in (*leaves, *["mask"] * case.masked):
            tensors[name].copy_(cuda.array(arguments[name]))
    graph.replay()
    got = [*map(cuda.host, outputs)], dict(zip(leaves, map(cuda.host, grads), strict=True))
    assert_identical(got, run(cuda, case, arguments, output_grads))


def test_each_replay_draws_a_mask_that_its_backward_shares():
    x = torch.ones(64, 256, device="cuda", requires_grad=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = opweld.fused_residual_dropout_bias(x)
        (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    masks = set()
    for _ in range(3):
        graph.replay()
        assert torch.equal(y, dx)
        assert 0.47 < (y != 0).float().mean() < 0.53
        masks.add(y.detach().cpu().numpy().tobytes())
    assert len(masks) == 3


def test_cupy_graph_capture(cupy):
    x = cupy.ones((64, 256), "float32")
    call = functools.partial(opweld.fused_residual_dropout_bias, x, generator=STATE)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        call()
        stream.begin_capture()
        y = call()
        graph = stream.end_capture()
        x.fill(4)
        graph.launch(stream)
        stream.synchronize()
    np.testing.assert_array_equal(y.get(), 8 * keep_mask(STATE, 0.5, (64, 256)))


@contextlib.contextmanager
def capturing(cupy):
    """Gives a list, which gets the graph."""
    cupy.cuda.Device().synchronize()
    graphs, stream = [], cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        yield graphs
    finally:
        graphs.append(stream.end_capture())


@pytest.mark.parametrize("generator", [None, opweld.Generator(0)])
def test_a_cupy_graph_refuses_to_repeat_one_mask(cupy, generator):
    x = cupy.ones((64, 256), "float32")
    with cupy.cuda.Stream(), capturing(cupy), pytest.raises(RuntimeError, match="one mask"):
        opweld.fused_dropout_add(x, x, generator=generator)


@pytest.mark.parametrize("name", ["skip_layernorm", "fused_feedforward"])
def test_a_cupy_graph_keeps_its_memory_for_as_long_as_it_lives(cupy, name):
    x, w = (cupy.asarray(opweld.testing.tensor((n, 256), "float32")) for n in (4096, 256))
    given = (x, x, w[0], w[1]) if name == "skip_layernorm" else (x, w, w, w[0])
    options = {} if name == "skip_layernorm" else {"generator": STATE}

    def step():
        return opweld.vjp(getattr(opweld, name), *given, **options)[1](x)["x"]

    pool = cupy.cuda.MemoryPool()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator(pool.malloc):
        want = step().get()
        with capturing(cupy) as graphs:
            got = step()
        free = pool.free_bytes()
        later = [cupy.full(512, 7, "uint8") for _ in range(64)]
        later += [cupy.full(1 << 16, 7, "uint8") for _ in range(1 + (free >> 16) + 512)]
        graphs[0].launch(stream)
        np.testing.assert_array_equal(got.get(), want)
        assert all(bool((array == 7).all()) for array in later)
        del later, got, graphs
        for _ in range(200):  # The driver tells of a graph's end on another thread.
            stream.synchronize()
            opweld.fused_swiglu(w, w)
            if not pool.used_bytes():
                break
            time.sleep(0.01)
        assert pool.used_bytes() == 0


def test_threads_launch_their_own_parameters(cuda):
    def work(value):
        x = torch.full((4, 64), float(value), device="cuda")
        return all((opweld.fused_dropout_add(x, x, 0.0) == 2 * value).all() for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(8)))


def test_torch_calls_use_only_torch_memory_and_keep_only_their_result(cupy):
    x = torch.randn(512, 1024, device="cuda")
    opweld.skip_layernorm(x, x)
    pool, before = cupy.get_default_memory_pool().total_bytes(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = opweld.skip_layernorm(x, x)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
    assert cupy.get_default_memory_pool().total_bytes() == pool


def test_inputs_on_two_devices_or_from_two_frameworks(cupy):
    x = torch.ones(2, 8, device="cuda")
    opweld.skip_layernorm(x, x)
    with pytest.raises(ValueError, match="`y` must be on cuda:0, like `x`, got the CPU"):
        opweld.skip_layernorm(x, x.cpu())
    with pytest.raises(TypeError, match=r"`y` must be a torch tensor, like `x`, got cupy\.ndarray"):
        opweld.skip_layernorm(x, cupy.ones((2, 8), "float32"))
    with pytest.raises(
        TypeError, match=r"`scale` must be a CuPy array, like `x`, got numpy\.ndarray"
    ):
        opweld.skip_layernorm(cupy.ones((2, 8), "float32"), scale=np.ones(8, "float32"))


@every_op
@pytest.mark.parametrize("width", [1, 3, 1025, 3584, 12288, 65537, 262144])
def test_every_output_element_is_written_and_nothing_else(cupy, case, width):
    """Every allocation starts as NaN, between guards that must still be NaN afterwards."""
    guard, blocks = 512, []

    def poisoned(size):
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size + 2 * guard), 0)
        memory.memset(0xFF, size + 2 * guard)
        blocks.append(cupy.ndarray(size + 2 * guard, "uint8", memory))
        return memory + guard

    with cupy.cuda.using_allocator(poisoned):
        check(backends.get("cupy"), case, case.arguments((1, 3, 3, width), "bfloat16"))
    assert all(
        (block[:guard].get() == 0xFF).all() and (block[-guard:].get() == 0xFF).all()
        for block in blocks
    )


def test_explain_names_the_kernel_its_launch_and_what_slows_it(cuda):
    case = BY_NAME["skip_layernorm"]
    tensors = cuda.arrays(case.arguments((64, 1024), "bfloat16"))
    plain = opweld.explain(case.op, **tensors)
    assert (plain.backend, plain.body) == ("cuda", "norm.cu")
    assert plain.device == torch.cuda.get_device_name()
    assert f"{plain.launches[0].blocks} blocks of {plain.launches[0].threads} threads" in plain
    assert "`y`" not in plain
    strided = opweld.explain(case.op, **tensors | {"y": tensors["y"].T.contiguous().T})
    assert "`y` is read singly, not in vectors: its column stride is 64" in strided


@pytest.mark.huge
def test_more_elements_than_32_bits_count():
    """One test for every op, so that parallel workers do not each take the memory."""
    if torch.cuda.mem_get_info()[0] < 50e9:
        pytest.skip("needs 50 GB of free GPU memory")
    width = 4096
    data = torch.empty(1048577, width, dtype=torch.float16, device="cuda").normal_()
    weight = torch.randn(width, dtype=torch.float16, device="cuda")

    def first_output_and_gradient(case, x, **more):
        tensors = dict.fromkeys(case.full, x) | dict.fromkeys(case.weights, weight)
        tensors |= {"mask": weight > 0} if case.masked else {}
        tensors |= {"diagonal": width} if case.full == ("a",) else {}
        result, pullback = opweld.vjp(case.op, **tensors, **more)
        return as_tuple(result)[0][-1].clone(), pullback(x)[case.full[0]][-1].clone()

    for case in CASES:
        rate = {case.rate: 0.0} if case.rate else {}
        among = first_output_and_gradient(case, data[:524289], **rate)
        alone = first_output_and_gradient(case, data[524288:524289], **rate)
        assert all(map(torch.equal, among, alone)), case.name
        if case.rate:
            last = keep_mask(STATE, 0.5, (width,), first_draw=1048576 * width // 8)
            assert 0.45 < (last == keep_mask(STATE, 0.5, (width,))).mean() < 0.55
            y, dx = first_output_and_gradient(case, data, **{case.rate: 0.5}, generator=STATE)
            dropped = (y if "softmax" in case.name else dx).cpu().numpy() == 0
            assert dropped[~last].all(), case.name
            assert not dropped[last].all(), case.name

    flat = data.view(-1)[:-3]  # One ragged row of more than 2^32 elements.
    y = opweld.fused_dropout_act_bias(flat, activation="relu", training=False)
    assert torch.equal(y[-5000:], flat[-5000:].relu())
    del y, flat, data
    torch.cuda.empty_cache()
