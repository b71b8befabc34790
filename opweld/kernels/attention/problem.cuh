// One call, as every attention kernel sees it. problem.py beside this works out the arguments.
#pragma once

#include "opweld/scalars.cuh"
#include "opweld/split_tile.cuh"

namespace opweld::attention {

template <class Params>
struct VariantOf;
template <template <class> class Params, class Variant>
struct VariantOf<Params<Variant>> {
  using Type = Variant;
};

// What the plan compiled in.
template <class Params>
using Config = typename VariantOf<Params>::Type;

template <class Params>
using Element = typename decltype(Params::query)::Element;

constexpr float kLog2E = Math<float>::kLog2E;

// `count` steps of `bytes` further. Left to itself, the compiler spends four instructions on this.
template <class T>
T* advanced(T* pointer, int count, int bytes) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(count), "r"(bytes));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// One head's part of a tensor.
template <class T>
struct Matrix {
  T* data;
  Index row_stride;
  Index column_stride;

  T& operator()(int row, int column = 0) const {
    return data[row * row_stride + column * column_stride];
  }

  Matrix below(int rows) const { return {data + rows * row_stride, row_stride, column_stride}; }

  // For a TileCopy of the rows from `first` on. Its plan keeps a row's stride under 2^31 bytes.
  auto rows_from(int first) const {
    return [data = data, bytes = int(row_stride * sizeof(T)), first](int row, int column,
                                                                     int further) {
      T* const own = advanced(data + column, first + row, bytes);
      return further ? advanced(own, further, bytes) : own;
    };
  }
};

template <class Tensor, class Layout>
auto matrix(const Tensor& tensor, const Layout& layout, Word head) {
  return Matrix{tensor.data + layout.head.row_offset(head), layout.row, layout.column};
}

// The heads that read one matrix of an input, and so add to its gradient.
template <class Readers>
Word reader(const Readers& readers, Word matrix, Word member) {
  return readers.first.row_offset(matrix) + readers.others.row_offset(member);
}

template <class T, class Params>
T* scratch(const Params& p, Index offset) {
  return reinterpret_cast<T*>(static_cast<char*>(p.frame.scratch) + offset);
}

template <class T>
Accumulator<T> widen(const T& value) {
  if constexpr (sizeof(T) == 2) {
    return unpack(Packed<T, 1>{value.bits})[0];
  } else {
    return value;
  }
}

template <class T, class Acc>
T narrow(Acc value) {
  if constexpr (sizeof(T) == 2) {
    return {static_cast<unsigned short>(round_pair<T>(value, 0))};
  } else {
    return value;
  }
}

// A head, and which of its tiles by rank: rank 0 has the most work.
struct Work {
  Word head;
  int rank;
};

// Heads go in sections that fit in the L2 cache, and each section's tiles by rank, so that the
// last to start are short. Only the first section may lack some heads.
template <class Schedule>
Work scheduled(const Schedule& s, Word index) {
  if (index < Word(s.opening_tiles)) {
    return {s.opening.remainder(index), int(s.opening.quotient(index))};
  }
  index -= s.opening_tiles;
  const Word within = s.section_tiles.remainder(index);
  const Word first =
      Word(s.opening.value) + s.section_tiles.quotient(index) * Word(s.section.value);
  return {first + s.section.remainder(within), int(s.section.quotient(within))};
}

}  // namespace opweld::attention
