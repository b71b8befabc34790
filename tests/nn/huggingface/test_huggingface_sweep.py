"""Every model type gives the result of "eager", or is refused."""

import os
import random
from unittest import mock

import huggingface_hub.constants
import pytest
import transformers
from sweep import sweep

pytestmark = pytest.mark.filterwarnings("ignore")

TYPES = sorted(transformers.CONFIG_MAPPING.keys())

_SERVED = """
    albert bamba bart beit bert bigbird_pegasus blip-2 clip cohere2 deepseek_v3 deepseek_v32 detr
    gemma2 gpt_oss
    dinov2 distilbert doge electra esm gemma gemma3 gemma3_text gemma3n_text gemma4 gemma4_text glm4
    gpt2 gpt_neox granite idefics3 jamba llama llama4_text llava longt5 m2m_100 marian mistral
    mistral3 mixtral modernbert olmo2 opt paligemma pegasus_x phi3 qwen2 qwen2_5_vl qwen2_vl qwen3
    qwen3_moe qwen3_next qwen3_vl roberta siglip smollm3 starcoder2 t5 vit wav2vec2 whisper
    xlm-roberta
"""
SERVED = _SERVED.split()
"""These may refuse nothing but the calls in `MAY_BE_REFUSED`."""
MAY_BE_REFUSED = ("weights", "packed", "not causal")

SAMPLE = {"bert", "llama", "llava", "t5", "whisper", *random.Random(0).sample(TYPES, 12)}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Some default configs would download that of a backbone."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield


@pytest.mark.parametrize(
    "model_type",
    [
        *sorted(SAMPLE),
        *(pytest.param(each, marks=pytest.mark.slow, id=f"all-{each}") for each in TYPES),
    ],
)
def test_a_model_type_is_right_or_refused(model_type):
    report = sweep(model_type)
    assert not report.wrong
    if model_type in SERVED:
        assert report.served, report
        assert not {k: v for k, v in report.refused.items() if not k.endswith(MAY_BE_REFUSED)}
    if not (report.equal or report.refused):
        pytest.skip(next(iter(report.skipped.values()), "no model takes this config"))


def test_the_types_that_must_be_served_exist():
    assert set(SERVED) <= set(TYPES)
