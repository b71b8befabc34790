"""The BERT example, on published weights, against transformers."""

import json
import os
from functools import partial

import jax
import numpy as np
import pytest
import torch

from examples import bert
from support.jax_backend import PLATFORMS, running_on

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def folder():
    """OPWELD_BERT names a local copy, for a machine with no network."""
    if local := os.environ.get("OPWELD_BERT"):
        return bert.locate(local)
    try:
        return bert.locate(bert.MODEL)
    except Exception as error:  # Each version of the client has errors of its own.
        pytest.skip(f"cannot download {bert.MODEL}: {error}")


@pytest.fixture(scope="module")
def model(folder):
    return bert.load(folder)


@pytest.fixture(scope="module")
def expected(folder):
    """The hidden states, which tokens are real, and the embeddings."""
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder)
    batch = tokenizer(list(bert.SENTENCES), padding="longest", return_tensors="pt")
    with torch.no_grad():
        states = transformers.BertModel.from_pretrained(folder)(**batch).last_hidden_state
    real = batch["attention_mask"].bool()
    assert not real.all()
    means = torch.stack([state[mask].mean(0) for state, mask in zip(states, real, strict=True)])
    return states.numpy(), real.numpy(), torch.nn.functional.normalize(means).numpy()


def check(backend, folder, model, expected, wrap=lambda function: function):
    (config, weights), (states, real, vectors) = model, expected
    weights = {name: backend.arrays(block) for name, block in weights.items()}
    inputs = [*map(backend.array, bert.tokenize(folder, bert.SENTENCES, 512))]
    got = backend.host(wrap(partial(bert.encode, config))(weights, *inputs))
    np.testing.assert_allclose(got[real], states[real], rtol=0, atol=TOLERANCE)
    got = backend.host(wrap(partial(bert.embed, config))(weights, *inputs))
    np.testing.assert_allclose(got, vectors, rtol=0, atol=TOLERANCE)
    assert got.dtype == np.float32


def test_embeddings(backend, folder, model, expected):
    check(backend, folder, model, expected)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_embeddings_under_jit(platform, folder, model, expected):
    with running_on(platform) as backend:
        check(backend, folder, model, expected, jax.jit)


def test_the_command_takes_a_folder(folder, expected, capsys):
    bert.main(["--model", str(folder)])
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()[1:]]
    vectors = expected[2]
    np.testing.assert_allclose(np.array(rows, float), vectors @ vectors.T, atol=6e-4)


def test_a_folder_that_is_no_bert_is_refused(tmp_path, capsys):
    def refusal():
        with pytest.raises(SystemExit):
            bert.main(["--model", str(tmp_path)])
        return capsys.readouterr().err

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert "has no model.safetensors or tokenizer.json" in refusal()
    for name in bert.FILES[1:]:
        (tmp_path / name).touch()
    assert "`model_type` must be among ['bert'], got 'gpt2'" in refusal()
