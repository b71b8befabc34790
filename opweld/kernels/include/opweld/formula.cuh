// What the kernel of a formula calls, beside the pointwise functions that are generated with it.
// kernels/formula.py is its twin.
#pragma once

#include "opweld/broadcast_sums.cuh"
#include "opweld/column_sums.cuh"
#include "opweld/dropout.cuh"
#include "opweld/row.cuh"
#include "opweld/scalars.cuh"

namespace opweld {

// Each of these takes chunks and single values alike.
template <class Tile>
struct Formula {
  using T = typename Tile::Element;
  using Acc = typename Tile::Acc;
  static constexpr int kVector = Tile::kVector;

  static Acc nan() { return not_a_number(); }

  // The same value in every position of a chunk.
  static auto spread(auto value) {
    return generate<kVector>([&](int) { return value; });
  }

  static auto to_float(const auto& x) {
    return map([](Index a) { return Acc(a); }, x);
  }

  static auto is_odd(const auto& x) {
    return map([](Index a) { return (a & 1) != 0; }, x);
  }

  // Rounds to the dtype `Stored`, and back.
  template <class Stored, class Result, class X>
  static auto cast(const X& x) {
    if constexpr (kLength<X> == 0) {
      return cast<Stored, Result>(Vec<X, 1>{x})[0];
    } else {
      return map([](auto a) { return Result(a); }, unpack(pack<Stored>(x)));
    }
  }

  // Half precision takes a reciprocal, which a whole row may share, and has no branch. One step of
  // correction keeps an exact quotient exact, as `floor` and a tie in rounding need.
  static auto divide(const auto& x, const auto& y) {
    const auto f = [](Acc a, Acc b) {
      if constexpr (Math<T>::kCoarse) {
        const Acc reciprocal = Math<T>::reciprocal(b);
        const Acc estimate = a * reciprocal;
        const Acc corrected = fmaf(fmaf(-estimate, b, a), reciprocal, estimate);
        return corrected == corrected ? corrected : estimate;
      } else {
        return a / b;
      }
    };
    return map(f, x, y);
  }

  // Each element's place in its chunk, and the place of a column, or one just past the chunk.
  static auto lanes() {
    return generate<kVector>([](int i) { return i; });
  }
  static int lane_of(const Chunk<Tile>& c, Index column) {
    return column < c.column ? -1 : int(min(DoubleWord(column) - c.column, DoubleWord(kVector)));
  }

  // Whether each element's column is below `bound`.
  static auto before(const Chunk<Tile>& c, Index bound) { return lanes() < lane_of(c, bound); }

  // Dropout of a value that is seen through a window.
  template <int kStep, int kRepeat>
  static auto drop(const auto& dropout, Index row, const Window<kStep, kRepeat>& window,
                   Chunk<Tile> c, const Vec<Acc, kVector>& values) {
    if constexpr (kStep == 1 && kRepeat == 1) {
      c.element = row * window.width + window.column(c.column);
      return dropout(c, values);
    } else {
      const auto f = [&](Index column, Acc a) {
        return dropout.at(row * window.width + column, a);
      };
      return map(f, window.columns(c), values);
    }
  }
};

}  // namespace opweld
