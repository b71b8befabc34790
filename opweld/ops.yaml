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
    kernel: kernels.ops.softmax.forward
    reference: kernels.ops.softmax.reference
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
    kernel: kernels.ops.softmax.forward
    reference: kernels.ops.softmax.dropout_reference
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
    kernel: kernels.ops.softmax.forward
    reference: kernels.ops.softmax.tril_reference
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
    kernel: kernels.ops.pointwise.forward
    reference: kernels.ops.pointwise.activation_reference
    backward: fused_dropout_act_bias_grad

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
    kernel: kernels.ops.pointwise.forward
    reference: kernels.ops.pointwise.residual_reference
    backward: fused_residual_dropout_bias_grad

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
    kernel: kernels.ops.norm.forward
    reference: kernels.ops.norm.reference
    backward: fused_bias_dropout_residual_layer_norm_grad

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
      mean: acc(T)[*x.shape[:begin_norm_axis]]
      inv_std: acc(T)[*x.shape[:begin_norm_axis]]
    describe:
      y: The residual.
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
    autocast: keep  # The result may be the residual stream, and so may either input.
    kernel: kernels.ops.norm.skip_forward
    reference: kernels.ops.norm.skip_reference
    backward: skip_layernorm_grad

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
    output:
      y: T[*B, H]
      h: R[*B, H]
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
      - rule: enable_gqa or not has_heads or K[-1] in (1, Q[-1]) or Q[-1] == 1
        means: as many heads (axis -3) in `key` as in `query`, or `enable_gqa=True` to share them
      - rule: not (enable_gqa and has_heads) or K[-1] == V[-1]
        means: as many heads (axis -3) in `value` as in `key`
      - rule: not (enable_gqa and has_heads) or K[-1] == Q[-1] or K[-1] > 0 and Q[-1] % K[-1] == 0
        means: a number of heads (axis -3) in `key` that divides the number in `query`
    random: dropout_p > 0
    kernel:
      hopper: kernels.ops.attention.hopper.forward
      flash: kernels.ops.attention.flash.forward
      math: kernels.ops.attention.math.forward
    reference: kernels.ops.attention.reference.forward
    layout:
      out: [-2, -3, -1]
    flops: 2 * prod(B) * L * S * (D + Dv)
    backward: scaled_dot_product_attention_grad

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
