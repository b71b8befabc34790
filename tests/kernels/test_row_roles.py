"""`rows.plan` knows each tensor's role from its declared shape, and refuses a name that is none."""

import numpy as np
import pytest

import opweld
from opweld.testing import libraries, planning
from support import backends
from support.backends import needs_nvrtc
from support.planning import H100

ENTRY = """
  - op: f
    args:
      x: float32[{x}]
      w: float32[{w}]
      s: float32[{s}]
      m: bool[{m}]
    output:
      y: float32[{x}]
    kernel: bodies.plan
    reference: bodies.reference
"""
BODIES = """
from pathlib import Path
import numpy as np
from opweld.kernels import rows

def plan(call):
    return rows.plan(call, Path(__file__).with_name("f.cu"), held=0, {arguments})

def reference(x, w, s, m):
    return np.where(m, x * w + s[..., None], 0)
"""
KERNEL = """
#include "opweld/row.cuh"
template <class V>
void f(const FParams<V>& p) {
  opweld::Row<typename V::Tile> row(p.frame);
  const auto w = row.weight(p.w);
  for (; row.exists(); row.advance()) {
    const auto x = row.load(p.x);
    const auto m = row.load(p.m);
    const float s = row.scalar(p.s);
    row.each([&](auto c) { row.store(p.y, c, where(m(c), x(c) * w(c) + s, 0.0f)); });
  }
}
"""
USUAL = {"x": "*B, H", "w": "H", "s": "*B", "m": "~*B, ~H"}
SQUARE = {"x": "N, N", "w": "N", "s": "N", "m": "~N, ~N"}
GIVEN = {
    "x": opweld.testing.tensor((8, 8), "float32"),
    "w": opweld.testing.tensor((8,), "float32", seed=1),
    "s": opweld.testing.tensor((8,), "float32", seed=2),
    "m": np.arange(8)[None] < 6,
}


def function(library, arguments, shapes):
    folder = library(ENTRY.format(**shapes), bodies=BODIES.format(arguments=arguments))
    (folder / "f.cu").write_text(KERNEL)
    return libraries.subjects([folder])[0].function


@needs_nvrtc
@pytest.mark.parametrize(
    ("arguments", "shapes"),
    [('like="x"', USUAL), ('like="x", per_row=[]', USUAL), ('like="y", weights=["w"]', SQUARE)],
)
def test_lists_follow_from_the_declared_shapes(library, arguments, shapes):
    result = opweld.testing.check_call(function(library, arguments, shapes), **GIVEN)
    assert result.kernel_calls == 1


@pytest.mark.parametrize(
    ("arguments", "shapes", "message"),
    [
        ('like="x", per_row=["ss"]', USUAL, "`per_row` of `rows.plan` names `ss`.* mean `s`"),
        ('like="x", sums=["other"]', USUAL, "`sums` .* it has x, w, s, m, y"),
        ('like="z"', USUAL, "`like` of `rows.plan` names `z`"),
        ('like="x", weights="w"', USUAL, r"must be a list, as in \['w'\]"),
        ('like="x"', SQUARE, "`w` fits both `weights` and `per_row`"),
    ],
)
def test_what_is_refused(library, arguments, shapes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(planning.plans(function(library, arguments, shapes), GIVEN, H100))


SPLIT = """
  - op: split
    args:
      x: float16[*B, W]
      shift: int32[*B]
    output:
      y: int8[*B, W]
    require: [W % 2 == 0]
    kernel: bodies.plan
    reference: bodies.reference
"""
SPLIT_BODIES = """
from pathlib import Path
import numpy as np
from opweld.kernels import rows

def plan(call):
    half = call.symbols["W"] // 2
    reads = [rows.Read("x", offset, step=2) for offset in (0, 1)]
    writes = [rows.Write("y", offset, half) for offset in (0, half)]
    source = Path(__file__).with_name("split.cu")
    return rows.plan(call, source, like="x", held=0, parts=rows.Parts(reads, writes))

def reference(x, shift):
    return np.rint(np.concatenate([x[..., ::2], x[..., 1::2] + shift[..., None]], -1))
"""
SPLIT_KERNEL = """
#include "opweld/row.cuh"
using namespace opweld;
template <class V>
void split(const SplitParams<V>& p) {
  const Index width = p.sizes.W.value, half = width / 2;
  for (Row<typename V::Tile> row(p.frame); row.exists(); row.advance()) {
    const auto even = row.load(row.of(p.x), Window<2>{width});
    const auto odd = row.load(row.of(p.x), Window<2>{width, 1});
    const Index shift = row.scalar(p.shift);
    row.each([&](auto c) {
      row.store(part(p.y, width, 0, half), c, even(c));
      row.store(part(p.y, width, half, half), c, odd(c) + float(shift));
    });
  }
}
"""


@needs_nvrtc
@pytest.mark.parametrize("width", [64, 6])
def test_a_hand_written_kernel_with_integers_and_parts(library, width):
    folder = library(SPLIT, bodies=SPLIT_BODIES)
    (folder / "split.cu").write_text(SPLIT_KERNEL)
    (subject,) = libraries.subjects([folder])
    x = np.tile(np.arange(width, dtype=np.float16), (2, 1))
    y = backends.get("emulated").call(subject.function, x=x, shift=np.int32([1, 1000]))
    assert y.tolist() == [
        [*range(0, width, 2), *range(2, width + 1, 2)],
        [*range(0, width, 2), *[127] * (width // 2)],
    ]
