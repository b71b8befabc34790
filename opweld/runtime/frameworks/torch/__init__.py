"""torch tensors: eagerly, under autograd, and through the dispatcher."""
