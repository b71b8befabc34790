"""The files that `opweld init` and `opweld new` write."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import jinja2

from ...codegen.emit.schema import MODELINE, is_named_by
from ...codegen.ir.ops import Library
from ...codegen.source.diagnostics import Report, Source, Span, printable
from ...codegen.source.names import PACKAGE_NAMES, camel_case, check_name, cpp_name
from ...codegen.source.nodes import Scalar
from ...codegen.source.project import OPS_FILE, UsageError
from ...codegen.source.transaction import transaction
from . import appending

_TEMPLATES = Path(__file__).parent / "templates"
# A library of one of these names would hide a package that opweld or the project's tests import.
_NEEDED_PACKAGES = (
    *("build", "cuda", "cupy", "jax", "jinja2", "ml_dtypes", "numpy", "opweld", "pytest"),
    *("rich", "scipy", "setuptools", "tests", "torch", "typer", "yaml"),
)
# Names that the kernel's source, or the entry point around it, has another use for.
_TAKEN_IN_KERNEL = ("blockDim", "blockIdx", "finish", "gridDim", "main", "p", "threadIdx")


def package_name(folder: Path) -> str:
    name = folder.resolve().name.replace("-", "_")
    _check(name, "a library", ())
    if name in sys.stdlib_module_names or name in _NEEDED_PACKAGES:
        raise UsageError(f"`{name}` cannot name a library: it is taken; use `{name}_ops`")
    return name


def project_files(folder: Path) -> dict[Path, bytes]:
    name = package_name(folder)
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        ".gitignore": "gitignore",
        ".github/workflows/ci.yml": "ci.yml",
        f"{name}/{OPS_FILE}": "ops.yaml",
        "tests/test_ops.py": "test_ops.py",
    }
    return {
        folder / path: _render(template, name=name, modeline=MODELINE).encode()
        for path, template in templates.items()
    }


def op_files(folder: Path, library: Library, op: str) -> dict[Path, bytes]:
    """A hand-written op's plan, references and kernels."""
    _check(op, "an op", PACKAGE_NAMES)
    if not op[0].islower():
        raise UsageError(
            f"`{op}` cannot name an op: start with a small letter, as in `{op.lower()}`"
        )
    if cpp_name(op) != op or op in _TAKEN_IN_KERNEL:
        raise UsageError(f"`{op}` cannot name the op's CUDA function: use `{op}_op`")
    taken = {camel_case(n.lower()): n for op in library.all_ops for n in (op.name, *op.aliases)}
    for name in (op, f"{op}_grad"):
        if clash := taken.get(camel_case(name.lower())):
            raise UsageError(f"the library `{library.name}` already has an op named `{clash}`")
    kernels = folder / "kernels"
    for blocker in (kernels.with_suffix(".py"), kernels):
        if blocker.is_file():
            raise UsageError(f"{blocker} is in the way of the folder {kernels}: rename it")
    files = {
        kernels / f"{op}.{kind}": _render(f"kernel.{kind}", op=op, struct=camel_case(op)).encode()
        for kind in ("cu", "py")
    }
    if not (kernels / "__init__.py").exists():
        files[kernels / "__init__.py"] = b'"""Hand-written ops: plans, references and CUDA."""\n'
    return files


def op_entries(folder: Path, op: str) -> dict[Path, bytes]:
    """The library's two YAML files, with the op's entries added."""
    edited = {}
    for name, template in ((OPS_FILE, "forward.yaml"), ("backward.yaml", "backward.yaml")):
        path = folder / name
        data = path.read_bytes() if path.exists() else _empty_file(folder)
        edited[path] = appending.with_entry(data, _render(template, op=op), path)
    return edited


def _empty_file(folder: Path) -> bytes:
    modeline = f"{MODELINE}\n" if is_named_by(folder / OPS_FILE) else ""
    return f"{modeline}format: 1\nops: []\n".encode()


def written(
    new: Mapping[Path, bytes], edited: Mapping[Path, bytes]
) -> AbstractContextManager[None]:
    """Write the files, and undo it all if the block raises. None of `new` may exist."""
    for path in new:
        if os.path.lexists(path):
            raise UsageError(f"{path} already exists, so nothing was written")
    for path in edited:
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"{path} is read-only, so nothing was written")
    return transaction({**new, **edited})


def _check(name: str, what: str, reserved: Collection[str]) -> None:
    report = Report()
    if not check_name(Scalar(Span(Source("")), name), what, report, reserved):
        (fault,) = report.diagnostics
        raise UsageError(printable("; ".join(filter(None, [fault.message, fault.hint]))))


def _render(template: str, **context: str) -> str:
    source = (_TEMPLATES / f"{template}.j2").read_text("utf-8")
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    return environment.from_string(source).render(context)
