"""The whole models' benchmark, on tiny models and a CPU."""

from functools import partial

import pytest

from benchmarks import whole_models

TINY = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
FLUX = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
JOBS = [
    ("training", partial(whole_models.training, whole_models.GEMMA | TINY, (2, 12)), ()),
    ("generating", partial(whole_models.generating, whole_models.LLAMA | TINY, 2), ()),
    ("flux", partial(whole_models.flux, (4, 3), **FLUX), ()),
]


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(whole_models, "ROUNDS", 1)


def test_each_model_has_a_row_with_and_without_opweld():
    lines = whole_models.markdown(whole_models.measure(JOBS, [], "cpu")).splitlines()
    rows = [line.split(" | ") for line in lines[2:-2]]
    assert [row[:2] for row in rows] == [
        [f"| {name}", runner] for name, _, _ in JOBS for runner in ("eager", "opweld")
    ]


def test_a_model_that_computes_something_else_is_not_reported(monkeypatch):
    monkeypatch.setattr("opweld.nn.accelerate", lambda model: model.lm_head.weight.data.mul_(2))
    with pytest.raises(AssertionError, match="generating: a relative error"):
        whole_models.measure(JOBS[1:2], [], "cpu")
