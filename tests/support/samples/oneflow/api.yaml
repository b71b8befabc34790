# Made-up functions in OneFlow's dialect.
- name: "smear"
  signature: 'Tensor (Tensor in, Tensor weight=None, Int32List[2] reach=1, *, Double eps=1e-05, String order="AB(C)", DataType dtype=kInt64, Generator generator=None) => Smear'
  bind_python: True

- name: "smear_grad"
  signature: "TensorTuple (Tensor dy, Tensor x, Bool exact=False) => SmearGrad"

- name: "peak"
  signature:
    [
      "TensorTuple[values, places] (Tensor x, Int32 dim, Bool keep=False) => Peak",
      "Tensor (Tensor x, Scalar floor) => ScalarPeak",
    ]
  bind_python: true

- name: "park"
  signature: "Void (Tensor x, Device device=None) => Park"
  bind_python: true
