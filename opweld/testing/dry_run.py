"""The process in which `opweld check` runs composites' bodies, on shapes alone."""

from __future__ import annotations

import importlib.util
import math
import pickle
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from ..codegen.emit import render
from ..codegen.ir.ops import Library, Op
from ..codegen.source.project import UsageError
from ..runtime.spec import OpSpec
from ..runtime.tracing.tracer import ResultError, Tracer, trace
from . import libraries
from .case_specs import CaseSpec
from .faults import Fault, is_own
from .isolation import Finding
from .sampling import valid_calls

_CALLS = 24
_ANY_GROUP = object()


class _FreshCode:
    """Serves each library's `generated` package from its declarations."""

    def __init__(self, declared: dict[Path, Library], scratch: Path) -> None:
        self._declared = {folder.resolve(): library for folder, library in declared.items()}
        self._scratch = scratch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (path and name.endswith(".generated")):
            return None
        folder = Path(next(iter(path))).resolve()
        if not (library := self._declared.get(folder)):
            return None
        for file, text in render.render(library, folder).items():
            (self._scratch / name / file).parent.mkdir(parents=True, exist_ok=True)
            (self._scratch / name / file).write_text(text, "utf-8")
        return importlib.util.spec_from_file_location(name, self._scratch / name / "__init__.py")


def main() -> None:
    scratch = Path(sys.argv[1])
    declared: dict[Path, Library] = pickle.load(sys.stdin.buffer)
    sys.meta_path.insert(0, _FreshCode(declared, scratch))
    with (scratch / "log").open("wb", buffering=0) as log:
        for i, (folder, library) in enumerate(declared.items()):
            for record in _run_library(folder, library, f"opweld_library_{i}"):
                pickle.dump(record, log)
        pickle.dump(None, log)


def _run_library(
    folder: Path, library: Library, spare_name: str
) -> Iterator[Finding | tuple[Path, str]]:
    api = None
    for op in (op for op in library.ops if op.composite):
        yield folder, op.name
        try:
            api = api or _import_api(folder, spare_name)
        except Exception as error:
            message = f"cannot import the library: {type(error).__name__}: {error}"
            hint = "without `--run`, `opweld check` imports nothing"
            yield Finding(folder, op.name, "body-fails", message, hint, _line(error, folder))
            return
        yield from dry_run_body(folder, libraries.Subject(op, getattr(api, op.name)))


def _import_api(folder: Path, spare_name: str) -> ModuleType:
    try:
        name = libraries.import_folder(folder)
    except UsageError:  # Another module has its name.
        name = libraries.import_folder(folder, spare_name)
    api = import_module(f"{name}.generated.api")
    if not (folder / "__init__.py").is_file():  # Offer what the one from `opweld gen` will.
        vars(sys.modules[name]).update({name: getattr(api, name) for name in api.__all__})
    return api


def dry_run_body(folder: Path, subject: libraries.Subject) -> Iterator[Finding]:
    """One finding for each place at fault, on the plainest call that shows it."""
    op: OpSpec = vars(subject.function)["op"]
    try:
        specs = valid_calls(subject, _CALLS, seed=0)
    except Fault as fault:
        message = f"the body of `{op.name}` was not run: {fault}"
        yield Finding(folder, op.name, "body-fails", message, severity="warning")
        return
    found: dict[object, Finding] = {}
    for i, spec in enumerate(sorted(specs, key=_intricacy)):
        groups = [[*op.attributes][position] for position in op.groups] if i % 2 else []
        attributes = spec.attributes | dict.fromkeys(groups, _ANY_GROUP)
        try:
            flat, metas = spec.flat()
            trace(flat, metas, [*attributes.values()])
        except Exception as error:
            hint = f"in {_format(subject.op, spec, attributes)}"
            line = _line(error, folder)
            if isinstance(error, ResultError) and not line:
                finding = Finding(
                    folder, op.name, "body-mismatch", str(error), hint, None, error.output
                )
            else:
                message = f"the body of `{op.name}` raises {type(error).__name__}: {error}"
                if repr(Tracer.__name__) in str(error):
                    message += "; a body has no operators, indexing or methods: call an op instead"
                finding = Finding(folder, op.name, "body-fails", message, hint, line)
            found.setdefault((finding.code, finding.line, finding.output), finding)
    yield from found.values()


def _intricacy(spec: CaseSpec) -> tuple[bool, int, int]:
    sizes = [math.prod(meta.shape) for meta in spec.metas.values()]
    changed = sum(
        spec.values[attribute.name] != attribute.default for attribute in spec.subject.op.attributes
    )
    return 0 in sizes, len(sizes) + changed, sum(sizes)


def _format(op: Op, spec: CaseSpec, attributes: dict[str, object]) -> str:
    given = [f"{name}: {meta.dtype}{list(meta.shape)}" for name, meta in spec.metas.items()]
    for attribute in op.attributes:
        if (value := attributes[attribute.name]) != attribute.default:
            given.append(f"{attribute.name}={'<a group>' if value is _ANY_GROUP else repr(value)}")
    return f"{op.name}({', '.join(given)})"


def _line(error: Exception, folder: Path) -> tuple[Path, int] | None:
    """The innermost line of the library's own Python on the way to the error."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    own = [
        (Path(file).resolve(), number or 1)
        for file, number in places
        if is_own(Path(file), folder.resolve())
    ]
    return own[-1] if own else None
