// Rows of several widths: reading an input at other columns than a thread's own, and storing part
// of an output's row. kernels/parts.py plans for these.
//
// It shortens the chunks until every part starts and ends between two of them, so no row is ragged.
#pragma once

#include "opweld/tile.cuh"

namespace opweld {

template <class Tensor>
struct InputRow {
  const Tensor& tensor;
  const void* start = nullptr;
};

// At a thread's column j, it shows column offset + kStep * floor((j + shift) / kRepeat) of a row
// that is `width` wide. Outside that row it shows zeros. kStep and kRepeat are powers of two.
template <int kStep = 1, int kRepeat = 1>
struct Window {
  Index width = 0;
  Index offset = 0;
  Index shift = 0;

  Index column(Index j) const { return offset + kStep * ((j + shift) >> bit_of(kRepeat)); }

  template <class Tile>
  Vec<Index, Tile::kVector> columns(const Chunk<Tile>& c) const {
    return generate<Tile::kVector>([&](int i) { return column(c.column + i); });
  }

  bool holds(Index column) const { return DoubleWord(column) < DoubleWord(width); }

  // An aligned input is read a run at a time: the whole steps that a chunk's columns lie in.
  template <class Tile, class Tensor, class T>
  auto read(const Tensor& tensor, const T* start, const Chunk<Tile>& c) const {
    if constexpr (Tensor::kAccess == Access::kAligned) {
      constexpr int kRun = kStep * (Tile::kVector > kRepeat ? Tile::kVector / kRepeat : 1);
      const Index first = column(c.column) - phase();
      return holds(first) ? load_aligned<kRun, Reuse::kIfNeeded>(start + first) : Packed<T, kRun>{};
    } else {
      return generate<Tile::kVector>([&](int i) {
        const Index at = column(c.column + i);
        const T* address = start + at * tensor.layout.column_stride;
        return holds(at) ? load_aligned<1, Reuse::kIfNeeded>(address) : Packed<T, 1>{};
      });
    }
  }

  // The values in what `read` gave.
  template <int kVector, class T, int kRun>
  auto values(const Packed<T, kRun>& raw) const {
    const auto run = unpack(raw);
    return generate<kVector>([&](int i) {
      auto value = run[i / kRepeat * kStep];
#pragma unroll
      for (int k = 1; k < kStep; ++k) {  // Registers cannot be indexed.
        value = phase() == k ? run[i / kRepeat * kStep + k] : value;
      }
      return value;
    });
  }
  template <int kVector, class T>
  auto values(const Vec<Packed<T, 1>, kVector>& raw) const {
    return generate<kVector>([&](int i) { return unpack(raw[i])[0]; });
  }

 private:
  static constexpr int bit_of(int power) { return power > 1 ? 1 + bit_of(power / 2) : 0; }
  int phase() const { return offset & (kStep - 1); }
};

// Columns [offset, offset + width) of an output whose rows are `pitch` wide.
template <class T>
struct Part {
  using Element = T;
  static constexpr bool kPresent = true;

  T* data;  // Its first column, in the first row.
  Index pitch;
  Index width;

  template <class Tile>
  void store(Index row, const Chunk<Tile>& c, const auto& values) const {
    if (c.column < width) {
      store_aligned(data + row * pitch + c.column, pack<T>(values));
    }
  }
};

template <class T>
Part<T> part(const Output<T>& output, Index pitch, Index offset, Index width) {
  return {output.data + offset, pitch, width};
}
inline NoOutput part(const NoOutput& output, Index, Index, Index) { return output; }

// An output of that width as a part of itself, or a part as it is.
template <class T>
Part<T> as_part(const Output<T>& output, Index width) {
  return part(output, width, 0, width);
}
template <class T>
Part<T> as_part(const Part<T>& part, Index) {
  return part;
}

}  // namespace opweld
