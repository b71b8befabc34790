- backward_op : blend_grad
  forward : blend (Tensor x, Tensor y, Tensor gate, float lambda) -> Tensor(out), Tensor(trace)
  args : (Tensor x, Tensor y, Tensor trace, Tensor out_grad, float lambda)
  output : Tensor(x_grad), Tensor(y_grad)
  no_need_buffer : y
  infer_meta :
    func : BlendGradInferMeta
  kernel :
    func : blend_grad
    data_type : out_grad
