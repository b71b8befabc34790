"""What `opweld check` and `opweld diff` say of `inplace` and of lists."""

import pytest

from support.declarations import edit, only, valid

ENTRY = """\
format: 1
library: mine
ops:
  - op: step
    dtypes: {T: [float32]}
    args:
      xs: list(T[*S])
      gs: list(T[*S])
      lr: T[()]
    output:
      ys: list(T[*S])
    inplace: {xs: ys}
    compute: ys = xs - lr * gs
"""


def test_a_valid_entry():
    (op,) = valid(ENTRY).ops
    assert (op.lists, op.inplace) == (("xs", "gs", "ys"), (("xs", "ys"),))


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("{xs: ys}", "{xs: ys}\n    typical: {N: 8}", "unknown-name", "a size"),
        ("{xs: ys}", "{xs: ys}\n    typical: {S: -8}", "wrong-type", "a whole number"),
        ("{xs: ys}", "{x: ys}", "unknown-name", "a tensor input"),
        ("{xs: ys}", "{xs: y}", "unknown-name", "an output"),
        ("{xs: ys}", "{xs: ys, gs: ys}", "duplicate-name", "two inputs"),
        ("{xs: ys}", "{lr: ys}", "wrong-type", "cannot be written into `lr`"),
        ("ys: list(T[*S])", "ys: list(float64[*S])", "wrong-type", "the input is list(T[*S])"),
        ("ys: list(T[*S])\n    inplace: {xs: ys}", "ys: T[*S]", "wrong-type", "must be a list"),
    ],
)
def test_a_fault(old, new, code, words):
    fault = only(edit(ENTRY, old, new))
    assert fault.code == code
    assert words in fault.message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("    inplace: {xs: ys}\n", "", "no longer written in place"),
        ("{xs: ys}", "{gs: ys}", "`gs` is now written in place"),
        ("lr: T[()]", "lr: list(T[()])", "`lr`"),
    ],
)
def test_a_change_that_breaks(run, tmp_path, old, new, words):
    for name, text in {"old": ENTRY, "new": edit(ENTRY, old, new)}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "ops.yaml").write_text(text)
    status, out, _ = run("diff", "old", "new")
    assert status == 1
    assert words in out
