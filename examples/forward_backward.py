"""One fused op, forward and backward: on the GPU if CuPy finds one, and otherwise in NumPy."""

from typing import Any

import numpy as np

import opweld


def array_module() -> Any:
    try:
        import cupy

        if cupy.cuda.is_available():
            return cupy
    except (ImportError, RuntimeError):
        pass
    return np


def main() -> None:
    xp = array_module()
    print("Running on the CPU, with NumPy" if xp is np else "Running on the GPU, with CuPy")

    random = np.random.default_rng(0)
    x, residual, dy = (
        xp.asarray(random.standard_normal((8, 128, 1024)), "float16") for _ in range(3)
    )
    weights = {name: xp.ones(1024, "float16") for name in ("bias", "ln_scale")}

    op = opweld.fused_bias_dropout_residual_layer_norm
    print(opweld.explain(op, x, residual, **weights, dropout_rate=0.1))
    opweld.manual_seed(0)
    y, pullback = opweld.vjp(op, x, residual, **weights, dropout_rate=0.1)
    grads = pullback(dy)

    wide = y.astype("float32")
    print(f"y: {y.dtype}{list(y.shape)}, standard deviation {float(wide.std()):.3f}")
    for name, grad in grads.items():
        print(f"gradient of {name}: {grad.dtype}{list(grad.shape)}")
    print(f"dropped: {float((grads['x'] == 0).mean()):.1%} of x")


if __name__ == "__main__":
    main()
