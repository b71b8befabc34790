"""A small set of calls for compute-sanitizer, on allocations of exactly each tensor's size.

compute-sanitizer --tool memcheck --error-exitcode 1 python tests/sanitize.py
"""

import cupy
import numpy as np

import opweld
from support.cases import CASES

# Within a warp, through an outbox, across warps, split or streamed; and one that is misaligned.
SHAPES = [(9, 5), (35, 131), (7, 1024), (11, 2051), (2, 16383), (3, 50003)]


def on_gpu(array, misaligned):
    flat = cupy.asarray(np.concatenate([array.reshape(-1)[:misaligned], array.reshape(-1)]))
    return flat[misaligned:].reshape(array.shape)


def main():
    cupy.cuda.set_allocator(None)
    for case in CASES:
        for shape, misaligned in [*((shape, 0) for shape in SHAPES), ((7, 1024), 1)]:
            arguments = case.arguments(shape, "float16")
            arrays = {
                k: on_gpu(v, misaligned) for k, v in arguments.items() if isinstance(v, np.ndarray)
            }
            _, pullback = opweld.vjp(case.op, **arguments | arrays)
            pullback(*(on_gpu(grad, misaligned) for grad in case.output_grads(shape, "float16")))
    cupy.cuda.Device().synchronize()
    print(f"ran {len(CASES)} ops on {len(SHAPES) + 1} shapes")


if __name__ == "__main__":
    main()
