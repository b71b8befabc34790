# Variants of attention, each in a few lines. `opweld gen` in this folder makes them a package.
format: 1
library: attention_variants
ops:
  - op: alibi
    doc: Causal attention whose scores fall with distance, at a slope for each head.
    dtypes: &floats {T: [float16, bfloat16, float32, float64]}
    args:
      query: T[B, H, L, D]
      key: T[B, G, L, D]
      value: T[B, G, L, D]
      slopes: acc(T)[H]
    output:
      out: T[B, H, L, D]
    attention:
      score: s - slopes[h] * (i - j)
      mask: j <= i
    backward: auto

  - op: prefix_lm
    doc: Every query sees its sequence's prefix, and the rest causally. Scores fall with distance.
    dtypes: *floats
    args:
      query: T[B, H, L, D]
      key: T[B, G, L, D]
      value: T[B, G, L, D]
      prefix: int32[B]
      decay: float = 0
    output:
      out: T[B, H, L, D]
    attention:
      score: s - decay * abs(i - j)
      mask: j <= i or j < prefix[b]
    backward: auto

  - op: within_documents
    doc: Causal attention among the tokens that have one document number, with dropout.
    dtypes: *floats
    args:
      query: T[B, H, L, D]
      key: T[B, G, L, D]
      value: T[B, G, L, D]
      document: int32[B, L]
      p: float = 0
    output:
      out: T[B, H, L, D]
    attention:
      mask: j <= i and document[b, i] == document[b, j]
      dropout: p
    backward: auto
