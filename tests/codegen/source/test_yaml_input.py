"""Files as people save them, broken YAML and unbounded input, in all three dialects."""

import codecs
import re

import pytest

from opweld.codegen.ir.ops import Library
from opweld.codegen.upstream.describe import plain_data
from support.declarations import DIALECTS, NATIVE, edit, only, pointed_at, read, valid

every_dialect = pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)

SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be-without-bom": lambda text: text.encode("utf-16-be"),
    "markers": lambda text: f"%YAML 1.1\n---\n{text}...\n",
    "trailing-marker": lambda text: f"---\n{text}---\n",
    "comments": lambda text: re.sub(r"(?m)^( *- )", r"# 注释 é\n\n\1", text),
    "trailing-space": lambda text: text.replace("\n", "  \n"),
    "no-last-newline": str.rstrip,
}


def content(result):
    if isinstance(result, Library):
        return result
    return [(plain_data(e.node), list(map(str, e.signatures))) for e in result.entries.values()]


@every_dialect
@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(text, save):
    assert content(valid(save(text))) == content(valid(text))


@pytest.mark.parametrize(
    ("dialect", "line"),
    [
        ("native", "kernel: bodies.plan"),
        ("paddle", "optional : gate"),
        ("oneflow", "bind_python: True"),
    ],
)
def test_a_merge_key_reads_as_its_keys(dialect, line):
    text = DIALECTS[dialect]
    assert content(valid(edit(text, line, f"<<: &base {{{line}}}"))) == content(valid(text))


def test_an_entry_can_extend_another():
    text = edit(NATIVE, "  - op: scale", "  - &base\n    op: scale")
    first, second = valid(text + "  - {<<: *base, op: other, backward: null}\n").ops
    assert (second.name, second.args, second.gradient) == ("other", first.args, None)


@every_dialect
def test_a_path_may_hold_spaces(text, run, tmp_path):
    (path := tmp_path / "my ops é" / "a file.yaml").parent.mkdir()
    path.write_text(text)
    assert run("list", path).status == 0


@every_dialect
def test_a_tab_is_named_at_its_line(text):
    lines = text.splitlines()
    number = next(i for i, line in enumerate(lines) if re.match(" +(args|signature)", line))
    lines[number] = "\t" + lines[number].lstrip()
    fault = only("\n".join(lines))
    assert (fault.code, fault.span[1:3]) == ("yaml-syntax", (number + 1, 1))
    assert "tab" in fault.message


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        ("", "empty-file", "empty"),
        ("# only a comment\n---\n", "empty-file", "empty"),
        ("just text", "wrong-form", "`format`"),
        ("a: 1\n---\nb: 2\n", "yaml-syntax", "second YAML document"),
        ("a: [1, 2\nb: 3\n", "yaml-syntax", "starts here"),
        ("a: &x [*x]", "yaml-syntax", "anchor"),
        ("[a]: 1", "yaml-syntax", "as the key"),
        ("```yaml\nformat: 1\n```\n", "yaml-syntax", "Markdown fence"),
        ("format:\xa01\nlibrary: a\n", "yaml-syntax", "no-break space"),
        ("a: \x01", "yaml-syntax", "U+0001"),
        (b"doc: caf\xe9\n", "encoding", "0xe9"),
        ("format: 2\nops: []", "unknown-format", "`2`"),
        ("- op: scale\n  args:\n    x: T[N]\n", "wrong-form", "`format`"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(data, code, words):
    fault = only(data)
    assert fault.code == code
    assert words in fault.message


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("doc: `x` halved", "quote text that starts with the character `"),
        ("doc: @x", "quote text that starts with the character @"),
        ("doc: note: halved", "quote text that holds `: `"),
        ("require:\n  - H > 1\n    means: two columns", "continues the text above"),
        ("require:\n  - rule: H > 1\n      means: two columns", "continues the text above"),
    ],
)
def test_text_that_yaml_misreads_gets_its_own_fix(text, hint):
    assert hint in only(text).hint


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)
)


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        (BOMB, "32 MB"),
        ("- op: a\n" + re.sub(r"(?m)^(?=.)", "  ", BOMB), "32 MB"),
        ("[" * 1_000_000, "32 levels"),
        ("- " * 100_000 + "name: a", "32 levels"),
        (edit(NATIVE, "T[H]", f"T[{'-' * 100}H]"), "32 levels"),
        (edit(NATIVE, "T[H]", f"T[{'H + ' * 500}H]"), "1000 characters"),
        (edit(NATIVE, "= 1.0", "= 1." + "0" * 5000), "4000 characters"),
        (edit(NATIVE, "[weight]", f"[{'weight, ' * 300}]"), "256 items"),
        (f"- op: a\n  args: ({'int a, ' * 2000})\n  output:\n  invoke: b()", "10000 characters"),
        (f"- name: a\n  signature: Tensor ({'Int a, ' * 2000}) => A", "10000 characters"),
        ("- name: a\n  signature: Tensor (IntList[99999999] a=1) => A", "64"),
    ],
    ids=lambda value: value if len(value) < 20 else "input",
)
def test_unbounded_input_is_refused_with_its_limit(data, limit):
    fault = only(data)
    assert fault.code == "limit"
    assert f"limit of {limit}" in fault.message


def test_a_huge_file_is_refused(run, tmp_path):
    with (tmp_path / "ops.yaml").open("wb") as file:
        file.truncate(100_000_000)
    status, _, err = run("check")
    assert status == 1
    assert "error[limit]: the file is larger than the limit of 10 MB" in err


def test_a_fault_in_folded_text_is_found_on_its_own_line():
    fault = only(edit(DIALECTS["paddle"], "str layout", "string layout"))
    assert (fault.span.line, pointed_at(fault)) == (4, "string")


def test_a_column_counts_characters_not_bytes():
    text = edit(NATIVE, "    kernel:", '    require: [\'"é" == "é" and alpah > 0\']\n    kernel:')
    assert [pointed_at(fault) for fault in read(text)[1]] == ["alpah"]
