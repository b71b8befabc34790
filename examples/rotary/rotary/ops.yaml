format: 1
library: rotary
ops:
  - op: rotary_embedding
    doc: Turns each pair of a head's features by an angle that depends on its position.
    dtypes:
      T: [float16, bfloat16, float32, float64]
      W: [T, acc(T)]
    args:
      x: T[B, S, H, D]
      cos: W[L, P]
      sin: W[L, P]
      pairs: enum(halves, neighbours) = halves
    output:
      y: T[B, S, H, D]
    describe:
      x: Batch, position, head and feature.
      cos: The cosine of each position's angle for each pair. Rows from S on are not read.
      pairs: "`halves` pairs feature i with i + D / 2, and `neighbours` pairs 2i with 2i + 1."
    let:
      P: D // 2
    require:
      - D % 2 == 0
      - L >= S
    kernel: rope.plan
    reference: rope.reference
    backward: rotary_embedding_grad
