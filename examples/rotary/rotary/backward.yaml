format: 1
ops:
  - backward_op: rotary_embedding_grad
    forward: rotary_embedding
    saves: [cos, sin]
    grads: [x]
    kernel: rope.plan
    reference: rope.reference_grad
