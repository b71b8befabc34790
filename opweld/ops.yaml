# yaml-language-server: $schema=../schema/opweld.schema.json
# The built-in ops. After an edit, run `opweld gen`. The language is in docs/op-language.md.
format: 1
library: opweld
ops:
  - op: fused_scale_mask_softmax
    doc: |
      softmax(where(mask, x * scale, fill_value)), over the last axis.

      A row with nothing visible gives zeros, or is uniform if the fill is finite.
    dtypes:
      T: &floats [float16, bfloat16, float32, float64]
    args:
      x: T[*B, S]
      mask: bool[~*B, ~S]
      fill_value: float = -inf
      scale: float = 1.0
    output:
      y: T[*B, S]
    describe: &mask_notes
      mask: True keeps. It broadcasts to `x`.
      fill_value: The score of a hidden position. It is not scaled.
    keyword_only: [fill_value, scale]
    independent: [B]
    kernel: kernels.ops.softmax.forward
    reference: kernels.ops.softmax.reference
    backward: fused_scale_mask_softmax_grad
    twin: kernels.ops.row_twins.softmax

  - op: fused_scale_mask_softmax_dropout
    doc: dropout(softmax(where(mask, x * scale, fill_value))), over the last axis.
    dtypes:
      T: *floats
    args:
      x: T[*B, S]
      mask: bool[~*B, ~S]
      fill_value: float = -inf
      scale: float = 1.0
      p: float = 0.5
      training: bool = true
    output:
      y: T[*B, S]
      softmax_y: T[*B, S]
    describe:
      <<: *mask_notes
      p: &rate The probability of dropping an element.
      softmax_y: &undropped The softmax before dropout. Gradients flow through it too.
    keyword_only: [fill_value, scale, p, training]
    require:
      - 0 <= p <= 1
    random: training and p > 0
    independent: [B]
    kernel: kernels.ops.softmax.forward
    reference: kernels.ops.softmax.dropout_reference
    backward: fused_scale_mask_softmax_dropout_grad
    twin: kernels.ops.row_twins.softmax_dropout

  - op: fused_scale_tril_softmax_mask_scale
    doc: |
      dropout(softmax(a * tril_scale_value)), over the lower triangle of the last two axes.

      Row i keeps column j where j <= i + diagonal.
    dtypes:
      T: *floats
    args:
      a: T[*B, L, S]
      p: float = 0.5
      diagonal: int = 0
      tril_scale_value: float = 1.0
      tril_fill_value: float = -inf
      training: bool = true
    output:
      y: T[*B, L, S]
      softmax_y: T[*B, L, S]
    describe:
      p: *rate
      diagonal: 0 anchors the triangle at the top left, and S - L at the bottom right.
      tril_fill_value: The score of a position above the triangle. It is not scaled.
      softmax_y: *undropped
    keyword_only: [p, diagonal, tril_scale_value, tril_fill_value, training]
    require:
      - 0 <= p <= 1
    random: training and p > 0
    independent: [B]
    kernel: kernels.ops.softmax.forward
    reference: kernels.ops.softmax.tril_reference
    backward: fused_scale_tril_softmax_mask_scale_grad
    twin: kernels.ops.row_twins.tril_softmax

  - op: fused_dropout_act_bias
    doc: dropout(activation(x + bias)).
    dtypes:
      T: *floats
    args:
      x: T[*B, H]
      bias: T[H]
      activation: enum(none, relu, gelu, gelu_tanh, silu) = gelu
      dropout_rate: float = 0.5
      training: bool = true
      mode: &mode enum(upscale_in_train, downscale_in_infer) = upscale_in_train
    output:
      out: T[*B, H]
    describe:
      <<: &dropout_notes
        dropout_rate: *rate
        mode: >-
          `upscale_in_train` divides what is kept by 1 - rate in training;
          `downscale_in_infer` multiplies by 1 - rate in evaluation.
      activation: "`gelu` is the exact form."
    optional: [bias]
    keyword_only: [activation, dropout_rate, training, mode]
    require:
      - 0 <= dropout_rate <= 1
    random: training and dropout_rate > 0
    aliases: &mode_aliases
      downgrade_in_infer: downscale_in_infer
    independent: [B, H]
    kernel: kernels.ops.pointwise.forward
    reference: kernels.ops.pointwise.activation_reference
    backward: fused_dropout_act_bias_grad
    twin: kernels.ops.row_twins.activation

  - op: fused_residual_dropout_bias
    doc: residual + dropout(x + bias).
    dtypes:
      T: *floats
      R: [T, acc(T)]
    args:
      x: T[*B, H]
      residual: R[*B, H]
      bias: T[H]
      dropout_rate: float = 0.5
      training: bool = true
      mode: *mode
    output:
      out: R[*B, H]
    describe: *dropout_notes
    optional: [residual, bias]
    keyword_only: [dropout_rate, training, mode]
    require:
      - 0 <= dropout_rate <= 1
    random: training and dropout_rate > 0
    aliases: *mode_aliases
    compute: |
      kept = dropout(x + bias, dropout_rate)
      out = (kept if mode == upscale_in_train else kept * (1 - dropout_rate)) + residual
    backward: auto

  - op: fused_bias_dropout_residual_layer_norm
    doc: LayerNorm of residual + dropout(x + bias), over the last axis.
    dtypes:
      T: *floats
      R: [T, acc(T)]
      W: [T, acc(T)]
    args:
      x: T[*B, H]
      residual: R[*B, H]
      bias: T[H]
      ln_scale: W[H]
      ln_bias: W[H]
      dropout_rate: float = 0.5
      ln_epsilon: float = 1e-5
      training: bool = true
      mode: *mode
    output:
      y: R[*B, H]
      normalized: R[*B, H]
      inv_std: acc(T)[*B]
    describe: *dropout_notes
    optional: [bias, ln_scale, ln_bias]
    intermediate: [normalized, inv_std]
    require:
      - 0 <= dropout_rate <= 1
      - ln_epsilon >= 0
    random: training and dropout_rate > 0
    aliases: *mode_aliases
    independent: [B]
    kernel: kernels.ops.norm.forward
    reference: kernels.ops.norm.reference
    backward: fused_bias_dropout_residual_layer_norm_grad
    twin: kernels.ops.row_twins.residual_layer_norm

  - op: skip_layernorm
    doc: |
      LayerNorm of x + y, over every axis from `begin_norm_axis` on.

      Without `y` it is a plain LayerNorm.
    dtypes:
      T: *floats
      R: [T, acc(T)]
      W: [T, acc(T)]
    args:
      x: T[*X]
      y: R[*X]
      scale: W[H]
      bias: W[H]
      epsilon: float = 1e-5
      begin_norm_axis: int = -1
    output:
      out: R[*X]
      normalized: R[*X]
      mean: acc(T)[*B]
      inv_std: acc(T)[*B]
    describe:
      y: The residual.
      scale: Flat, however many axes are normalised.
    optional: [y, scale, bias]
    intermediate: [normalized, mean, inv_std]
    when:  # Without `y`, the gradient normalises `x` again, which saves writing a tensor.
      normalized: present(y)
      mean: not present(y)
    let:
      B: X[:begin_norm_axis]
      H: prod(x.shape[begin_norm_axis:])
    require:
      - -x.ndim <= begin_norm_axis < x.ndim
      - epsilon >= 0
    autocast: keep  # The result may be the residual stream, and so may either input.
    independent: [B]
    kernel: kernels.ops.norm.skip_forward
    reference: kernels.ops.norm.skip_reference
    backward: skip_layernorm_grad
    twin: kernels.ops.row_twins.skip_layer_norm

  - op: fused_rms_norm
    doc: |
      RMSNorm of h = x + residual, over the last axis, times `weight`.

      With a residual it returns (y, h).
    dtypes:
      T: *floats
      R: [T, acc(T)]
      W: [T, acc(T)]
    args:
      x: T[*B, H]
      weight: W[H]
      residual: R[*B, H]
      epsilon: float = 1e-6
      unit_offset: bool = false
    output:
      y: T[*B, H]
      h: R[*B, H]
    describe:
      unit_offset: Multiply by 1 + weight, as Gemma does.
    optional: [weight, residual]
    absent: {weight: 1}
    keyword_only: [epsilon, unit_offset]
    when:
      h: present(residual)
    require:
      - epsilon >= 0
    compute: |
      h = x + residual
      inv_rms = rsqrt(mean(h * h) + epsilon)
      y = h * inv_rms * (1 + weight if unit_offset and present(weight) else weight)
    backward: auto

  - op: rms_norm_quantize
    doc: |
      RMSNorm of h = x + residual, times `weight`, quantised with a scale for each row.

      q * scale is about the normalised row. With a residual it returns (q, scale, h).
    dtypes:
      T: *floats
      R: [T, acc(T)]
      W: [T, acc(T)]
    args:
      x: T[*B, H]
      weight: W[H]
      residual: R[*B, H]
      epsilon: float = 1e-6
      dtype: dtype = float8_e4m3fn
    output:
      q: dtype[*B, H]
      scale: float32[*B]
      h: R[*B, H]
    describe:
      scale: The row's largest magnitude over the dtype's, or 1e-12 if that is more.
    optional: [residual]
    keyword_only: [epsilon, dtype]
    when:
      h: present(residual)
    require:
      - epsilon >= 0
      - dtype in (float8_e4m3fn, float8_e5m2, int8)
    compute: |
      h = x + residual
      weighted = h * weight
      inv_rms = rsqrt(mean(h * h) + epsilon)
      largest = max(abs(weighted)) * inv_rms if H > 0 else 0
      scale = maximum(largest / cast(inf, dtype), 1e-12)
      q = weighted * (inv_rms / scale)

  - op: adaptive_layer_norm
    doc: layer_norm(x) * (1 + scale) + shift, over the last axis.
    dtypes:
      T: *floats
      W: [T, acc(T)]
    args:
      x: T[*B, H]
      scale: W[~*B, H]
      shift: W[~*B, H]
      epsilon: float = 1e-6
    output:
      y: T[*B, H]
    keyword_only: [epsilon]
    require:
      - epsilon >= 0
    compute: |
      centred = x - mean(x)
      inv_std = rsqrt(mean(centred * centred) + epsilon)
      y = centred * inv_std * (1 + scale) + shift
    backward: auto

  - op: fused_swiglu
    doc: silu(gate) * up.
    dtypes:
      T: *floats
    args:
      gate: T[*B, H]
      up: T[*B, H]
    output:
      out: T[*B, H]
    compute: out = silu(gate) * up
    backward: auto

  - op: fused_geglu
    doc: gelu(gate) * up.
    dtypes:
      T: *floats
    args:
      gate: T[*B, H]
      up: T[*B, H]
      approximate: enum(none, tanh) = none
    output:
      out: T[*B, H]
    describe:
      approximate: "`none` is the exact GELU."
    keyword_only: [approximate]
    compute: out = (gelu_tanh(gate) if approximate == tanh else gelu(gate)) * up
    backward: auto

  - op: glu_with_gradients
    doc: |
      activation(gate) * up, and the gradients of `gate` and `up`, in one pass.
      With it, a gated MLP need not keep that product for its last layer's gradient.
    dtypes:
      T: *floats
    args:
      gate: T[*B, H]
      up: T[*B, H]
      cotangent: T[*B, H]
      activation: enum(silu, gelu, gelu_tanh) = silu
    output:
      out: T[*B, H]
      d_gate: T[*B, H]
      d_up: T[*B, H]
    describe:
      cotangent: The gradient of `out`.
    keyword_only: [activation]
    compute: |
      cubic = 0.0713548162726 * minimum(gate * gate, 1e4)
      logistic = sigmoid(gate if activation == silu else gate * (1.5957691216057 + cubic))
      bell = logistic * (1 - logistic) * (1 if activation == silu else 1.5957691216057 + 3 * cubic)
      share = (1 + erf(gate / sqrt(2))) / 2 if activation == gelu else logistic
      density = exp(-gate * gate / 2) / sqrt(2 * pi) if activation == gelu else bell
      out = gate * share * up
      d_gate = cotangent * up * (share + gate * density)
      d_up = cotangent * gate * share

  - op: scale_and_round
    doc: |
      x * factor, rounded once to `dtype`.
      With it, `linear_loss` turns its float32 sums into gradients.
    dtypes:
      T: *floats
    args:
      x: float32[*S]
      factor: T[()]
      dtype: dtype = bfloat16
    output:
      y: dtype[*S]
    keyword_only: [dtype]
    autocast: keep
    compute: y = x * factor

  - op: fused_glu
    doc: activation(gate) * up, where those are the two halves of x + bias.
    dtypes:
      T: *floats
    args:
      x: T[*B, W]
      bias: T[W]
      activation: enum(silu, gelu, gelu_tanh) = silu
    output:
      out: T[*B, W // 2]
    optional: [bias]
    keyword_only: [activation]
    require:
      - rule: W % 2 == 0
        means: an even width
    compute: |
      z = x + bias
      gate = z[:W // 2]
      smooth = gelu(gate) if activation == gelu else gelu_tanh(gate)
      out = (silu(gate) if activation == silu else smooth) * z[W // 2:]
    backward: auto

  - op: fused_bias_act
    doc: |
      act_method(x + bias).

      `swiglu` and `geglu` activate the first half of each row, and multiply it by the second.
    dtypes:
      T: *floats
    args:
      x: T[*B, W]
      bias: T[W]
      act_method: enum(none, relu, gelu, gelu_tanh, silu, swiglu, geglu) = gelu
    output:
      out: T[*B, W // 2 if gated else W]
    describe:
      act_method: "`gelu` and `geglu` take the exact GELU."
    optional: [bias]
    keyword_only: [act_method]
    let:
      gated: act_method in (swiglu, geglu)
    require:
      - rule: W % 2 == 0 or not gated
        means: an even width for a gated activation
    composite: kernels.ops.paddle_rows.bias_act

  - op: rotary_embedding
    doc: |
      x * cos + rot(x) * sin, where rot turns each pair of columns by a right angle.

      Columns past the tables' width are copied.
    dtypes:
      T: *floats
      C: [T, acc(T)]
    args:
      x: T[*B, D]
      cos: C[~*B, R]
      sin: C[~*B, R]
      interleaved: bool = false
    output:
      y: T[*B, D]
    describe:
      interleaved: Pair neighbours, and not column j with column j + R / 2.
    keyword_only: [interleaved]
    require:
      - rule: R % 2 == 0 and R <= D
        means: tables of an even width, no wider than `x`
    autocast: keep
    compute: |
      head = x[:R]
      neighbours = interleave(-head[1::2], head[::2])
      halves = concat(-head[R // 2:], head[:R // 2])
      y = concat(head * cos + (neighbours if interleaved else halves) * sin, x[R:])
    backward: auto

  - op: rotary_tables
    doc: The tables for `rotary_embedding`. Pair i turns by position * base ** (-2 * i / width).
    dtypes:
      I: &indices [int32, int64]
    args:
      positions: I[*B, 1]
      width: int
      base: float = 10000.0
      interleaved: bool = false
      dtype: dtype = float32
    output:
      cos: dtype[*B, width]
      sin: dtype[*B, width]
    keyword_only: [base, interleaved, dtype]
    require:
      - rule: width >= 0 and width % 2 == 0
        means: an even width
      - base > 0
      - dtype in (float16, bfloat16, float32, float64)
    compute: |
      pair = columns(width) // 2 if interleaved else columns(width) % (width // 2)
      angle = positions[0] * base ** (-2 * pair / width)
      cos = cos(angle)
      sin = sin(angle)

  - op: fused_rotary_position_embedding
    doc: |
      Rotates q, k and v, which are [batch, length, heads, D], or length first with `time_major`.

      It returns all three, with None for one that was not given.
    dtypes:
      T: *floats
      C: [T, acc(T)]
      I: *indices
    args:
      q: T[X, Y, H, D]
      k: T[X, Y, K, D]
      v: T[X, Y, V, D]
      sin: C[*P, D]
      cos: C[*P, D]
      position_ids: I[Y, X] if time_major else I[X, Y]
      use_neox_rotary_style: bool = true
      time_major: bool = false
      rotary_emb_base: float = 10000.0
    output:
      out_q: T[X, Y, H, D]
      out_k: T[X, Y, K, D]
      out_v: T[X, Y, V, D]
    describe:
      sin: "[length, D] or [1, length, 1, D]. Without tables, the angles come from the base."
      position_ids: "[batch, length]. It picks rows of the tables; one outside them gives NaN."
      use_neox_rotary_style: True pairs neighbours, as in Paddle. Hugging Face's Llama needs False.
    optional: [k, v, sin, cos, position_ids]
    when:
      out_k: present(k)
      out_v: present(v)
    returns: all
    require:
      - rule: D % 2 == 0
        means: heads of an even size
      - rule: present(sin) == present(cos)
        means: both `sin` and `cos`, or neither
      - rule: len(P) == 1 or (len(P) == 3 and P[0] == 1 and P[2] == 1)
        means: tables of shape [length, D] or [1, length, 1, D]
      - rule: present(position_ids) or prod(P) == (X if time_major else Y)
        means: a row of the tables for each position, or `position_ids`
      - rotary_emb_base > 0
    values:
      position_ids: 0 <= position_ids < (prod(P) if present(sin) else 100)
    autocast: keep
    composite: kernels.ops.paddle_rows.rotary

  - op: cross_entropy_rows
    doc: The cross entropy of each row, as in `cross_entropy` with no reduction.
    dtypes: &loss_dtypes
      T: *floats
      I: *indices
    args:
      logits: T[*B, V]
      target: I[*B]
      ignore_index: int = -100
      label_smoothing: float = 0.0
      softcap: float = null
      z_loss: float = 0.0
    output:
      loss: acc(T)[*B]
    describe: &loss_notes
      target: The class of each row. One out of range, if not ignored, makes its loss NaN.
      ignore_index: A target whose row has no loss and no gradient.
      label_smoothing: The share of the target that is spread evenly over all classes.
      softcap: Replaces the logits by softcap * tanh(logits / softcap).
      z_loss: Adds this times the square of the logsumexp.
    keyword_only: [ignore_index, label_smoothing, softcap, z_loss]
    require: &loss_rules
      - 0 <= label_smoothing <= 1
      - 0 < softcap < inf
    values: &classes
      target: 0 <= target < V or target == ignore_index
    autocast: keep
    compute: |
      scores = softcap * tanh(logits * (1 / softcap)) if present(softcap) else logits
      z = logsumexp(scores)
      hard = -log_softmax(scores)[target]
      soft = label_smoothing * (z - mean(scores)) if label_smoothing > 0 else 0
      penalty = z_loss * z * z if z_loss != 0 else 0
      loss = 0 if target == ignore_index else (1 - label_smoothing) * hard + soft + penalty
    backward: auto

  - op: reduce_losses
    doc: The sum of `losses`, or that over the number of targets that count, if any does.
    dtypes:
      T: [float32, float64]
      I: *indices
    args:
      losses: T[M]
      target: I[N]
      ignore_index: int = -100
      reduction: enum(mean, sum) = mean
    output:
      loss: T[]
    keyword_only: [ignore_index, reduction]
    autocast: keep
    compute: |
      count = maximum(sum(target != ignore_index), 1)
      loss = (0 + sum(losses)) / (count if reduction == mean else 1)
    backward: auto

  - op: cross_entropy
    doc: The cross entropy of logits, whose last axis is the classes, against each row's target.
    dtypes: *loss_dtypes
    args:
      logits: T[*B, V]
      target: I[*B]
      <<: &loss_options
        ignore_index: int = -100
        reduction: enum(mean, sum, none) = mean
        label_smoothing: float = 0.0
        softcap: float = null
        z_loss: float = 0.0
    output: &loss
      loss: acc(T)[*B] if reduction == none else acc(T)[]
    describe: &reduced_notes
      <<: *loss_notes
      reduction: "`mean` is over the targets that count, and is 0 if none does."
    keyword_only: &loss_keywords [ignore_index, reduction, label_smoothing, softcap, z_loss]
    require: *loss_rules
    values: *classes
    autocast: keep
    composite: kernels.ops.losses.cross_entropy

  - op: linear_cross_entropy
    doc: The cross entropy of x @ weight.T + bias. It holds only a few thousand rows of logits.
    dtypes: *loss_dtypes
    args:
      x: T[*B, E]
      weight: T[V, E]
      target: I[*B]
      bias: T[V]
      <<: *loss_options
    output: *loss
    describe: *reduced_notes
    optional: [bias]
    keyword_only: *loss_keywords
    require: *loss_rules
    values: *classes
    composite: kernels.ops.losses.linear_cross_entropy

  - op: fused_dropout_add
    doc: dropout(x) + y.
    dtypes:
      T: *floats
      R: [T, acc(T)]
    args:
      x: T[*B, H]
      y: R[*B, H]
      p: float = 0.5
      training: bool = true
    output:
      out: R[*B, H]
    describe:
      y: The residual.
      p: *rate
    require:
      - 0 <= p <= 1
    random: training and p > 0
    compute: out = dropout(x, p) + y
    backward: auto

  - op: scaled_dot_product_attention
    doc: |
      dropout(softmax(query @ key^T * scale + attn_mask)) @ value, with no matrix of scores stored.

      The leading axes, the last of which counts heads, broadcast. A query that sees no key gives
      zeros. In memory the output has its heads inside its rows, so joining them copies nothing.
    dtypes:
      T: *floats
      M: [bool, T, float32]
      Z: [T, float32]
    args:
      query: T[*Q, L, D]
      key: T[*K, S, D]
      value: T[*V, S, Dv]
      attn_mask: M[~*B, ~L, ~S]
      dropout_p: float = 0.0
      is_causal: bool = false
      scale: float = null
      enable_gqa: bool = false
      causal_align: enum(top_left, bottom_right) = top_left
      backend: enum(auto, hopper, flash, math) = auto
      deterministic: bool = false
      window: int[] = null
      softcap: float = null
      sinks: Z[H]
      return_lse: bool = false
    output:
      out: T[*B, L, Dv]
      lse: acc(T)[*B, L]
      row_max: acc(T)[*B, L]
      row_sum: acc(T)[*B, L]
    describe:
      attn_mask: True keeps, and a float is added to the scores. It may go with `is_causal`.
      dropout_p: The probability of dropping a weight. It always applies; pass 0 to evaluate.
      is_causal: Hide the keys after each query.
      scale: By default, 1 / sqrt(D).
      enable_gqa: Let neighbouring query heads share a head of `key` and `value`.
      causal_align: The corner of the scores that the diagonal meets, when L is not S.
      backend: &backend The GPU kernel. One that cannot serve the call raises and says why.
      deterministic: &deterministic Make the gradients repeat bit for bit. The output always does.
      window: &window With (left, right), query i sees keys i - left to i + right. -1 is no bound.
      softcap: &softcap Turn each scaled product s into softcap * tanh(s / softcap), before the masks.
      sinks: &sinks For each head, one more logit in each softmax, which has no value.
      lse: &lse The logarithm of each softmax's denominator, or -inf for a query that sees nothing.
      row_max: &row_max The largest score that each query sees.
      row_sum: &row_sum The sum of exp(score - row_max).
    optional: [attn_mask, sinks]
    intermediate: [row_max, row_sum]
    keyword_only:
      [scale, enable_gqa, causal_align, backend, deterministic, window, softcap, sinks, return_lse]
    when:
      lse: return_lse
    let:
      has_heads: min(len(Q), len(K), len(V)) > 0
      B: broadcast(Q, [*K[:-1], 1], [*V[:-1], 1]) if enable_gqa and has_heads else broadcast(Q, K, V)
    require:
      - 0 <= dropout_p <= 1
      - rule: enable_gqa or not has_heads or K[-1] in (1, Q[-1]) or Q[-1] == 1
        means: as many heads (axis -3) in `key` as in `query`, or `enable_gqa=True` to share them
      - rule: not (enable_gqa and has_heads) or K[-1] == V[-1]
        means: as many heads (axis -3) in `value` as in `key`
      - rule: not (enable_gqa and has_heads) or K[-1] == Q[-1] or K[-1] > 0 and Q[-1] % K[-1] == 0
        means: a number of heads (axis -3) in `key` that divides the number in `query`
      - &window_rule
        rule: len(window) == 2 and min(window[0], window[1]) >= -1
        means: a `window` of (left, right), each -1 or more
      - &softcap_rule 1e-30 <= softcap <= 1e30
      - rule: len(B) > 0 and H == B[-1]
        means: one of `sinks` for each head (axis -3)
    random: dropout_p > 0
    independent: [B = Q = K = V = H]
    kernel: &attention_kernels
      hopper: kernels.ops.attention.plan
      flash: kernels.ops.attention.plan
      math: kernels.ops.attention.plan
    reference: kernels.ops.attention.forward
    layout:
      out: [-2, -3, -1]
    flops: 2 * prod(B) * L * S * (D + Dv)
    backward: scaled_dot_product_attention_grad
    twin: kernels.ops.attention_twins.dense

  - op: varlen_attention
    doc: |
      Attention within each of several sequences, whose tokens lie end to end.

      Neighbouring heads of `query` may share one of `key` and `value`. Masks align bottom right.
      Tokens outside the offsets see nothing. On a GPU the host never reads the offsets, so invalid
      ones give NaN there, where on a CPU they raise.
    dtypes:
      T: *floats
      Z: [T, float32]
    args:
      query: T[L, H, D]
      key: T[S, G, D]
      value: T[S, G, Dv]
      cu_seqlens_q: int32[N]
      cu_seqlens_k: int32[N]
      max_seqlen_q: int
      max_seqlen_k: int
      dropout_p: float = 0.0
      is_causal: bool = false
      scale: float = null
      window: int[] = null
      softcap: float = null
      sinks: Z[H]
      return_lse: bool = false
      deterministic: bool = false
      backend: enum(auto, hopper, flash, math) = auto
    output:
      out: T[L, H, Dv]
      lse: acc(T)[H, L]
      row_max: acc(T)[H, L]
      row_sum: acc(T)[H, L]
    describe:
      cu_seqlens_q: Where each sequence's queries start, and then where the last one's end.
      cu_seqlens_k: The same for the keys.
      max_seqlen_q: A hint, which changes no result.
      max_seqlen_k: The same.
      scale: By default, 1 / sqrt(D).
      window: *window
      softcap: *softcap
      sinks: *sinks
      deterministic: *deterministic
      backend: *backend
      lse: *lse
      row_max: *row_max
      row_sum: *row_sum
    optional: [sinks]
    intermediate: [row_max, row_sum]
    keyword_only:
      [dropout_p, is_causal, scale, window, softcap, sinks, return_lse, deterministic, backend]
    when:
      lse: return_lse
    require:
      - 0 <= dropout_p <= 1
      - rule: N > 0
        means: at least one offset
      - rule: G == H or G > 0 and H % G == 0
        means: a number of heads in `key` that divides the number in `query`
      - *window_rule
      - *softcap_rule
    values:
      cu_seqlens_q: 0 <= cu_seqlens_q <= L
      cu_seqlens_k: 0 <= cu_seqlens_k <= S
    sorted: [cu_seqlens_q, cu_seqlens_k]
    random: dropout_p > 0
    independent: [H = G]
    kernel: *attention_kernels
    reference: kernels.ops.attention.varlen_forward
    backward: varlen_attention_grad
    twin: kernels.ops.attention_twins.packed

  - op: attention_keep_mask
    doc: |
      Which weights attention's dropout keeps, for some of its queries.

      The same random state gives the same mask as in attention, whose twins call this.
    args:
      heads: int32[N]
      rows: int32[N]
      first_keys: int32[N]
      queries: int
      keys: int
      dropout_p: float = 0.5
    output:
      keep: bool[N, keys]
    describe:
      heads: Each query's head, counted through the leading axes and then the packed sequences.
      rows: Its place in its sequence.
      first_keys: The column where that sequence's keys start. Nothing before it is kept.
      queries: How many the whole call has in each head.
    require:
      - 0 <= dropout_p <= 1
      - 0 <= queries < 2147483648
      - 0 <= keys < 2147483648
    values:
      heads: 0 <= heads < 1000
      rows: 0 <= rows < queries
      first_keys: 0 <= first_keys <= keys
    typical: {N: 16384, queries: 4096, keys: 4096}
    random: dropout_p > 0
    kernel: kernels.ops.keep_mask.plan
    reference: kernels.ops.keep_mask.reference

  - op: fc
    doc: |
      activation(input @ w + bias), with the axes of `input` from `in_num_col_dims` on taken as one.
    dtypes:
      T: *floats
    args:
      input: T[*X]
      w: T[K, N]
      bias: T[N]
      in_num_col_dims: int = 1
      activation_type: enum(none, relu, gelu, gelu_tanh, silu) = none
    output:
      out: T[*X[:in_num_col_dims], N]
    describe:
      in_num_col_dims: How many leading axes of `input` count rows.
      activation_type: &exact_gelu "`gelu` is the exact form."
    optional: [bias]
    let:
      K: prod(X[in_num_col_dims:])
    require:
      - 1 <= in_num_col_dims < input.ndim
    aliases:
      "": none
    composite: kernels.ops.products.fc

  - op: fused_gemm_epilogue
    doc: activation(x @ y + bias), where either matrix may be given transposed.
    dtypes:
      T: *floats
    args:
      x: T[*B, C]
      y: T[N, K] if trans_y else T[K, N]
      bias: T[N]
      trans_x: bool = false
      trans_y: bool = false
      activation: enum(none, relu, gelu, gelu_tanh, silu) = none
    output:
      out: T[C, N] if trans_x else T[*B, N]
    describe:
      activation: *exact_gelu
    optional: [bias]
    let:
      K: x.shape[0] if trans_x else C
      N: y.shape[0] if trans_y else y.shape[1]
    require:
      - rule: x.ndim == 2 or not trans_x
        means: a matrix as `x` when `trans_x` is set
      - y.ndim == 2
    composite: kernels.ops.products.gemm_epilogue

  - op: fused_feedforward
    doc: |
      A Transformer's feed-forward block, with its residual and its LayerNorm.

      x + dropout2(dropout1(activation(x @ linear1_weight + linear1_bias)) @ linear2_weight +
      linear2_bias). With `pre_layer_norm`, ln1 normalises the branch's input; without, ln2
      normalises the result.
    dtypes:
      T: *floats
      R: [T, acc(T)]
      W: [T, acc(T)]
    args:
      x: R[*B, E]
      linear1_weight: T[E, F]
      linear2_weight: T[F, E]
      linear1_bias: T[F]
      linear2_bias: T[E]
      ln1_scale: W[E]
      ln1_bias: W[E]
      ln2_scale: W[E]
      ln2_bias: W[E]
      dropout1_rate: float = 0.5
      dropout2_rate: float = 0.5
      activation: enum(none, relu, gelu, gelu_tanh, silu) = relu
      ln1_epsilon: float = 1e-5
      ln2_epsilon: float = 1e-5
      pre_layer_norm: bool = false
      training: bool = true
      mode: *mode
      add_residual: bool = true
      group: group = null
    output:
      out: R[*B, E]
    describe:
      activation: *exact_gelu
      add_residual: &no_residual If false, the branch alone is returned, or normalised.
      group: The ranks that the F hidden units are split over. See `opweld.shard`.
    optional: [linear1_bias, linear2_bias, ln1_scale, ln1_bias, ln2_scale, ln2_bias]
    keyword_only: [add_residual, group]
    require:
      - 0 <= dropout1_rate <= 1
      - 0 <= dropout2_rate <= 1
      - ln1_epsilon >= 0
      - ln2_epsilon >= 0
    random: training and (dropout1_rate > 0 or dropout2_rate > 0)
    aliases: *mode_aliases
    composite: kernels.ops.blocks.feedforward

  - op: fused_attention
    doc: |
      A Transformer's self-attention block, with its residual and its LayerNorm.

      x + dropout(attention(x @ qkv_weight + qkv_bias) @ linear_weight + linear_bias). With
      `pre_layer_norm`, pre_ln normalises the branch's input; without, ln normalises the result.
      With a cache it returns (out, cache_kv_out).
    dtypes:
      T: *floats
      R: [T, acc(T)]
      W: [T, acc(T)]
      M: [bool, T, float32]
    args:
      x: R[B, L, E]
      qkv_weight: T[E, 3 * H * D] if transpose_qkv_wb else T[3, H, D, E]
      linear_weight: T[H * D, E]
      pre_layer_norm: bool = false
      pre_ln_scale: W[E]
      pre_ln_bias: W[E]
      ln_scale: W[E]
      ln_bias: W[E]
      pre_ln_epsilon: float = 1e-5
      qkv_bias: T[3 * H * D] if transpose_qkv_wb else T[3, H, D]
      linear_bias: T[E]
      cache_kv: T[2, B, H, C, D]
      attn_mask: M[~B, ~H, ~L, ~S]
      dropout_rate: float = 0.5
      attn_dropout_rate: float = 0.5
      ln_epsilon: float = 1e-5
      training: bool = true
      mode: *mode
      add_residual: bool = true
      num_heads: int = -1
      transpose_qkv_wb: bool = false
      is_causal: bool = false
      group: group = null
      shared_mask: bool = null
    output:
      out: R[B, L, E]
      cache_kv_out: T[2, B, H, S, D]
    describe:
      cache_kv: The keys and values of earlier tokens. It may be empty.
      attn_mask: True keeps, and a float is added to the scores.
      dropout_rate: For the branch's result.
      attn_dropout_rate: For the attention weights.
      add_residual: *no_residual
      num_heads: The heads on this rank. Only `transpose_qkv_wb` reads it.
      is_causal: Hide the tokens after each one. The cached tokens come first.
      group: The ranks that the heads are split over. See `opweld.shard`.
      shared_mask: >-
        Whether every rank has the same `attn_mask`. A learned mask needs it when a rank has one
        head, since its shape then cannot tell. `opweld.shard` sets it.
      cache_kv_out: A new array, with this call's keys and values after the cached ones.
    optional: [pre_ln_scale, pre_ln_bias, ln_scale, ln_bias, qkv_bias, linear_bias, cache_kv, attn_mask]
    keyword_only: [add_residual, num_heads, transpose_qkv_wb, is_causal, group, shared_mask]
    when:
      cache_kv_out: present(cache_kv)
    let:
      H: num_heads if transpose_qkv_wb else qkv_weight.shape[1]
      D: qkv_weight.shape[1] // (3 * H) if transpose_qkv_wb else qkv_weight.shape[2]
      S: C + L if present(cache_kv) else L
    require:
      - 0 <= dropout_rate <= 1
      - 0 <= attn_dropout_rate <= 1
      - pre_ln_epsilon >= 0
      - ln_epsilon >= 0
      - rule: num_heads > 0 or not transpose_qkv_wb
        means: a positive `num_heads` when `transpose_qkv_wb` is set
      - rule: qkv_weight.ndim == (2 if transpose_qkv_wb else 4)
        means: a `qkv_weight` of [3, H, D, E], or of [E, 3 * H * D] when `transpose_qkv_wb` is set
      - rule: H > 0
        means: at least one head
      - rule: not transpose_qkv_wb or qkv_weight.shape[1] % (3 * num_heads) == 0
        means: a `qkv_weight` whose width is a multiple of 3 * `num_heads`
    random: training and (dropout_rate > 0 or attn_dropout_rate > 0)
    aliases:
      <<: *mode_aliases
      fused_multi_head_attention: fused_attention
    composite: kernels.ops.blocks.attention

  - op: append_kv
    doc: |
      Write new keys and values into their caches, in place.

      A cache is [B, M, G, D], or with a `block_table` it is [pages, size, G, D]. A position or a page
      that is out of range raises on a CPU. On a GPU, where the host never reads them, that token is
      not written.
    dtypes:
      T: *floats
    args:
      key_cache: T[P, M, G, D]
      value_cache: T[P, M, G, Dv]
      key: T[B, L, G, D]
      value: T[B, L, G, Dv]
      positions: int32[B]
      block_table: int32[B, N]
    output:
      key_cache_out: T[P, M, G, D]
      value_cache_out: T[P, M, G, Dv]
    describe:
      positions: The slot of each sequence's first new token.
      block_table: &block_table The pages of each sequence, in order.
    optional: [block_table]
    inplace: {key_cache: key_cache_out, value_cache: value_cache_out}
    let: &slots
      S: N * M if present(block_table) else M
    require:
      - &one_cache_each
        rule: present(block_table) or P == B
        means: a cache for each sequence, or a `block_table`
      - &page_size
        rule: not present(block_table) or M >= 16 and 1073741824 % M == 0
        means: pages whose size is a power of two from 16
    values:
      positions: 0 <= positions <= S - L
      block_table: 0 <= block_table < P
    distinct: [block_table]
    typical: {B: 16, L: 512, G: 8, D: 128, Dv: 128, P: 4096, M: 16, N: 256}
    kernel: kernels.ops.caches.append_plan
    reference: kernels.ops.caches.append_reference

  - op: paged_attention
    doc: |
      Attention of each sequence's newest tokens over its cached keys and values.

      The caches are those of `append_kv`, and their unused slots may hold anything. Masks align
      bottom right. A length or a page that is out of range raises on a CPU. On a GPU, where the host
      never reads them, that sequence's results are NaN.
    dtypes:
      T: *floats
      Z: [T, float32]
    args:
      query: T[B, L, H, D]
      key_cache: T[P, M, G, D]
      value_cache: T[P, M, G, Dv]
      lengths: int32[B]
      block_table: int32[B, N]
      is_causal: bool = true
      scale: float = null
      window: int[] = null
      softcap: float = null
      sinks: Z[H]
      return_lse: bool = false
      backend: enum(auto, flash, math) = auto
    output:
      out: T[B, L, H, Dv]
      lse: acc(T)[B, H, L]
    describe:
      lengths: &lengths How many keys each sequence has, with those of its new tokens.
      block_table: *block_table
      scale: By default, 1 / sqrt(D).
      window: *window
      softcap: *softcap
      sinks: *sinks
      backend: *backend
      lse: *lse
    optional: [block_table, sinks]
    keyword_only: [is_causal, scale, window, softcap, sinks, return_lse, backend]
    when:
      lse: return_lse
    let: *slots
    require:
      - *one_cache_each
      - *page_size
      - &cached_heads
        rule: G == H or G > 0 and H % G == 0
        means: a number of heads in the cache that divides the number in `query`
      - *window_rule
      - *softcap_rule
    values:
      lengths: 0 <= lengths <= S
      block_table: 0 <= block_table < P
    autocast: keep
    typical: {B: 16, L: 1, H: 32, G: 8, D: 128, Dv: 128, P: 4096, M: 16, N: 256}
    independent: [H = G]
    kernel: &cached_kernels
      flash: kernels.ops.cached_attention.plan
      math: kernels.ops.cached_attention.plan
    reference: kernels.ops.cached_attention.paged_reference

  - op: token_slots
    doc: |
      Where the tokens of one call to `fused_multi_transformer` go in its caches.

      What does not fit raises on a CPU. On a GPU its length is -1, and its `is_real` NaN.
    dtypes:
      T: *floats
    args:
      x: T[B, L, E]
      slots: int
      time_step: int32[1]
      seq_lens: int32[B]
    output:
      positions: int32[B]
      lengths: int32[B]
      is_real: float32[B, L]
    describe:
      x: Only its shape is read.
      slots: How many keys a sequence may have.
      is_real: 1 for a token that counts, and 0 for padding or in a row that is skipped.
    optional: [time_step, seq_lens]
    require:
      - L <= slots < 2147483648
    values:
      time_step: 0 <= time_step <= slots - L
      seq_lens: 0 <= seq_lens <= (slots - L if present(time_step) else L)
    autocast: keep
    typical: {slots: 4096}
    kernel: kernels.ops.caches.slots_plan
    reference: kernels.ops.caches.slots_reference

  - op: rotate_and_cache
    doc: |
      Split a layer's queries, keys and values, turn the first two, and write the last two into a cache.

      This is a step of `fused_multi_transformer`, which describes the rotary arguments. The tokens
      go into the slots from `positions` on, as far as those lie below `lengths` and in the cache.
    dtypes:
      S: *floats
      T: [S, float16, bfloat16]
      W: [S, float16, bfloat16, float32]
    args:
      qkv: S[B, L, P, N, D]
      key_heads: int
      bias: T[N, D]
      rotary_embs: W[2, ~B, 1, L, D]
      cache_kv: T[2, B, key_heads, M, D]
      positions: int32[B]
      lengths: int32[B]
      rotary_emb_dims: int = 0
      use_neox_rotary_style: bool = false
      return_kv: bool = true
    output:
      query: T[B, L, H, D]
      kv: T[2, B, key_heads, L, D]
      cache_kv_out: T[2, B, key_heads, M, D]
    describe:
      qkv: It is summed over its third axis, along which `decoder_partials` leaves its terms.
    optional: [bias, rotary_embs, cache_kv, positions, lengths]
    inplace: {cache_kv: cache_kv_out}
    keyword_only: [rotary_emb_dims, use_neox_rotary_style, return_kv]
    when:
      kv: return_kv
    returns: all
    let:
      H: N - 2 * key_heads
    require:
      - 0 <= 2 * key_heads <= N
      - P > 0
      - present(positions) == present(lengths)
      - &rotary_dims 0 <= rotary_emb_dims <= 2
      - &rotary_tables
        rule: rotary_emb_dims == 0 or present(rotary_embs) and rotary_embs.ndim == 5
        means: "`rotary_embs` of [2, B, 1, L, D] when `rotary_emb_dims` is not 0"
      - &rotary_width
        rule: rotary_emb_dims == 0 or D % (2 * rotary_emb_dims) == 0
        means: a head size that is a multiple of 2 * `rotary_emb_dims`
    values:
      positions: 0 <= positions <= (M if present(cache_kv) else 0)
      lengths: -1 <= lengths <= (M if present(cache_kv) else L)
    typical: {key_heads: 8, P: 1, M: 4096}
    kernel: kernels.ops.caches.rotate_plan
    reference: kernels.ops.caches.rotate_reference

  - op: decoder_attention
    doc: "`paged_attention` with a mask, over a cache in the layout of `fused_multi_transformer`."
    dtypes:
      T: *floats
      K: [bool, T, float32]
    args:
      query: T[B, L, H, D]
      cache_kv: T[2, B, G, M, D]
      lengths: int32[B]
      attn_mask: K[~B, ~H, ~L, S]
      is_causal: bool = true
      backend: enum(auto, flash, math) = auto
    output:
      out: T[B, L, H, D]
    describe:
      lengths: *lengths
      attn_mask: It has a column for each of those keys, and may have more.
      backend: *backend
    optional: [attn_mask]
    keyword_only: [is_causal, backend]
    require:
      - *cached_heads
    values:
      lengths: 0 <= lengths <= (min(M, S) if present(attn_mask) else M)
    autocast: keep
    typical: {B: 8, L: 1, H: 32, G: 8, D: 128, M: 4096, S: 4096}
    independent: [B, H = G]
    kernel: *cached_kernels
    reference: kernels.ops.cached_attention.decoder_reference

  - op: decoder_norm
    doc: |
      The norm of h = x + bias + residual, times `scale`, plus `shift`.

      This is a step of `fused_multi_transformer`. With `return_sum` it returns (y, h).
    dtypes:
      T: *floats
      W: [T, acc(T)]
    args:
      x: T[*B, E]
      residual: T[*B, E]
      bias: T[E]
      scale: W[E]
      shift: W[E]
      is_real: float32[*B]
      norm_type: enum(layernorm, rmsnorm, none) = layernorm
      epsilon: float = 1e-5
      return_sum: bool = false
    output:
      y: T[*B, E]
      h: T[*B, E]
    describe:
      is_real: &is_real It multiplies both results. Where it is 0 they are 0, whatever the inputs hold.
    optional: [residual, bias, scale, shift, is_real]
    absent: {scale: 1, is_real: 1}
    keyword_only: [norm_type, epsilon, return_sum]
    when:
      h: return_sum
    require:
      - epsilon >= 0
    autocast: keep
    compute: |
      total = x + bias + residual
      centred = total - mean(total) if norm_type == layernorm else total
      unit = total if norm_type == none else centred * rsqrt(mean(centred * centred) + epsilon)
      y = where(is_real == 0, 0, (unit * scale + shift) * is_real)
      h = where(is_real == 0, 0, total * is_real)

  - op: decoder_linear
    doc: |
      activation(x @ weight + bias) for a few tokens, at the speed of reading `weight`.

      This is a step of `fused_multi_transformer`. Each 32 tokens read the weights once more.
    dtypes:
      T: [float16, bfloat16]
    args:
      x: T[M, K]
      weight: T[R, C]
      bias: T[N]
      activation: enum(none, relu, gelu, gelu_tanh, silu) = none
      gated: bool = false
      transposed: bool = false
    output:
      out: T[M, N // 2 if gated else N]
    describe:
      weight: "[K, N], or [N, K] if `transposed`."
      gated: The first half of the columns is activated, and multiplied by the second.
    optional: [bias]
    keyword_only: [activation, gated, transposed]
    let:
      N: R if transposed else C
    require:
      - K == (C if transposed else R)
      - K % 8 == 0
      - N % (16 if gated else 8) == 0
    autocast: keep
    flops: 2 * M * K * N
    typical: {M: 1, K: 4096, R: 4096, C: 4096}
    kernel: kernels.ops.skinny_product.plan
    reference: kernels.ops.skinny_product.reference

  - op: decoder_partials
    doc: |
      Four terms whose sum is x @ weight, for a few tokens. Each takes a quarter of the depth.

      This is a step of `fused_multi_transformer`, whose next step adds them up. So a product
      with few columns fills the GPU, and needs no launch for the sum.
    dtypes:
      T: [float16, bfloat16]
    args:
      x: T[M, K]
      weight: T[R, C]
      transposed: bool = false
    output:
      partials: float32[M, 4, N]
    describe:
      weight: "[K, N], or [N, K] if `transposed`."
    keyword_only: [transposed]
    let:
      N: R if transposed else C
    require:
      - K == (C if transposed else R)
      - K % 8 == 0
      - N % 8 == 0
    autocast: keep
    flops: 2 * M * K * N
    typical: {M: 1, K: 4096, R: 4096, C: 4096}
    kernel: kernels.ops.skinny_product.plan
    reference: kernels.ops.skinny_product.partials_reference

  - op: decoder_norm_partials
    doc: |
      `decoder_norm` of the sum of what `decoder_partials` leaves, for a few tokens.

      This is a step of `fused_multi_transformer`. It returns (y, h).
    dtypes:
      T: [float16, bfloat16]
      W: [T, float32]
    args:
      residual: T[M, E]
      partials: float32[M, 4, E]
      bias: T[E]
      scale: W[E]
      shift: W[E]
      is_real: float32[M]
      norm_type: enum(layernorm, rmsnorm, none) = layernorm
      epsilon: float = 1e-5
    output:
      y: T[M, E]
      h: T[M, E]
    describe:
      is_real: *is_real
    optional: [bias, scale, shift, is_real]
    keyword_only: [norm_type, epsilon]
    require:
      - epsilon >= 0
      - E % 8 == 0
    autocast: keep
    typical: {M: 1, E: 4096}
    kernel: kernels.ops.partials_norm.plan
    reference: kernels.ops.partials_norm.reference

  - op: fused_multi_transformer
    doc: |
      A stack of Transformer layers, for inference. Each list has a tensor for each layer.

      With `pre_layer_norm`, h = x + attention(ln(x)) and y = h + ffn(ffn_ln(h)), with no final norm.
      Without, h = ln(x + attention(x)) and y = ffn_ln(h + ffn(h)). With caches it writes them in
      place, and returns (out, cache_kvs).
    dtypes:
      T: *floats
      W: [T, acc(T)]
      V: [T, acc(T)]
      R: [T, float32]
      K: [bool, T, float32]
    args:
      x: T[B, L, E]
      ln_scales: list(W[E])
      ln_biases: list(W[E])
      qkv_weights: list(T[*P, E] if trans_qkvw else T[E, *P])
      qkv_biases: list(T[*P])
      linear_weights: list(T[H * D, E])
      linear_biases: list(T[E])
      ffn_ln_scales: list(V[E])
      ffn_ln_biases: list(V[E])
      ffn1_weights: list(T[E, F])
      ffn1_biases: list(T[F])
      ffn2_weights: list(T[F // 2 if activation in (swiglu, geglu) else F, E])
      ffn2_biases: list(T[E])
      pre_layer_norm: bool = true
      epsilon: float = 1e-5
      cache_kvs: list(T[2, B, G, M, D])
      seq_lens: int32[B]
      rotary_embs: R[2, ~B, 1, L, D]
      time_step: int32[1]
      attn_mask: K[~B, ~H, ~L, S]
      is_causal: bool = true
      rotary_emb_dims: int = 0
      activation: enum(gelu, gelu_tanh, relu, silu, none, swiglu, geglu) = gelu
      trans_qkvw: bool = true
      norm_type: enum(layernorm, rmsnorm) = layernorm
      use_neox_rotary_style: bool = false
      gqa_group_size: int = -1
      group: group = null
    output:
      out: T[B, L, E]
      cache_kvs_out: list(T[2, B, G, M, D])
    describe:
      qkv_weights: The heads of the queries, then of the keys, then of the values.
      ffn1_weights: With a gated activation, the gate's half comes first.
      cache_kvs: The keys, and then the values. Unused slots may hold anything.
      seq_lens: >-
        Without `time_step`, how many tokens of each row are real; the others give zeros. With it,
        each row's own `time_step`, where 0 skips the row.
      rotary_embs: The cosines and then the sines, for this call's tokens.
      time_step: >-
        How many tokens are cached; the new ones go after them. Without it, the call fills the
        caches from slot 0.
      attn_mask: >-
        True keeps, and a float is added to the scores, on top of `is_causal`. It has a column for
        each key, and with `time_step` it may have more.
      rotary_emb_dims: 0 turns nothing, 1 turns each head whole, and 2 each half on its own.
      use_neox_rotary_style: Pair a head's halves, and not its neighbouring columns.
      gqa_group_size: If positive, the number of heads of keys and values on this rank.
      group: The ranks that the heads and the hidden units are split over. See `opweld.shard`.
    optional:
      [ln_biases, qkv_biases, linear_biases, ffn_ln_biases, ffn1_biases, ffn2_biases, cache_kvs,
       seq_lens, rotary_embs, time_step, attn_mask]
    inplace: {cache_kvs: cache_kvs_out}
    keyword_only:
      [cache_kvs, seq_lens, rotary_embs, time_step, attn_mask, is_causal, rotary_emb_dims,
       activation, trans_qkvw, norm_type, use_neox_rotary_style, gqa_group_size, group]
    let:
      D: qkv_weights.shape[-2 if trans_qkvw else -1]
      H: qkv_weights.shape[-3 if trans_qkvw else -2] - 2 * max(gqa_group_size, 0)
      G: gqa_group_size if gqa_group_size > 0 else H
      C: min(M, S if present(attn_mask) else M) if present(cache_kvs) else L
      P: (H + 2 * G, D) if gqa_group_size > 0 else (3, H, D)
    require:
      - epsilon >= 0
      - *rotary_dims
      - *rotary_tables
      - rule: qkv_weights.ndim == (3 if gqa_group_size > 0 else 4)
        means: "`qkv_weights` with 4 axes, or with 3 when `gqa_group_size` is positive"
      - rule: H > 0 and H % G == 0
        means: heads of queries, whose number `gqa_group_size` divides if it is positive
      - *rotary_width
      - rule: F % 2 == 0 or activation not in (swiglu, geglu)
        means: an even width in `ffn1_weights` for a gated activation
      - rule: present(cache_kvs) or not present(time_step)
        means: "`cache_kvs` with `time_step`"
      - rule: L <= M
        means: caches with a slot for each token
      - rule: S == L or S > L and present(time_step)
        means: an `attn_mask` with a column for each key
    values:
      time_step: 0 <= time_step <= C - L
      seq_lens: 0 <= seq_lens <= (C - L if present(time_step) else L)
    typical: {B: 16, L: 1, E: 2048, H: 32, D: 64, F: 8192, M: 1024, S: 1024}
    composite: kernels.ops.decoder.multi_transformer

  - op: fused_adamw
    doc: |
      One step of `torch.optim.AdamW` for a list of parameters, in place.

      It returns (params, exp_avgs, exp_avg_sqs). `step` and `lr` are tensors, so a schedule compiles
      nothing, and one CUDA graph serves every step.
    dtypes:
      T: *floats
      M: [T, acc(T)]
    args:
      params: list(T[*S])
      grads: list(T[*S])
      exp_avgs: list(M[*S])
      exp_avg_sqs: list(M[*S])
      step: float32[()]
      lr: float32[()]
      beta1: float = 0.9
      beta2: float = 0.999
      epsilon: float = 1e-8
      weight_decay: float = 1e-2
    output:
      params_out: list(T[*S])
      exp_avgs_out: list(M[*S])
      exp_avg_sqs_out: list(M[*S])
    describe:
      step: 1 for the first.
    inplace: {params: params_out, exp_avgs: exp_avgs_out, exp_avg_sqs: exp_avg_sqs_out}
    keyword_only: [beta1, beta2, epsilon, weight_decay]
    require:
      - 0 <= beta1 < 1
      - 0 <= beta2 < 1
      - epsilon >= 0
      - weight_decay >= 0
    values:
      exp_avg_sqs: 0 <= exp_avg_sqs <= 1
      step: 1 <= step <= 1000
      lr: 0 <= lr <= 1
    compute: |
      exp_avgs_out = beta1 * exp_avgs + (1 - beta1) * grads
      exp_avg_sqs_out = beta2 * exp_avg_sqs + (1 - beta2) * grads * grads
      # These are 1 - beta ** step, in a form that does not cancel when beta is near 1.
      correction1 = -expm1(step * log1p(beta1 - 1))
      correction2 = -expm1(step * log1p(beta2 - 1))
      denominator = sqrt(exp_avg_sqs_out) * rsqrt(correction2) + epsilon
      params_out = params * (1 - lr * weight_decay) - lr / correction1 * exp_avgs_out / denominator
