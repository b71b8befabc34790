"""Damage valid declarations at random, and hold what comes of them to the generator's promises."""

import contextlib
import itertools
import re
import tempfile
from pathlib import Path

from opweld import Meta
from opweld.codegen.diff.native import compare_libraries
from opweld.codegen.diff.upstream import compare_catalogs
from opweld.codegen.emit import describe, render
from opweld.codegen.ir.ops import Library
from opweld.codegen.source import formats
from opweld.codegen.upstream import describe as describe_upstream
from opweld.codegen.upstream.importer import NoEquivalentError, as_file, import_op
from support.declarations import HEADER, imported, read, valid

_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)
_VALUE = re.compile(r"(?m)(?:: |- (?!\w+ ?:)|^ {6}(?=\"))(\S.*)$")
_SPARES = [
    *"()[]{},.*~=<>-+/%:\"'\\#@&|!? \t\n\0",
    *"== != <= // ** << -> => ==> ... ~* [] () {} :: [:] [0] [-1] .shape .ndim .dtype".split(" "),  # noqa: SIM905
    *(f" {word} " for word in ("if", "else", "and", "or", "not", "in", "not in", "is", "lambda")),
    *(
        "0",
        "1",
        "-1",
        "08",
        "0x",
        "1e999",
        "1.f",
        "1j",
        "9" * 25,
        "1_0",
        "''",
        '"\\ud800"',
        '"\\r"',
    ),
    *(
        "null",
        "None",
        "true",
        "inf",
        "nan",
        "TODO",
        "é",
        "\u0663",
        "\uff58",
        "\u2028",
        "\U0001f600",
    ),
    *("present(", "min(", "max(", "len(", "prod(", "cdiv(", "acc(", "enum(", "l", "O", "self"),
    *(" if flat else 1", " + 1", " and true", " == null", " is not None", " in (1, 2)", "(" * 40),
]


def mutate_text(rng, text, vocabulary):
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice((1, 1, 1, 2, 3, 6))):
        at = rng.randrange(len(tokens) + 1)
        new = rng.choice(rng.choice((_SPARES, vocabulary)))
        run = tokens[at : at + rng.randint(1, 6)]
        tokens[at : at + rng.choice((0, 1, 1, 3))] = rng.choice(([], [new], [new], run * 2))
    return "".join(tokens)


def mutate_value(rng, text):
    """Change one expression, type or signature, and leave the YAML round it sound."""
    values = list(_VALUE.finditer(text))
    match = rng.choice(values)
    old = match[1].rstrip(",")
    bare = old[1:-1] if old[0] in "\"'" and old[0] == old[-1] else old
    vocabulary = re.findall(r"\w+", text) + [value[1] for value in values]
    new = mutate_text(rng, bare, vocabulary).replace("'", "''").replace("\n", " ")
    return f"{text[: match.start(1)]}'{new}'{text[match.start(1) + len(old) :]}"


def mutate_file(rng, text):
    """Change the YAML itself: its tokens, or the order and number of its lines."""
    if rng.random() < 0.5:
        return mutate_text(rng, text, re.findall(r"\w+", text))
    lines = text.splitlines(keepends=True)
    at, other = rng.randrange(len(lines)), rng.choice(lines)
    key = lines[at].partition(":")[0]
    shapes = [f"{key}:{value}\n" for value in ("", " []", " {}", " [[a]]", " {a: [b]}", " a")]
    lines[at] = rng.choice(["", other, other + lines[at], "  " + lines[at], rng.choice(shapes)])
    return "".join(lines)


def exercise(text, original):
    """Put `text` through every stage. Gives the library or catalog, if it was accepted."""
    result, diagnostics = read(text)
    for diagnostic in diagnostics:
        assert str(diagnostic).startswith(f"ops.yaml:{diagnostic.span.line}:")
        assert diagnostic.span.line >= 1 and diagnostic.span.column >= 1
        assert "\n" not in formats.as_annotation(diagnostic)
    if result is None:
        assert any(diagnostic.severity == "error" for diagnostic in diagnostics)
    elif isinstance(result, Library):
        _exercise_library(result, original)
    else:
        _exercise_catalog(result, original)
    return result


def _exercise_library(library, original):
    before = original if isinstance(original, Library) else Library(library.name, ())
    changed = tuple(op for op in library.ops if op not in before.ops)
    if changed:
        _import_and_infer(Library(library.name, changed))
    for op in changed:
        assert valid(HEADER + describe.declaration(op)).ops == (op,)
    list(compare_libraries(before, library))
    list(compare_libraries(library, before))


@contextlib.contextmanager
def generated(library):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "generated", "compute").mkdir(parents=True)
        entries = "".join(map(describe.declaration, library.ops))
        Path(folder, "ops.yaml").write_text(HEADER + entries, "utf-8")
        for name, source in render.render(library, Path(folder)).items():
            if name.endswith(".py"):
                Path(folder, "generated", name).write_text(source, "utf-8")
        with imported(Path(folder)) as modules:
            yield modules


def _import_and_infer(library):
    with generated(library) as modules:
        for op, shape, bare in itertools.product(library.ops, [(), (4,), (0, 4)], (True, False)):
            meta = Meta(shape, "float32")
            inputs = {
                tensor.name: None if bare and tensor.optional else meta for tensor in op.inputs
            }
            required = {
                attribute.name: 1 for attribute in op.attributes if not attribute.has_default
            }
            try:
                getattr(modules.infer_meta, op.name)(**inputs, **required)
            except (ValueError, TypeError, ImportError) as error:
                assert str(error).startswith(f"{op.name}: "), error


def _exercise_catalog(catalog, original):
    describe_upstream.listing(catalog)
    assert not list(compare_catalogs(catalog, catalog))
    if not isinstance(original, Library):
        list(compare_catalogs(original, catalog))
        list(compare_catalogs(catalog, original))
    for entry in catalog.entries.values():
        describe_upstream.declaration(entry, catalog)
        for signature in () if entry.is_backward else entry.signatures:
            with contextlib.suppress(NoEquivalentError):
                _, diagnostics = read(as_file([import_op(entry, signature, catalog)], "demo"))
                errors = {
                    diagnostic.code for diagnostic in diagnostics if diagnostic.severity == "error"
                }
                assert errors == {"unfilled"}, "\n".join(map(str, diagnostics))
