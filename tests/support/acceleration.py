"""Tiny models, and the means to hold an accelerated one to its untouched twin."""

import contextlib
import copy

import torch
import transformers

import opweld
from opweld.runtime.op import Op

VOCABULARY = 50
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "vocab_size": VOCABULARY, "pad_token_id": 0}
_DECODER = _SIZES | {"num_key_value_heads": 1, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
_CONFIGS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": VOCABULARY, "pad_token_id": 0}
    | {"bos_token_id": 1, "eos_token_id": 2, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "bert": _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "mistral": _DECODER | {"sliding_window": 4},
    "gemma2": _DECODER | {"final_logit_softcapping": 2.0, "sliding_window": 4},
    "gemma3_text": _DECODER | {"sliding_window": 4},
    "phi3": _DECODER | {"partial_rotary_factor": 0.5},
}


def shaken(model):
    """Norms start as ones or zeros, which would hide a wrong use of their weights."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 8)
    return model


def tiny(name="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **_CONFIGS.get(name, _DECODER) | options)
    auto = (
        transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    )
    return shaken(auto.from_config(config))


def twins(model):
    return model, opweld.nn.accelerate(copy.deepcopy(model))


def batch(device="cpu", padded=True, seed=0):
    """It has more tokens than the models are wide, so that logits wait to be read."""
    ids = torch.randint(3, VOCABULARY, (3, 9), generator=torch.Generator().manual_seed(seed))
    keep = torch.arange(9) < torch.tensor([9, 6, 4] if padded else [9] * 3)[:, None]
    tensors = {"input_ids": ids, "attention_mask": keep.long(), "labels": ids.where(keep, -100)}
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def step(model, inputs):
    model.zero_grad()
    outputs = model(**inputs)
    outputs.loss.backward()
    return outputs.loss.detach(), outputs.logits.detach().clone(), gradients(model)


def assert_same(got, want, tolerance=2e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def ops_called():
    """The names of the ops that are called by their functions."""
    names, call = set(), Op.call

    def noted(op, tensors, *others):
        if isinstance(tensors[0], torch.Tensor):  # Not while a composite is traced.
            names.add(op.name)
        return call(op, tensors, *others)

    Op.call = noted
    try:
        yield names
    finally:
        Op.call = call
