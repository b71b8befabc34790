# yaml-language-server: $schema=../schema/opweld.schema.json
# The gradients of the ops in ops.yaml. After an edit, run `opweld gen`.
format: 1
ops:
  - backward_op: fused_scale_mask_softmax_grad
    forward: fused_scale_mask_softmax
    saves: [mask, y]
    grads: [x]
    kernel: kernels.ops.softmax.backward
    reference: kernels.ops.softmax.reference_grad

  - backward_op: fused_scale_mask_softmax_dropout_grad
    forward: fused_scale_mask_softmax_dropout
    saves: [mask, softmax_y]
    grads: [x]
    kernel: kernels.ops.softmax.backward
    reference: kernels.ops.softmax.dropout_reference_grad

  - backward_op: fused_scale_tril_softmax_mask_scale_grad
    forward: fused_scale_tril_softmax_mask_scale
    saves: [softmax_y]
    grads: [a]
    kernel: kernels.ops.softmax.backward
    reference: kernels.ops.softmax.tril_reference_grad

  - backward_op: fused_dropout_act_bias_grad
    forward: fused_dropout_act_bias
    saves: [x, bias]
    grads: [x, bias]
    kernel: kernels.ops.pointwise.backward
    reference: kernels.ops.pointwise.activation_reference_grad

  - backward_op: fused_bias_dropout_residual_layer_norm_grad
    forward: fused_bias_dropout_residual_layer_norm
    saves: [normalized, inv_std, ln_scale]
    grads: [x, residual, bias, ln_scale, ln_bias]
    kernel: kernels.ops.norm.backward
    reference: kernels.ops.norm.reference_grad

  - backward_op: skip_layernorm_grad
    forward: skip_layernorm
    saves: [normalized or x, mean, inv_std, scale]
    grads: {x: sum_grad, y: y_grad or sum_grad, scale: scale_grad, bias: bias_grad}
    kernel: kernels.ops.norm.skip_backward
    reference: kernels.ops.norm.skip_reference_grad

  - backward_op: scaled_dot_product_attention_grad
    forward: scaled_dot_product_attention
    saves: [query, key, value, attn_mask, sinks, out, row_max, row_sum]
    grads: [query, key, value, attn_mask, sinks]
    kernel: &attention_kernels
      hopper: kernels.ops.attention.plan
      flash: kernels.ops.attention.plan
      math: kernels.ops.attention.plan
    reference: kernels.ops.attention.backward
    layout:
      query_grad: &heads_inside_rows [-2, -3, -1]
      key_grad: *heads_inside_rows
      value_grad: *heads_inside_rows
    flops: 2 * prod(B) * L * S * (3 * D + 2 * Dv)

  - backward_op: varlen_attention_grad
    forward: varlen_attention
    saves: [query, key, value, cu_seqlens_q, cu_seqlens_k, sinks, out, row_max, row_sum]
    grads: [query, key, value, sinks]
    kernel: *attention_kernels
    reference: kernels.ops.attention.varlen_backward
