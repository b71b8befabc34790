"""Calls to `fused_multi_transformer`, and its documented math in NumPy over float64."""

import math

import numpy as np

ROW_OPS = (
    "append_kv",
    "attention_keep_mask",
    "decoder_linear",
    "decoder_norm",
    "decoder_norm_partials",
    "decoder_partials",
    "fused_adamw",
    "rotate_and_cache",
    "token_slots",
)
OPS = (*ROW_OPS, "decoder_attention", "fused_multi_transformer", "paged_attention")
"""None has a gradient. They have tests of their own."""


def layers(count=2, width=16, heads=4, groups=-1, size=8, hidden=24, gated=False, dtype="float32"):
    rng = np.random.default_rng(0)
    qkv = (heads + 2 * groups, size) if groups > 0 else (3, heads, size)
    shapes = {
        "ln_scales": (width,),
        "ln_biases": (width,),
        "qkv_weights": (*qkv, width),
        "qkv_biases": qkv,
        "linear_weights": (heads * size, width),
        "linear_biases": (width,),
        "ffn_ln_scales": (width,),
        "ffn_ln_biases": (width,),
        "ffn1_weights": (width, hidden * (1 + gated)),
        "ffn1_biases": (hidden * (1 + gated),),
        "ffn2_weights": (hidden, width),
        "ffn2_biases": (width,),
    }
    return {
        name: [
            (rng.standard_normal(shape) / 4 + ("scales" in name)).astype(dtype)
            for _ in range(count)
        ]
        for name, shape in shapes.items()
    }


def without_biases(weights):
    return {name: None if "biases" in name else value for name, value in weights.items()}


def rotary_tables(positions, size):
    """The angles of a column and of its partner differ here, which shows a wrong pairing."""
    angles = np.asarray(positions)[:, None, :, None] * np.linspace(1, 0.1, size)
    return np.stack([np.cos(angles), np.sin(angles)]).astype("float32")


def turn(x, cos, sin, parts, by_halves):
    others = []
    for part in np.split(x, parts, -1):
        other, half = np.empty_like(part), part.shape[-1] // 2
        first, second = (np.s_[:half], np.s_[half:]) if by_halves else (np.s_[::2], np.s_[1::2])
        other[..., first], other[..., second] = -part[..., second], part[..., first]
        others.append(other)
    return x * cos + np.concatenate(others, -1) * sin


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


ACTIVATIONS = {
    "gelu": gelu,
    "relu": lambda x: np.maximum(x, 0),
    "geglu": lambda x: gelu(np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1],
    "swiglu": lambda x: np.prod(np.split(x, 2, -1), 0) / (1 + np.exp(-np.split(x, 2, -1)[0])),
}


def transformer(
    x,
    weights,
    tables=None,
    mask=0,
    pre_layer_norm=True,
    is_causal=True,
    rotary_emb_dims=0,
    activation="gelu",
    norm_type="layernorm",
    use_neox_rotary_style=False,
    gqa_group_size=-1,
):
    """One whole sequence of [L, E], with no cache. `tables` is [2, L, D]."""

    def norm(x, scale, shift):
        x = x - x.mean(-1, keepdims=True) * (norm_type == "layernorm")
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale + shift

    def attend(x, w):
        qkv = np.einsum("le,...de->l...d", x, w["qkv_weights"]) + w["qkv_biases"]
        qkv = qkv.reshape(len(x), -1, qkv.shape[-1]).swapaxes(0, 1)
        groups = gqa_group_size if gqa_group_size > 0 else len(qkv) // 3
        q, k, v = np.split(qkv, [-2 * groups, -groups])
        if rotary_emb_dims:
            q, k = (turn(t, *tables, rotary_emb_dims, use_neox_rotary_style) for t in (q, k))
        k, v = (t.repeat(len(q) // groups, 0) for t in (k, v))
        scores = np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5 + mask)
        scores = np.tril(scores) if is_causal else scores
        out = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)
        return out @ w["linear_weights"] + w["linear_biases"]

    def feed(x, w):
        h = ACTIVATIONS[activation](x @ w["ffn1_weights"] + w["ffn1_biases"])
        return h @ w["ffn2_weights"] + w["ffn2_biases"]

    x = x.astype(np.float64)
    for i in range(len(weights["ln_scales"])):
        w = {name: value[i].astype(np.float64) if value else 0 for name, value in weights.items()}
        for branch, prefix in ((attend, "ln"), (feed, "ffn_ln")):
            affine = w[f"{prefix}_scales"], w[f"{prefix}_biases"]
            x = (
                x + branch(norm(x, *affine), w)
                if pre_layer_norm
                else norm(x + branch(x, w), *affine)
            )
    return x
