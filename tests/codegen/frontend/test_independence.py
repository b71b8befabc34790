"""Which axes a declaration shows to be independent."""

import pytest

from opweld.codegen.frontend.independence import independent_groups
from support.declarations import only, valid
from support.libraries import change

ATTENDED = "query: 'T[B, H, L, D]', key: 'T[B, G, S, D]', value: 'T[B, G, S, D]'"


def library(args, output, body):
    entry = (
        f"op: mine, dtypes: {{T: [float32]}}, args: {{{args}}}, output: {{y: '{output}'}}, {body}"
    )
    return f"format: 1\nlibrary: mine\nops:\n  - {{{entry}}}\n"


def symbols(text):
    return sorted("".join(group) for group in independent_groups(valid(text).ops[0]))


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("compute: y = x * w", "BHN"),
        ("compute: y = x * w / N", "BH"),
        ("compute: y = x * w / H", "BN"),
        ("compute: y = x * w + columns(x)", "BN"),
        ("compute: y = x * w - mean(x)", "BN"),
        ("compute: y = x * w[0]", "BN"),
        ("let: {n: prod(B)}, compute: y = x * w / n", "HN"),
        ("let: {n: 'x.shape[0]'}, compute: y = x * w / n", ""),
    ],
)
def test_those_of_a_formula(body, want):
    body = body.replace("compute: ", "compute: '") + "'"
    assert symbols(library("x: 'T[*B, N, H]', w: 'T[H]'", "T[*B, N, H]", body)) == [*want]


@pytest.mark.parametrize(
    ("score", "want"),
    [
        ("s + t[b, h]", ["B", "HG"]),
        ("s + t[b, h] * h", ["B"]),
        ("s + t[0, h]", ["HG"]),
        ("s + t[h, b]", []),
        ("s + t[b, h] / G", ["B"]),
    ],
)
def test_those_of_attention(score, want):
    body = f"attention: {{score: '{score}'}}"
    assert symbols(library(f"{ATTENDED}, t: 'T[B, H]'", "T[B, H, L, D]", body)) == want


def test_a_body_written_by_hand_has_only_those_that_it_lists():
    def entry(more):
        return library("x: 'T[*B, H]'", "T[*B]", f"reference: a.b{more}")

    assert (symbols(entry("")), symbols(entry(", independent: [B]"))) == ([], ["B"])
    assert "the output `y` lacks it" in only(entry(", independent: [H]")).message
    assert "names `C`; expected a size" in only(entry(", independent: [B = C]")).message


def test_opweld_test_finds_one_that_is_not(gain, command):
    change(
        gain / "ops.yaml",
        "    backward: gain_grad",
        "    independent: [B]\n    backward: gain_grad",
    )
    assert command("gen").status == 0
    body = gain / "kernels" / "gain.py"
    scaled = (
        "\n\ndef reference(x, weight, alpha):\n    return x * weight * x.size\n"
        "\n\ndef reference_grad(x, weight, y_grad):\n"
        "    sums = (y_grad * x).reshape(-1, len(weight)).sum(0)\n"
        "    return y_grad * weight * x.size, sums * x.size\n"
    )
    body.write_text(body.read_text() + scaled)
    assert "so that axis is not independent" in command("test", "--no-kernels").out
