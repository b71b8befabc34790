# Made-up ops in Paddle's dialect.
- op : blend
  args : (Tensor x, Tensor y, Tensor gate, float lambda = 0.5f, int[] taps = {1,1},
    int64_t cap = (2 << 12) - 1, str layout = "A,B", DataType dtype = DataType::UNDEFINED)
  output : Tensor(out), Tensor (trace)
  optional : gate
  intermediate : trace
  inplace : (x -> out)
  infer_meta :
    func : BlendInferMeta
    param : [x, y, false]
  kernel :
    func : blend {dense, dense, dense -> dense, dense}
    data_type : dtype > x
  backward : blend_grad

- op : shards
  args : (Tensor[] parts, Scalar axis = 0, Place place = {})
  output : Tensor[](out){parts.size()}
  invoke : cut(parts, axis, 0.0f)

- op : nudge
  args : (Tensor x, Scalar step = 1, IntArray axes = {})
  output : Tensor
  infer_meta :
    func : NudgeInferMeta
  kernel :
    func : nudge
