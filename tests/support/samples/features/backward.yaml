format: 1
ops:
  - backward_op: affine_grad
    forward: affine
    doc: Gradients flow through both outputs.
    saves: [keep]
    grads: [x, bias]
    kernel: bodies.plan
    reference: bodies.affine_grad

  - backward_op: square_sum_grad
    forward: square_sum
    saves: [h or a]
    grads: {a: dh, b: dh}
    kernel: bodies.plan
    reference: bodies.square_sum_grad

  - backward_op: jitter_grad
    forward: jitter
    grads: {x: y_grad}
    kernel: bodies.plan
    reference: bodies.jitter_grad
