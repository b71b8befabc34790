"""A call to every op as torch tensors, and ways to run and compare one."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch

import opweld
from support import attention, backends, model_ops
from support.backends import as_tuple
from support.cases import CASES, STATE

STATE_WORDS = (STATE.seed, STATE.offset)


class Call(NamedTuple):
    op: object
    tensors: dict
    options: dict

    def __call__(self, **tensors):
        return self.op(**self.tensors | tensors, **self.options)

    def function(self):
        """It takes the tensors, and holds the rest as constants."""
        op, options = self.op, self.options
        return lambda tensors: op(**tensors, **options)


def _row(case, batch, length, dtype):
    return case.arguments((batch, length, 8), dtype)


def _attention(batch, length, dtype):
    return attention.arguments(
        (batch, 4),
        length,
        length + 3,
        8,
        dtype,
        key_heads=(batch, 2),
        mask=(dtype, (batch, 1, 1, length + 3)),
        enable_gqa=True,
        is_causal=True,
        dropout_p=0.1,
        deterministic=True,
    )


def _packed(batch, length, dtype):
    tokens = batch * length
    found = _normal(dtype, query=(tokens, 4, 8), key=(tokens, 2, 8), value=(tokens, 2, 8), sinks=4)
    offsets = np.arange(batch + 1, dtype=np.int32) * length
    found |= {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "max_seqlen_q": 5,
        "max_seqlen_k": 5,
    }
    return found | {"window": (2, 1), "softcap": 2.0, "return_lse": True, "deterministic": True}


def _normal(dtype, **shapes):
    rng = np.random.default_rng(0)
    return {name: (rng.standard_normal(shape) / 2).astype(dtype) for name, shape in shapes.items()}


def _fc(batch, length, dtype):
    found = _normal(dtype, input=(batch, length, 2, 4), w=(8, 12), bias=12)
    return found | {"in_num_col_dims": 2, "activation_type": "relu"}


def _gemm(batch, length, dtype):
    return _normal(dtype, x=(batch, length, 8), y=(12, 8), bias=12) | {"trans_y": True}


def _feedforward(batch, length, dtype):
    found = _normal(dtype, x=(batch, length, 8), linear1_weight=(8, 12), linear2_weight=(12, 8))
    found |= _normal(dtype, linear1_bias=12, ln1_scale=8)
    return found | {"pre_layer_norm": True, "activation": "gelu", "generator": STATE}


def _attention_block(batch, length, dtype):
    found = _normal(dtype, x=(batch, length, 16), qkv_weight=(3, 2, 8, 16), linear_weight=(16, 16))
    found |= _normal(dtype, cache_kv=(2, batch, 2, length + 3, 8), qkv_bias=(3, 2, 8), ln_scale=16)
    return found | {"is_causal": True, "generator": STATE}


COMPOSITES = {
    "fc": _fc,
    "fused_gemm_epilogue": _gemm,
    "fused_feedforward": _feedforward,
    "fused_attention": _attention_block,
    **model_ops.COMPOSITES,
}
_ARGUMENTS = {
    **{case.name: functools.partial(_row, case) for case in CASES},
    "scaled_dot_product_attention": _attention,
    "varlen_attention": _packed,
    **model_ops.KERNELS,
    **COMPOSITES,
}
NAMES = list(_ARGUMENTS)
every_op = pytest.mark.parametrize("name", NAMES)


def make(name, device="cpu", batch=3, length=5, dtype="float32"):
    """Every float requires a gradient."""
    arguments = backends.get(f"torch-{device}").arrays(_ARGUMENTS[name](batch, length, dtype))
    tensors = {
        key: value.requires_grad_(value.is_floating_point())
        for key, value in arguments.items()
        if isinstance(value, torch.Tensor)
    }
    options = {key: value for key, value in arguments.items() if key not in tensors}
    return Call(getattr(opweld, name), tensors, options)


def with_gradients(result, tensors):
    """The outputs, and then the inputs' gradients for output gradients that are not constant."""
    outputs = [output for output in as_tuple(result) if output is not None]
    grads = [
        torch.arange(output.numel(), device=output.device).sin().view(output.shape).to(output.dtype)
        for output in outputs
    ]
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]


def is_exact(name):
    """A traced block sums its products' gradients in another order than an eager one."""
    return name not in ("fused_attention", "fused_feedforward")


def assert_same(got, want, exact=True):
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(got, want, **tolerance)
