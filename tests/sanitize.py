"""A small set of calls for compute-sanitizer, on allocations of exactly each tensor's size.

docs/architecture.md has the commands. Arguments pick parts: `rows`, `variants`, `formulas`,
`state`, or an attention backend.
"""

import sys
import tempfile
from pathlib import Path

import cupy
import numpy as np
import yaml

import opweld
from support import attention, decoding, formulas
from support.cases import CASES

ROOT = Path(__file__).parents[1]

# Within a warp, by a staged store, across warps, split or streamed; and one that is misaligned.
SHAPES = [(9, 5), (35, 131), (7, 1024), (11, 2051), (2, 16383), (3, 50003)]


ATTENTION = [
    {"heads": (1, 3), "L": 150, "S": 300, "D": 128},
    {"L": 380, "S": 131, "D": 40, "is_causal": True, "causal_align": "bottom_right"},
    {"L": 130, "S": 259, "D": 64, "dropout_p": 0.1, "mask": ("bool", (2, 1, 1, 259))},
    {"L": 70, "S": 90, "D": 64, "deterministic": True, "mask": ("float16", (70, 90))},
    {"heads": (1, 4), "key_heads": (1, 2), "enable_gqa": True, "L": 1, "S": 1100, "D": 128},
    {"heads": (4,), "key_heads": (1,), "L": 300, "S": 140, "D": 24},
]
# These fill the GPU, which changes how the tensor-core kernels share out work. `math` has no such
# path, and racecheck would take many minutes over it.
MANY_HEADS = [
    {"heads": (8, 12), "L": 260, "S": 600, "is_causal": True, "mask": ("bool", (8, 1, 1, 600))},
    {"heads": (132,), "L": 260, "S": 270, "D": 24},
    {"heads": (132,), "L": 260, "S": 140, "D": 72, "deterministic": True},
]


def on_gpu(array, misaligned):
    flat = cupy.asarray(np.concatenate([array.reshape(-1)[:misaligned], array.reshape(-1)]))
    return flat[misaligned:].reshape(array.shape)


def run_rows():
    for case in CASES:
        for shape, misaligned in [*((shape, 0) for shape in SHAPES), ((7, 1024), 1)]:
            arguments = case.arguments(shape, "float16")
            arrays = {
                k: on_gpu(v, misaligned) for k, v in arguments.items() if isinstance(v, np.ndarray)
            }
            _, pullback = opweld.vjp(case.op, **arguments | arrays)
            pullback(*(on_gpu(grad, misaligned) for grad in case.output_grads(shape, "float16")))


def run_attention(backend):
    for options in ATTENTION + MANY_HEADS * (backend != "math"):
        arguments = attention.arguments(**options, backend=backend)
        arrays = {k: on_gpu(v, 0) for k, v in arguments.items() if isinstance(v, np.ndarray)}
        _, pullback = opweld.vjp(attention.OP, **arguments | arrays)
        pullback(on_gpu(attention.output_grad(arguments), 0))


def run_variants():
    rng = cupy.random.default_rng(0)
    offsets = cupy.array([0, 70, 70, 290], "int32")
    for width, dtype in [*((width, "float16") for width in (24, 128, 256)), (40, "float32")]:
        q, k, v = rng.standard_normal((3, 300, 2, width)).astype(dtype)
        options = {"window": (40, 0), "softcap": 5.0, "sinks": q[0, :, 0].copy()}
        heads = [x.swapaxes(0, 1) for x in (q, k, v)]
        for op, given in [
            (attention.OP, heads),
            (opweld.varlen_attention, (q, k, v, offsets, offsets, 0, 0)),
        ]:
            out, pullback = opweld.vjp(op, *given, is_causal=True, **options)
            pullback(out)


def run_formulas():
    """The slopes and the prefixes are indexed, and the slopes' gradient is scattered."""
    entries = yaml.safe_load((ROOT / "examples/attention_variants/ops.yaml").read_text())["ops"]
    heads = [cupy.ones((2, 2, 150, 64), "float16") for _ in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        library = formulas.build(Path(folder, "variants"), entries)
        for op, indexed in [
            (library.alibi, cupy.ones(2, "float32")),
            (library.prefix_lm, cupy.array([3, 900], "int32")),
            (library.within_documents, cupy.arange(300, dtype="int32").reshape(2, 150) // 70),
        ]:
            out, pullback = opweld.vjp(op, *heads, indexed)
            pullback(out)


def run_state():
    for tokens, depth, width in [(3, 4712, 48), (35, 40, 4304)]:
        x = cupy.ones((tokens, depth), "float16")
        for shape, transposed in [((depth, width), False), ((width, depth), True)]:
            weight = cupy.ones(shape, "float16")
            opweld.decoder_linear(x, weight, gated=True, transposed=transposed)
            partials = opweld.decoder_partials(x, weight, transposed=transposed)
        opweld.decoder_norm_partials(cupy.ones((tokens, width), "float16"), partials)
    lengths, table = cupy.array([40, 17], "int32"), cupy.array([[5, 0, 3], [1, 4, 9]], "int32")
    for dtype in ("float16", "float32"):
        keys, values = (cupy.ones((6, 16, 2, 64), dtype) for _ in range(2))
        new = cupy.ones((2, 1, 2, 64), dtype)
        opweld.append_kv(keys, values, new, new, lengths - 1, table)
        opweld.paged_attention(new, keys, values, lengths, table)
        lists = ([cupy.ones(size, dtype) for size in (3, 0, 1024, 50003)] for _ in range(4))
        opweld.fused_adamw(*lists, cupy.ones((), "float32"), cupy.ones((), "float32"))
        layers = {k: [*map(cupy.asarray, v)] for k, v in decoding.layers(dtype=dtype).items()}
        layers["cache_kvs"] = [cupy.zeros((2, 2, 4, 43, 8), dtype) for _ in range(2)]
        x = cupy.ones((2, 3, 16), dtype)
        opweld.fused_multi_transformer(x, **layers)
        opweld.fused_multi_transformer(x, **layers, time_step=lengths[:1], seq_lens=lengths)


def main():
    cupy.cuda.set_allocator(None)
    device = cupy.cuda.Device()
    parts = {
        "rows": run_rows,
        "variants": run_variants,
        "formulas": run_formulas,
        "state": run_state,
    }
    backends = ["math", "flash"] + ["hopper"] * (device.compute_capability == "90")
    for part in sys.argv[1:] or [*parts, *backends]:
        if part in parts:
            parts[part]()
        else:
            run_attention(part)
        device.synchronize()
        print(f"ran {part}", flush=True)


if __name__ == "__main__":
    main()
