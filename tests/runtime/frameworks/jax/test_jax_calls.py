"""Single calls with JAX arrays: values, gradients, keys and errors."""

import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opweld
from opweld import cli
from support import attention, backends, cases
from support.declarations import SAMPLES
from support.jax_backend import PLATFORMS, assert_same, running_on

NUMPY = backends.get("numpy")


@pytest.fixture(params=PLATFORMS)
def jax_backend(request):
    with running_on(request.param) as backend:
        yield backend


@pytest.fixture
def on_cpu():
    with running_on("cpu") as backend:
        yield backend


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("case", cases.CASES, ids=cases.name_of)
def test_outputs_and_gradients(jax_backend, case, dtype):
    cases.check(jax_backend, case, case.arguments((2, 3, 5, 19), dtype))


@pytest.mark.parametrize("case", [c for c in cases.CASES if c.optional], ids=cases.name_of)
def test_float64_with_no_optional_inputs(jax_backend, case):
    with jax.enable_x64():
        absent = dict.fromkeys(case.optional)
        cases.check(jax_backend, case, case.arguments((3, 19), "float64", **absent))


@pytest.mark.parametrize("used", [0, 1])
def test_an_output_with_no_gradient(jax_backend, used):
    case = cases.BY_NAME["fused_scale_mask_softmax_dropout"]
    grads = case.output_grads((3, 19), "float32")
    grads[1 - used] = None
    cases.check(jax_backend, case, case.arguments((3, 19)), grads)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": ("float32", (2, 1, 1, 56)), "dropout_p": 0.2, "heads": (2, 3)},
        {"heads": (2, 4), "key_heads": (2, 2), "enable_gqa": True, "is_causal": True},
        {"heads": ()},
    ],
)
def test_outputs_that_have_a_layout(jax_backend, options):
    given = attention.arguments(**options)
    results = attention.check(jax_backend, given)
    if jnp.ones(()).device.platform == "cpu":
        assert_same(results, attention.run(NUMPY, given))


def test_empty_inputs(jax_backend):
    case = cases.BY_NAME["fused_bias_dropout_residual_layer_norm"]
    (y,), grads = cases.check(jax_backend, case, case.arguments((0, 4, 16)))
    assert y.shape == (0, 4, 16)
    assert_same(grads["ln_scale"], np.zeros(16, np.float32))


def test_an_eager_call_compiles_once(on_cpu, caplog):
    x = on_cpu.array(np.ones((3, 11), np.float32))
    keys = [jax.random.key(seed) for seed in range(2)]

    def compilations(key):
        caplog.clear()
        with jax.log_compiles():
            y = opweld.fused_dropout_add(x, x, generator=key)
            jax.vjp(lambda x: opweld.fused_dropout_add(x, x, generator=key), x)[1](y)
        assert isinstance(y, jax.Array)
        return sum("Compiling" in message for message in caplog.messages)

    assert compilations(keys[0]) > 0
    assert compilations(keys[1]) == 0


def test_each_attribute_value_gets_its_own_result(on_cpu):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    for scale in (1.0, 2.0, 1):
        arguments = {"x": x, "mask": x != 1, "scale": scale}
        with jax.disable_jit(scale == 2):
            got = on_cpu.call(opweld.fused_scale_mask_softmax, **arguments)
        assert_same(got, opweld.fused_scale_mask_softmax(**arguments))


def _mask(generator, array=jnp.asarray):
    x = array(np.ones((4, 64), np.float32))
    return np.asarray(opweld.fused_residual_dropout_bias(x, generator=generator))


def test_a_key_is_a_random_state(jax_backend):
    want = _mask(opweld.RandomState(7), np.asarray)
    for same in (jax.random.key(7), jax.random.PRNGKey(7), opweld.RandomState(7)):
        assert_same(_mask(same), want)
    four_words = jax.random.wrap_key_data(np.array([1, 2, 3, 4], np.uint32), impl="rbg")
    state = opweld.RandomState(1 + (2 << 32), 3 + (4 << 32))
    assert_same(_mask(four_words), _mask(state, np.asarray))
    first, second = map(_mask, jax.random.split(jax.random.key(7)))
    assert 0.35 < (first == second).mean() < 0.65


def test_a_call_that_draws_nothing_needs_no_key(on_cpu):
    x = jnp.ones((2, 4))
    assert_same(jax.jit(lambda x: opweld.fused_dropout_add(x, x, training=False))(x), x + x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"generator": None}, TypeError, "`generator` must be a JAX key"),
        (lambda x: {"generator": opweld.Generator(0)}, TypeError, "got opweld.*Generator"),
        (lambda x: {"generator": 0, "p": 0}, TypeError, "`generator` must be .* got builtins.int"),
        (lambda x: {"generator": x}, TypeError, "`generator` .* got an array of float32"),
        (
            lambda x: {"generator": jax.random.split(jax.random.key(0), 3)},
            ValueError,
            "`generator` must be a single key",
        ),
        (lambda x: {"y": np.ones((2, 4))}, TypeError, "`y` must be a JAX array, like `x`"),
        (lambda x: {"y": None}, TypeError, "`y` must be a tensor"),
        (lambda x: {"y": jax.random.key(0)}, TypeError, "`y`: key<fry> is not a dtype"),
        (lambda x: {"y": x[:, :3]}, ValueError, r"`y` must have shape .* got \[2, 3\]"),
        (lambda x: {"y": x.astype("float16")}, TypeError, "`y` must have dtype float32"),
        (lambda x: {"p": x[0, 0]}, TypeError, "`p` must be a float"),
        (lambda x: {"p": 1.5}, ValueError, "requires 0 <= p <= 1"),
    ],
)
def test_bad_calls(on_cpu, wrap, change, error, message):
    def call(x):
        return opweld.fused_dropout_add(**{"x": x, "y": x, "generator": cases.STATE} | change(x))

    with pytest.raises(error, match=f"^fused_dropout_add: .*{message}"):
        wrap(call)(jnp.ones((2, 4)))


def test_a_numpy_call_refuses_a_jax_array(on_cpu):
    with pytest.raises(TypeError, match="`up` must be a NumPy array, like `gate`"):
        opweld.fused_swiglu(np.ones(4, np.float32), jnp.ones(4))


def test_a_gpu_kernel_is_refused_on_the_cpu(on_cpu):
    q = jnp.ones((1, 2, 4, 16), "float16")
    with pytest.raises(ValueError, match=r"'flash' cannot serve this call: .* host memory"):
        opweld.scaled_dot_product_attention(q, q, q, backend="flash")


def test_vjp_and_raw(on_cpu):
    case = cases.BY_NAME["fused_bias_dropout_residual_layer_norm"]
    given, grads = case.arguments((3, 8)), case.output_grads((3, 8), "float32")
    arrays = on_cpu.arrays(given) | {"generator": jax.random.key(3)}
    given["generator"] = opweld.RandomState(3)
    assert_same(
        NUMPY.differentiate(case.op, arrays, [on_cpu.array(grads[0])]),
        NUMPY.differentiate(case.op, given, grads),
    )
    raw = getattr(opweld.raw, case.name)
    assert_same(jax.jit(lambda x: raw(**arrays | {"x": x}))(arrays["x"]), raw(**given))


def test_explain(jax_backend):
    x = jnp.ones((4, 64))
    found = [opweld.explain(opweld.skip_layernorm, x, x)]
    jax.eval_shape(lambda x: found.append(opweld.explain(opweld.skip_layernorm, x, x)), x)
    want = "cuda" if x.device.platform == "gpu" else "numpy"
    assert [report.backend for report in found] == [want, want]


def test_a_call_imports_no_other_framework():
    script = (
        "import sys, jax, opweld\n"
        "jax.grad(lambda x: opweld.skip_layernorm(x)[0])(jax.numpy.ones(4))\n"
        "print({'torch', 'cupy', 'jinja2', 'opweld.codegen'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", f"import os; os.environ['JAX_PLATFORMS'] = 'cpu'\n{script}"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    """A library that uses every feature of the op language."""
    folder = tmp_path_factory.mktemp("library") / "features_in_jax"
    shutil.copytree(SAMPLES / "features", folder)
    assert cli.run(["gen", str(folder)]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder.parent)
        yield __import__(folder.name)


def test_another_library(on_cpu, features):
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    for op, given, grads in [
        (features.affine, {"x": x, "bias": x[0], "keep": x > 2}, [x, -x]),
        (features.square_sum, {"a": x}, [x]),
        (features.square_sum, {"a": x, "b": x + 1}, [x]),
        (features.jitter, {"x": x, "amount": 1.0, "generator": cases.STATE}, [x]),
    ]:
        got = on_cpu.differentiate(op, on_cpu.arrays(given), grads)
        assert_same(got, NUMPY.differentiate(op, given, grads))
    assert_same(on_cpu.call(features.pairs, x=x[1]), features.pairs(x[1]))
    given = {"x": x, "to": "float16"}
    assert_same(on_cpu.call(features.split_heads, **given), features.split_heads(**given))


def test_what_another_library_cannot_do(on_cpu, features):
    x = jnp.ones(4)
    with pytest.raises(NotImplementedError, match="pairs: its declaration has no `backward`"):
        jax.grad(lambda x: features.pairs(x).sum())(x)
    with pytest.raises(TypeError, match="`y` has dtype float64, which needs `jax_enable_x64`"):
        features.split_heads(x)
    with pytest.raises(jax.errors.JaxRuntimeError, match="left out the optional output `extra`"):
        jax.block_until_ready(features.tile(x[0]))
