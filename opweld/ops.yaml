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
    kernel: kernels.softmax.forward
    reference: kernels.softmax.reference
    backward: fused_scale_mask_softmax_grad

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
    kernel: kernels.softmax.forward
    reference: kernels.softmax.dropout_reference
    backward: fused_scale_mask_softmax_dropout_grad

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
    kernel: kernels.softmax.forward
    reference: kernels.softmax.tril_reference
    backward: fused_scale_tril_softmax_mask_scale_grad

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
    kernel: kernels.pointwise.forward
    reference: kernels.pointwise.activation_reference
    backward: fused_dropout_act_bias_grad

  - op: fused_residual_dropout_bias
    doc: residual + dropout(x + bias).
    dtypes:
      T: *floats
    args:
      x: T[*B, H]
      residual: T[*B, H]
      bias: T[H]
      dropout_rate: float = 0.5
      training: bool = true
      mode: *mode
    output:
      out: T[*B, H]
    describe: *dropout_notes
    optional: [residual, bias]
    keyword_only: [dropout_rate, training, mode]
    require:
      - 0 <= dropout_rate <= 1
    random: training and dropout_rate > 0
    aliases: *mode_aliases
    kernel: kernels.pointwise.forward
    reference: kernels.pointwise.residual_reference
    backward: fused_residual_dropout_bias_grad

  - op: fused_bias_dropout_residual_layer_norm
    doc: LayerNorm of residual + dropout(x + bias), over the last axis.
    dtypes:
      T: *floats
      W: [T, acc(T)]
    args:
      x: T[*B, H]
      residual: T[*B, H]
      bias: T[H]
      ln_scale: W[H]
      ln_bias: W[H]
      dropout_rate: float = 0.5
      ln_epsilon: float = 1e-5
      training: bool = true
      mode: *mode
    output:
      y: T[*B, H]
      normalized: T[*B, H]
      inv_std: acc(T)[*B]
    describe: *dropout_notes
    optional: [bias, ln_scale, ln_bias]
    intermediate: [normalized, inv_std]
    require:
      - 0 <= dropout_rate <= 1
      - ln_epsilon >= 0
    random: training and dropout_rate > 0
    aliases: *mode_aliases
    kernel: kernels.norm.forward
    reference: kernels.norm.reference
    backward: fused_bias_dropout_residual_layer_norm_grad

  - op: skip_layernorm
    doc: |
      LayerNorm of x + y, over every axis from `begin_norm_axis` on.

      Without `y` it is a plain LayerNorm.
    dtypes:
      T: *floats
      W: [T, acc(T)]
    args:
      x: T[*X]
      y: T[*X]
      scale: W[H]
      bias: W[H]
      epsilon: float = 1e-5
      begin_norm_axis: int = -1
    output:
      out: T[*X]
      normalized: T[*X]
      mean: acc(T)[*x.shape[:begin_norm_axis]]
      inv_std: acc(T)[*x.shape[:begin_norm_axis]]
    describe:
      scale: Flat, however many axes are normalised.
    optional: [y, scale, bias]
    intermediate: [normalized, mean, inv_std]
    when:  # Without `y`, the gradient normalises `x` again, which saves writing a tensor.
      normalized: present(y)
      mean: not present(y)
    let:
      H: prod(x.shape[begin_norm_axis:])
    require:
      - -x.ndim <= begin_norm_axis < x.ndim
      - epsilon >= 0
    kernel: kernels.norm.skip_forward
    reference: kernels.norm.skip_reference
    backward: skip_layernorm_grad

  - op: fused_rms_norm
    doc: |
      RMSNorm of h = x + residual, over the last axis, times `weight`.

      With a residual it returns (y, h).
    dtypes:
      T: *floats
      W: [T, acc(T)]
    args:
      x: T[*B, H]
      weight: W[H]
      residual: T[*B, H]
      epsilon: float = 1e-6
    output:
      y: T[*B, H]
      h: T[*B, H]
    optional: [residual]
    keyword_only: [epsilon]
    when:
      h: present(residual)
    require:
      - epsilon >= 0
    compute: |
      h = x + residual
      inv_rms = rsqrt(mean(h * h) + epsilon)
      y = h * inv_rms * weight
    backward: auto

  - op: fused_swiglu
    doc: silu(gate) * up.
    <<: &gated
      dtypes:
        T: *floats
      args:
        gate: T[*B, H]
        up: T[*B, H]
      output:
        out: T[*B, H]
      backward: auto
    compute: out = silu(gate) * up

  - op: fused_geglu
    doc: gelu(gate) * up, with the exact GELU.
    <<: *gated
    compute: out = gelu(gate) * up

  - op: fused_dropout_add
    doc: dropout(x) + y.
    dtypes:
      T: *floats
    args:
      x: T[*B, H]
      y: T[*B, H]
      p: float = 0.5
      training: bool = true
    output:
      out: T[*B, H]
    describe:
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
      backend: enum(auto, flash, math) = auto
      deterministic: bool = false
    output:
      out: T[*B, L, Dv]
      row_max: acc(T)[*B, L]
      row_sum: acc(T)[*B, L]
    describe:
      attn_mask: True keeps, and a float is added to the scores. It may go with `is_causal`.
      dropout_p: The probability of dropping a weight. It always applies; pass 0 to evaluate.
      is_causal: Hide the keys after each query.
      scale: By default, 1 / sqrt(D).
      enable_gqa: Let neighbouring query heads share a head of `key` and `value`.
      causal_align: The corner of the scores that the causal diagonal meets, when L is not S.
      backend: The GPU kernel. One that cannot serve the call raises and says why.
      deterministic: Make the gradients repeat bit for bit. The output always does.
      row_max: The largest score that each query sees.
      row_sum: The sum of exp(score - row_max).
    optional: [attn_mask]
    intermediate: [row_max, row_sum]
    keyword_only: [scale, enable_gqa, causal_align, backend, deterministic]
    let:
      has_heads: min(len(Q), len(K), len(V)) > 0
      B: broadcast(Q, [*K[:-1], 1], [*V[:-1], 1]) if enable_gqa and has_heads else broadcast(Q, K, V)
    require:
      - 0 <= dropout_p <= 1
      - enable_gqa or not has_heads or K[-1] in (1, Q[-1]) or Q[-1] == 1
      - not (enable_gqa and has_heads) or K[-1] == V[-1]
      - not (enable_gqa and has_heads) or K[-1] == Q[-1] or Q[-1] % K[-1] == 0
    random: dropout_p > 0
    kernel:
      flash: kernels.attention.flash.forward
      math: kernels.attention.math.forward
    reference: kernels.attention.reference.forward
    layout:
      out: [-2, -3, -1]
    backward: scaled_dot_product_attention_grad
