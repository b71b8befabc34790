"""Generate an op from a formula when a transform first needs it.

There is one for each set of inputs that have a tangent, for each order, and for weights that differ
between samples. `opweld gen` could not know which of those a program will use.
"""

from __future__ import annotations

import atexit
import importlib.util
import shutil
import sys
import tempfile
import threading
from functools import cache
from itertools import count
from pathlib import Path

from .codegen.emit import render
from .codegen.frontend.library import load_documents
from .codegen.frontend.samples import per_sample_op
from .codegen.frontend.tangents import tangent_op
from .codegen.ir import ops as ir
from .codegen.source import project
from .codegen.source.diagnostics import Report
from .codegen.source.nodes import Mapping, Scalar, Sequence, read_file
from .runtime.abi import IMPORTED_DIGESTS, declarations_digest
from .runtime.op import Op

_declarations: dict[tuple[str | None, str], ir.Op] = {}
"""By package and name, the ops that have been generated here."""
_numbers = count()
_generating = threading.RLock()


@cache
def tangents_of(op: Op, moving: frozenset[str]) -> Op:
    """See `tangent_op`."""
    with _generating:
        return _import(tangent_op(_declaration(op, op.name), moving))


@cache
def per_sample(op: Op) -> Op | None:
    """See `per_sample_op`. `op` may be a derived gradient. The result has the same tensors."""
    forward = op.name.removesuffix("_grad") if op.gradient_of else op.name
    if (
        not (op.generated_folder.parent / project.OPS_FILE).is_file()
        and (op.package, forward) not in _declarations
    ):
        return None
    with _generating:
        made = (declared := per_sample_op(_declaration(op, forward))) and _import(declared)
    made = made.gradient.op if made and made.gradient and op.gradient_of else made
    is_alike = made and (*made.inputs, *made.output_names) == (*op.inputs, *op.output_names)
    return made if made and is_alike else None


def _declaration(op: Op, name: str) -> ir.Op:
    return _declarations.get((op.package, name)) or _read(op.generated_folder.parent, name)


def _read(folder: Path, name: str) -> ir.Op:
    """It leaves out the library's other entries, which would take seconds to check."""
    report = Report()
    if not (folder / project.OPS_FILE).is_file():
        raise NotImplementedError(
            f"{name}: forward-mode and second derivatives are made from its formula, but its "
            f"library was installed without {folder / project.OPS_FILE}"
        )
    if declarations_digest(folder) != IMPORTED_DIGESTS[folder]:
        raise ImportError(f"{name}: the YAML in {folder} has changed since it was imported")
    documents = [read_file(path, report) for path in project.library_files(folder)]
    for root in (document.root for document in documents if document):
        entries = root.pairs.get("ops", (None, None))[1] if isinstance(root, Mapping) else None
        if isinstance(entries, Sequence):
            entries.items = [entry for entry in entries.items if _owner(entry) == name]
    library = load_documents(documents, report).library
    assert library is not None, report.diagnostics
    return library.ops[0]


def _owner(entry: object) -> str:
    pairs = entry.pairs if isinstance(entry, Mapping) else {}
    _, name = pairs.get("forward") or pairs.get("op") or (None, None)
    return name.text if isinstance(name, Scalar) else ""


def _import(op: ir.Op) -> Op:
    package = f"opweld_on_demand{next(_numbers)}"
    folder = _scratch() / package
    for name, text in render.render(ir.Library(package, (op,)), folder).items():
        (folder / "generated" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "generated" / name).write_text(text, "utf-8")
    spec = importlib.util.spec_from_loader(package, None, is_package=True)
    assert spec is not None
    spec.submodule_search_locations = [str(folder)]
    sys.modules[package] = importlib.util.module_from_spec(spec)
    found: Op = getattr(importlib.import_module(f"{package}.generated.ops"), op.name)
    _declarations[found.package, op.name] = op
    return found


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="opweld-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
