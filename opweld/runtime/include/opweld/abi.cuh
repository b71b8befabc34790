// The members of a generated parameter struct. runtime/cuda/parameters.py packs them.
// Nothing here includes a toolkit header, so NVRTC alone compiles a kernel, and quickly.
#pragma once

namespace opweld {

using Index = long long;
using Word = unsigned int;
using DoubleWord = unsigned long long;

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

struct Float8E4M3 {
  unsigned char bits;
};

struct Float8E5M2 {
  unsigned char bits;
};

template <class T>
struct Optional {
  T value;
  Index present;
};

// A size that divides by a multiplication and a shift.
struct Size {
  Index value;
  DoubleWord multiplier;
  Index shift;

  // For 0 <= n < 2^63. A Word costs half the multiplications of an Index.
  template <class Int>
  Int quotient(Int n) const {
    return multiplier ? static_cast<Int>(__umul64hi(n, multiplier) >> static_cast<int>(shift)) : n;
  }
  template <class Int>
  Int remainder(Int n) const {
    return n - quotient(n) * static_cast<Int>(value);
  }
};

enum class Access {
  kAligned,  // Whole vectors.
  kShifted,  // Neighbouring elements that straddle vectors: each is spliced from two.
  kStrided,  // One element at a time.
};

// An input, as a matrix whose rows are indexed by up to four strided axes.
struct RowLayout {
  static constexpr int kMaxInnerAxes = 3;

  Index reach;  // One past the furthest element.
  Index column_stride;
  Index outer_stride;
  Index inner_axes;
  struct {
    Size size;
    Index stride;
  } inner[kMaxInnerAxes];  // Innermost first.

  template <class Int>
  Index row_offset(Int row) const {
    Index offset = 0;
#pragma unroll
    for (int axis = 0; axis < kMaxInnerAxes; ++axis) {
      if (axis >= static_cast<int>(inner_axes)) {
        break;
      }
      const Int outer = inner[axis].size.quotient(row);
      offset += (row - outer * static_cast<Int>(inner[axis].size.value)) * inner[axis].stride;
      row = outer;
    }
    return offset + row * outer_stride;
  }
};

template <class T, Access kAccess_, bool kFlat_>
struct Input {
  using Element = T;
  static constexpr bool kPresent = true;
  static constexpr Access kAccess = kAccess_;
  static constexpr bool kFlat = kFlat_;  // No inner axes.

  const T* data;
  RowLayout layout;

  template <class Int>
  const T* row(Int index) const {
    return data + (kFlat ? index * layout.outer_stride : layout.row_offset(index));
  }
};

struct NoInput {
  static constexpr bool kPresent = false;

  const void* data;
  RowLayout layout;
};

// Outputs are contiguous, and aligned to 16 bytes or more.
template <class T>
struct Output {
  using Element = T;
  static constexpr bool kPresent = true;

  T* data;
};

// An output that is absent, or that this call does not want.
struct NoOutput {
  static constexpr bool kPresent = false;

  void* data;
};

// A list of contiguous tensors. `T` is const for an input.
template <class T, int kCapacity>
struct List {
  using Element = T;
  static constexpr bool kPresent = true;

  struct Entry {
    T* data;
    Index size;  // In elements.
  };

  Index count;
  Entry entries[kCapacity];

  const Entry& operator[](int position) const { return entries[position]; }
};

struct NoList {
  static constexpr bool kPresent = false;

  Index count;
};

template <class Tensor>
constexpr bool kPresent = Tensor::kPresent;

// The random state comes by value, or from device memory when a CUDA graph must change it.
struct RandomState {
  DoubleWord seed;
  DoubleWord offset;
  const DoubleWord* on_device;  // {seed, offset}, or null.
};

// A descriptor for the tensor memory accelerator, as the driver encodes it.
struct alignas(64) TensorMap {
  DoubleWord opaque[16];
};

// What the launch plan decided.
struct Frame {
  void* scratch;
  Index rows;
  Index width;
  Index blocks;  // Of the plan's first launch.
  Index scratch_bytes;
  Word first_block;  // These two are for a launch that many positions of some lists share.
  Word own_blocks;

#ifdef OPWELD_TABLE
  Word block() const { return blockIdx.x - first_block; }
  Word grid() const { return own_blocks; }
#else
  Word block() const { return blockIdx.x; }
  Word grid() const { return gridDim.x; }
#endif
};

}  // namespace opweld
