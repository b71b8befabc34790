"""What the generator's tests share: samples, and ways to read YAML that is held in a string."""

import contextlib
import itertools
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

from opweld.codegen import upstream
from opweld.codegen.frontend.library import load_documents
from opweld.codegen.source.diagnostics import Report
from opweld.codegen.source.nodes import read_bytes

ROOT = Path(__file__).parents[2]
SAMPLES = Path(__file__).parent / "samples"

HEADER = "format: 1\nlibrary: demo\nops:\n"
FORWARD = """\
  - op: scale
    dtypes:
      T: [float16, float32]
    args:
      x: T[*B, H]
      weight: T[H]
      alpha: float = 1.0
    output:
      y: T[*B, H]
    optional: [weight]
    kernel: bodies.plan
    reference: bodies.scale
    backward: scale_grad
"""
BACKWARD = """\
  - backward_op: scale_grad
    forward: scale
    saves: [x, weight]
    grads: [x, weight]
    kernel: bodies.plan
    reference: bodies.scale_grad
"""
NATIVE = HEADER + FORWARD + BACKWARD
BODIES = """\
def plan(call): ...
def scale(x, weight, alpha): return x * alpha * (1 if weight is None else weight)
def scale_grad(x, weight, y_grad, alpha): ...
"""
PADDLE = "".join((SAMPLES / "paddle" / name).read_text() for name in ("ops.yaml", "backward.yaml"))
ONEFLOW = (SAMPLES / "oneflow" / "api.yaml").read_text()
FEATURES = (SAMPLES / "features" / "ops.yaml").read_text() + (
    (SAMPLES / "features" / "backward.yaml").read_text().partition("ops:\n")[2]
)
DIALECTS = {"native": NATIVE, "paddle": PADDLE, "oneflow": ONEFLOW}


def edit(text, *pairs):
    """Replace the first occurrence of each of (old, new, old, new, ...), which must be there."""
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new, 1)
    return text


def read(text):
    """The library or catalog in `text`, or None if it has errors; and the diagnostics."""
    report = Report()
    data = text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
    document = read_bytes(data, "ops.yaml", report)
    if document and (dialect := upstream.dialect_of(document)):
        result = upstream.read_catalog(dialect, [document], report)
    else:
        result = load_documents([document], report).library
    return None if report.errors else result, report.diagnostics


def valid(text):
    result, diagnostics = read(text)
    assert result is not None, "\n".join(map(str, diagnostics))
    return result


def only(text):
    """The one diagnostic that `text` gives."""
    diagnostics = read(text)[1]
    assert len(diagnostics) == 1, "\n".join(map(str, diagnostics))
    return diagnostics[0]


_numbers = itertools.count()


@contextlib.contextmanager
def imported(folder):
    """A generated library's modules, under a package name that is used once."""
    package = ModuleType(f"scratch_library_{next(_numbers)}")
    package.__path__ = [str(folder)]
    sys.modules[package.__name__] = package
    try:
        yield SimpleNamespace(
            **{
                name: import_module(f"{package.__name__}.generated.{name}")
                for name in ("api", "raw", "infer_meta", "ops")
            }
        )
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == package.__name__]:
            del sys.modules[name]


def pointed_at(diagnostic):
    source, line, column, length = diagnostic.span
    return source.lines[line - 1][column - 1 : column - 1 + length]
