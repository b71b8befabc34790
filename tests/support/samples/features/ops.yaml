# Every feature of the op language, in ops that are small enough to check by hand.
format: 1
library: features
x-floats: &floats [float32, float64]
ops:
  - op: affine
    doc: x * scale + bias.
    dtypes:
      T: *floats
      W: [T, acc(T)]
    args:
      x: T[*B, H]
      scale: float = 2.0
      bias: W[H]
      keep: bool[~*B, ~H]
      mode: enum(on, off, 2d) = on
    output:
      y: T[*B, H]
      shifted: T[*B, H]
      total: acc(T)[*B]
    describe:
      keep: False zeroes the element.
    optional: [bias, keep]
    intermediate: [total]
    keyword_only: [keep, mode]
    when:
      shifted: present(bias)
    require:
      - scale != 0
      - mode != off or scale > 0
      - bias.ndim == 1
    aliases:
      scale_shift: affine
      factor: scale
      enabled: mode.on
    kernel: bodies.plan
    reference: bodies.affine
    backward: affine_grad

  - op: split_heads
    dtypes:
      T: *floats
    args:
      x: T[*X]
      heads: int = 2
      flat: bool = false
      to: dtype = float64
    output:
      y: to[prod(x.shape[:-1]), heads * D] if flat else to[*x.shape[:-1], heads, D]
      tiles: int32[cdiv(D, 2), min(D, 3), max(heads, 1) % 5]
    let:
      D: x.shape[-1] // heads
    require:
      - heads > 0
      - x.ndim >= 1 and x.shape[-1] % heads == 0
    kernel: bodies.plan
    reference: bodies.split_heads

  - op: tile
    dtypes:
      T: *floats
    args:
      x: T[]
      flag: bool[()]
      shape: int[] = [2, 3]
      limit: float = null
      count: int = null
      exact: bool = null
      label: str = "a, \"b\""
      weights: float[] = [1e-5, -inf, 0.5f]
      kinds: enum(null, some)[] = [some]
    output:
      y: T[*shape]
      extra: T[count if present(count) else 1]
    optional: [flag, extra]
    keyword_only: [flag]
    require:
      - limit > 0
      - len(weights) == 3 and x.dtype in (float32, float64)
    kernel: bodies.plan
    reference: bodies.tile

  - op: pairs
    args:
      x: float32[N]
    output:
      y: float32[...]
    infer_meta: bodies.pairs_meta
    kernel: bodies.plan
    reference: bodies.pairs

  - op: square_sum
    dtypes:
      T: *floats
    args:
      a: T[*B]
      b: T[*B]
    output:
      y: T[*B]
      h: T[*B]
    optional: [b]
    intermediate: [h]
    when:
      h: present(b)
    kernel: bodies.plan
    reference: bodies.square_sum
    backward: square_sum_grad

  - op: jitter
    dtypes:
      T: *floats
    args:
      x: T[*B]
      amount: float = 0
    output:
      y: T[*B]
    random: amount > 0
    kernel: bodies.plan
    reference: bodies.jitter
    backward: jitter_grad
