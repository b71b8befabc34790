"""Generate the op that gives a formula's tangents, when a derivative first needs it.

There is one for each set of inputs that have a tangent, and for each order. `opweld gen` could not
know which of those a program will use.
"""

from __future__ import annotations

import atexit
import importlib.util
import shutil
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

from .codegen.emit import render
from .codegen.frontend.library import load_documents
from .codegen.frontend.tangents import tangent_op
from .codegen.ir import ops as ir
from .codegen.source import project
from .codegen.source.diagnostics import Report
from .codegen.source.nodes import Mapping, Scalar, Sequence, read_file
from .runtime.abi import IMPORTED_DIGESTS, declarations_digest
from .runtime.op import Op

_declarations: dict[Op, ir.Op] = {}
_generated: dict[tuple[Op, frozenset[str]], Op] = {}
_generating = threading.Lock()


def tangents_of(op: Op, moving: frozenset[str]) -> Op:
    """See `tangent_op`. `op` is as it was declared, or is one of these."""
    with _generating:
        if (op, moving) not in _generated:
            if op not in _declarations:
                _declarations[op] = _read(op)
            declared = tangent_op(_declarations[op], moving)
            _generated[op, moving] = made = _import(declared, f"opweld_tangents{len(_generated)}")
            _declarations[made] = declared
        return _generated[op, moving]


def _read(op: Op) -> ir.Op:
    """It leaves out the library's other entries, which would take seconds to check."""
    folder, report = op.generated_folder.parent, Report()
    if not (folder / project.OPS_FILE).is_file():
        raise NotImplementedError(
            f"{op.name}: forward-mode and second derivatives are made from its formula, but its "
            f"library was installed without {folder / project.OPS_FILE}"
        )
    if declarations_digest(folder) != IMPORTED_DIGESTS[folder]:
        raise ImportError(f"{op.name}: the YAML in {folder} has changed since it was imported")
    documents = [read_file(path, report) for path in project.library_files(folder)]
    for root in (document.root for document in documents if document):
        entries = root.pairs.get("ops", (None, None))[1] if isinstance(root, Mapping) else None
        if isinstance(entries, Sequence):
            entries.items = [entry for entry in entries.items if _owner(entry) == op.name]
    library = load_documents(documents, report).library
    assert library is not None, report.diagnostics
    return library.ops[0]


def _owner(entry: object) -> str:
    pairs = entry.pairs if isinstance(entry, Mapping) else {}
    _, name = pairs.get("forward") or pairs.get("op") or (None, None)
    return name.text if isinstance(name, Scalar) else ""


def _import(op: ir.Op, package: str) -> Op:
    folder = _scratch() / package
    for name, text in render.render(ir.Library(package, (op,)), folder).items():
        (folder / "generated" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "generated" / name).write_text(text, "utf-8")
    spec = importlib.util.spec_from_loader(package, None, is_package=True)
    assert spec is not None
    spec.submodule_search_locations = [str(folder)]
    sys.modules[package] = importlib.util.module_from_spec(spec)
    found: Op = getattr(importlib.import_module(f"{package}.generated.ops"), op.name)
    return found


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="opweld-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
