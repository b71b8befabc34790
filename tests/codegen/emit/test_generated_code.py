"""The language's features, end to end through generated code."""

import inspect
import shutil
import subprocess
import sys

import numpy as np
import pytest

import opweld
from opweld import Meta, cli
from opweld.codegen.emit import describe
from opweld.codegen.frontend.library import load
from opweld.codegen.source import project
from opweld.codegen.source.diagnostics import Report
from opweld.runtime.abi import SLOT_BYTES
from opweld.runtime.cuda import nvrtc
from support.declarations import FEATURES, HEADER, NATIVE, ROOT, SAMPLES, edit, imported, valid
from support.mutations import generated

HOSTILE = (
    "Ends \"\"\" here \\ and \\N{x} */ {{ x }} {% if %} ''' \r \0 \u2028 \u202e\n"
    "# (imports)\n\u0430\u2019 " + "宽" * 60 + " " + "宽" * 30 + ' "\\'
)
HOSTILE_YAML = '"' + HOSTILE.encode("unicode_escape").decode().replace('"', '\\"') + '"'
NAMES = (
    "ctx", "np", "register", "self", "cls", "op", "name", "len", "min", "tuple", "float", "int",
    "math", "ops", "outputs", "l", "O", "type", "match", "rng", "generator", "frame", "sizes",
    "kBytes", "Variant", "Params", "template", "NULL", "awkward", "awkward_grad", "value", "args",
    "offsetof", "threadIdx", "Op", "Struct", "NamedTuple", "CUDART_VERSION", "a" * 80,
)  # fmt: skip
ODD_OPS = f"""\
  - op: awkward
    doc: {HOSTILE_YAML}
    args:
      I: float32[N]
{"".join(f"      {name}: {('int = 1', 'bool = on', 'enum(a, b) = a')[i % 3]}{chr(10)}" for i, name in enumerate(NAMES))}\
      text: 'str = "*/ \\" \\\\ \\n {{{{ x }}}}"'
    output:
      count: float32[min(N, ctx), len(I.shape)]
      index: float32[N]
    describe:
      I: {HOSTILE_YAML}
    let:
      odd: text != "\\\\"
    require:
      - not np == false or 0 < ctx
      - not (register in (b,))
      - (true if np else false) == np
      - N == 2
      - {{rule: self != 13, means: {HOSTILE_YAML}}}
    aliases: {{max: awkward, kwargs: ctx, '"*/': register.a}}
    kernel: odd.plan
    reference: odd.awkward
    backward: awkward_grad
  - backward_op: awkward_grad
    forward: awkward
    doc: {HOSTILE_YAML}
    grads: [I]
    kernel: odd.plan
    reference: odd.awkward_grad
  - op: padded
    dtypes: {{T: [float32, float64], U: [float16, float32]}}
    args: {{x: "T[N]", a: "U[M]", b: "U[M]", pad: int = 2}}
    output: {{y: "float32[total]"}}
    optional: [a, b]
    let: {{total: N + pad, twice: 2 * total}}
    require:
      - N % 2 == 0
      - rule: twice < 20
      - rule: pad >= 0
        means: requires a `pad` of 0 or more.
      - rule: total % 2 == 0
        means: |
          an even length
          after padding
      - M < 5
      - x.dtype == float32 or pad == 0
      - rule: U == T
        means: one dtype
    kernel: odd.plan
    reference: odd.awkward
"""  # noqa: E501
ODD_BODIES = """\
def plan(call): ...
def awkward(**given): return given["I"][: given["ctx"], None], given["I"] + given["self"]
def awkward_grad(index_grad): return index_grad
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
BIAS = np.array([10, 20, 30], np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated") / "features"
    shutil.copytree(SAMPLES / "features", folder)
    with (folder / "ops.yaml").open("a", encoding="utf-8") as file:
        file.write(ODD_OPS)
    (folder / "odd.py").write_text(ODD_BODIES)
    assert cli.run(["check", "--strict", str(folder)]) == 0
    assert cli.run(["gen", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def lib(folder):
    with imported(folder) as modules:
        yield modules


def same(array, expected):
    np.testing.assert_array_equal(array, np.asarray(expected, array.dtype), strict=True)


def test_an_absent_output_is_left_out_of_the_result(lib):
    same(lib.api.affine(X), 2 * X)
    y, shifted = lib.api.affine(X, 3, BIAS)
    same(y, 3 * X + BIAS)
    same(shifted, X + BIAS)


def test_raw_gives_intermediates(lib):
    outputs = lib.raw.affine(X)
    assert outputs.shifted is None
    same(outputs.total, [3, 12])


def test_keyword_only(lib):
    assert str(inspect.signature(lib.api.affine)).index("*") > 0
    with pytest.raises(TypeError, match="positional"):
        lib.api.affine(X, 1.0, None, None)


def test_an_input_broadcasts(lib):
    same(lib.api.affine(X, keep=np.array([[True], [False]])), [[0, 2, 4], [0, 0, 0]])
    same(lib.api.affine(X, keep=np.array([False, True, False])), [[0, 2, 0], [0, 8, 0]])
    with pytest.raises(ValueError, match=r"`keep` must broadcast to shape \[\*B, H\]"):
        lib.api.affine(X, keep=np.ones(2, bool))


def test_a_gradient_op_takes_each_alias_whose_name_is_free():
    aliases = "    aliases: {times: scale, gain: scale, gain_grad: scale}\n    kernel:"
    with generated(valid(edit(NATIVE, "    kernel:", aliases))) as lib:
        for module in (lib.raw, lib.infer_meta):
            assert (module.times_grad, module.gain_grad) == (module.scale_grad, module.scale)


def test_aliases_keep_old_calls_working(lib):
    same(lib.api.scale_shift(X, factor=5, mode="enabled"), 5 * X)
    assert lib.infer_meta.scale_shift(Meta([3], "float32"), factor=5).y.shape == (3,)
    with pytest.raises(TypeError, match="both `scale` and its alias `factor`"):
        lib.api.affine(X, scale=1, factor=1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scale": 0}, ValueError, "requires scale != 0, got `scale` = 0.0"),
        ({"scale": -1, "mode": "off"}, ValueError, "requires mode != off or scale > 0"),
        ({"mode": True}, TypeError, "`mode` must be one of 'on', 'off', '2d'"),
        ({"bias": BIAS[:2]}, ValueError, r"with H = 3 \(from `x`, shape \[2, 3\]\), got \[2\]"),
        ({"bias": BIAS.astype("float64")}, TypeError, "`bias` must have dtype float32"),
    ],
)
def test_a_wrong_call_is_explained(lib, arguments, error, message):
    with pytest.raises(error, match=f"affine: .*{message}"):
        lib.api.affine(X, **arguments)


def test_let_a_choice_of_shapes_and_a_dtype_attribute(lib):
    x = np.zeros((2, 5, 12), np.float32)
    y, tiles = lib.api.split_heads(x, 3)
    assert (y.shape, y.dtype, tiles.shape, tiles.dtype) == ((2, 5, 3, 4), "f8", (2, 3, 3), "i4")
    y, _ = lib.api.split_heads(x, flat=True, to=np.float16)
    assert (y.shape, y.dtype) == ((10, 12), "float16")


@pytest.mark.parametrize(("heads", "rule"), [(0, "heads > 0"), (5, "% heads == 0")])
def test_a_requirement_guards_a_let(lib, heads, rule):
    with pytest.raises(ValueError, match=rule):
        lib.api.split_heads(X, heads)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": (3,)}, "N % 2 == 0, got `N` = 3, `x` of shape [3]"),
        ({"x": (8,)}, "twice < 20, got `pad` = 2, `twice` = 20, `x` of shape [8]"),
        ({"x": (2,), "pad": -1}, "a `pad` of 0 or more, got `pad` = -1"),
        ({"x": (2,), "pad": 1}, "an even length after padding, got `pad` = 1, `x` of shape [2]"),
        ({"x": (2,), "b": (5,)}, "M < 5, got `a` = None, `b` of shape [5]"),
        (
            {"x": Meta([2], "float64")},
            "x.dtype == float32 or pad == 0, got `pad` = 2, `x` of shape [2], `x.dtype` = float64",
        ),
        (
            {"x": (2,), "b": Meta([2], "float16")},
            "one dtype, got `x.dtype` = float32, `a.dtype` = None, `b.dtype` = float16",
        ),
    ],
)
def test_an_unmet_requirement_names_the_arguments_behind_it(lib, arguments, message):
    metas = {k: Meta(v, "float32") if type(v) is tuple else v for k, v in arguments.items()}
    with pytest.raises(ValueError, match="requires") as raised:
        lib.infer_meta.padded(**metas)
    assert str(raised.value) == f"padded: requires {message}"


def test_a_requirements_words_reach_the_docs(lib, folder):
    assert "U == T: one dtype\n" in lib.api.padded.__doc__
    assert "- `U == T`: one dtype\n" in (folder / "generated" / "reference.md").read_text("utf-8")


def test_lists_null_and_optional_outputs(lib):
    x = np.array(7, np.float32)
    same(lib.api.tile(x), np.full((2, 3), 7))
    y, extra = lib.api.tile(x, [1], limit=2, count=4, flag=np.array(True))
    same(y, [2])
    same(extra, [1, 1, 1, 1])
    with pytest.raises(ValueError, match="requires limit > 0"):
        lib.api.tile(x, limit=0)
    with pytest.raises(TypeError, match=r"`shape\[1\]` must be an int"):
        lib.api.tile(x, [1, 2.5])


def test_an_infer_meta_function(lib):
    assert lib.infer_meta.pairs(Meta([5], "float32")).y == Meta([10], "float32")
    same(lib.api.pairs(BIAS), [200, 300, 600])


def test_an_output_without_a_gradient_arrives_absent(lib):
    _, pullback = opweld.vjp(lib.api.affine, X, 3, BIAS)
    same(pullback(X, None)["x"], 3 * X)
    grads = pullback(None, X)
    same(grads["x"], X)
    same(grads["bias"], [3, 5, 7])


def test_one_saved_tensor_or_another_and_one_gradient_for_two_inputs(lib):
    same(opweld.vjp(lib.api.square_sum, X)[1](X)["a"], 2 * X * X)
    grads = opweld.vjp(lib.api.square_sum, X, X)[1](X)
    same(grads["a"], 4 * X * X)
    same(grads["b"], 4 * X * X)


def test_random_and_a_gradient_that_is_only_passed_through(lib):
    same(lib.api.jitter(X), X)
    y, pullback = opweld.vjp(lib.api.jitter, X, 1, generator=opweld.Generator(0))
    same(y, X + 1)
    same(pullback(2 * X)["x"], 2 * X)


def test_names_that_generated_code_or_builtins_use(lib):
    x = BIAS[:2]
    (count, index), pullback = opweld.vjp(lib.api.max, x, kwargs=2, self=5, register='"*/')
    same(count, [[10], [20]])
    same(index, [15, 25])
    same(pullback(None, x)["I"], x)


def test_text_stays_text(lib, folder):
    for function in (lib.api.awkward, lib.raw.awkward_grad):
        assert function.__doc__.split()[: len(HOSTILE.split())] == HOSTILE.split()
    assert inspect.signature(lib.api.awkward).parameters["text"].default == '*/ " \\ \n {{ x }}'
    assert cli.run(["gen", "--check", str(folder)]) == 0
    with pytest.raises(ValueError, match="requires") as raised:
        lib.api.awkward(BIAS[:2], self=13)
    assert str(raised.value) == f"awkward: requires {' '.join(HOSTILE.split())}, got `self` = 13"


def test_generated_python_is_lint_clean(folder):
    (folder.parent / "empty").mkdir()
    (folder.parent / "empty" / "ops.yaml").write_text(HEADER)
    assert cli.run(["gen", str(folder.parent / "empty")]) == 0
    folders = [folder / "generated", folder.parent / "empty" / "generated"]
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--output-format=concise"]
    done = subprocess.run([*command, *folders], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_generated_headers_compile_to_the_size_that_python_packs(lib, folder):
    try:
        nvrtc.version()
    except ImportError:
        pytest.skip("NVRTC is not installed")
    lines = []
    for op in (value for value in vars(lib.ops).values() if isinstance(value, lib.ops.Op)):
        struct = op.struct
        types = {"input": "opweld::NoInput", "output": "opweld::NoOutput"}
        packed = sum(SLOT_BYTES[member.slot] for member in struct.members)
        instance = f"{struct.name}<{struct.name}Variant>"
        lines += [
            f'#include "{struct.header}"',
            f"struct {struct.name}Variant {{ static constexpr bool kRandom = true;",
            *(f"using {m.cpp_name} = {types[m.slot]};" for m in struct.members if m.slot in types),
            *(f"static constexpr int {constant.cpp_name} = 0;" for constant in struct.constants),
            "};",
            f"static_assert(sizeof({instance}) == {instance}::kBytes);",
            f"static_assert(sizeof({instance}) == {packed});",
        ]
    assert sum("#include" in line for line in lines) == 12
    includes = (folder / "generated" / "include", project.BUILT_IN / "runtime" / "include")
    _, log = nvrtc.compile_unit(nvrtc.Unit("headers", "\n".join(lines), includes, 80))
    assert log == ""


def test_sympy_sizes_pass_through(lib):
    sympy = pytest.importorskip("sympy")
    b, h = sympy.symbols("b h", integer=True, positive=True)
    outputs = lib.infer_meta.affine(
        Meta([b, h], "float32"), bias=Meta([h], "float32"), keep=Meta([1, h], "bool")
    )
    assert (outputs.y.shape, outputs.total.shape) == ((b, h), (b,))
    y, tiles = lib.infer_meta.split_heads(Meta([b, 3, 4 * h], "float32"), flat=True)
    assert y.shape == (3 * b, 4 * h)
    assert [sympy.sympify(size).subs(h, 5) for size in tiles.shape] == [5, 3, 2]
    with pytest.raises(ValueError, match="`bias` must have shape"):
        lib.infer_meta.affine(Meta([b, h], "float32"), bias=Meta([b], "float32"))


def test_torch_sizes_stay_symbolic(lib):
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    environment = ShapeEnv()
    with torch._subclasses.FakeTensorMode(shape_env=environment) as mode:
        shape = mode.from_tensor(_real(torch, 5, 7, 12), static_shapes=False).shape
    x = Meta(shape, torch.float32)
    y, tiles = lib.infer_meta.split_heads(x, flat=True)
    norm = opweld.infer_meta.skip_layernorm(x, x, Meta(shape[2:], torch.float32))
    sizes = [*y.shape, *tiles.shape[:2], *norm.out.shape, *norm.inv_std.shape]
    assert [size.node.hint for size in sizes] == [35, 12, 3, 3, 5, 7, 12, 5, 7]
    assert all(size.node.expr.free_symbols for size in sizes)


def _real(torch, *shape):
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return torch.empty(shape)


SHARED_VALUES = edit(
    NATIVE,
    "alpha: float = 1.0",
    "a: enum(x, y2, null) = ~\n      b: enum(x, y2) = x",
    "    kernel:",
    "    aliases: {q: b.y2, p: a.x, both: y2}\n    kernel:",
)


@pytest.mark.parametrize("text", [FEATURES, HEADER + ODD_OPS, SHARED_VALUES, None], ids=range(4))
def test_a_declaration_reads_back_to_the_same_op(text):
    built_in = project.library_files(project.BUILT_IN)
    library = valid(text) if text else load(built_in, Report()).library
    assert library.ops
    for op in library.ops:
        assert valid(HEADER + describe.declaration(op)).ops == (op,)
