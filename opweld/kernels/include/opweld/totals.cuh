// What a thread gathers along a row. Any number of them fill in one pass:
//
//   ExpSum<T> exponentials;
//   row.each([&](auto c) { exponentials.add(c.inside(), x(c)); });
//   row.combine(exponentials);
//
// After `combine`, every thread of the row has the whole row's result.
#pragma once

#include "opweld/math.cuh"
#include "opweld/tile.cuh"

namespace opweld {

// N sums, maxima or minima, which share their exchange between threads.
template <class Op, class T, int N>
struct Totals {
  Vec<T, N> values = generate<N>([](int) { return Op::template identity<T>(); });

  T operator[](int i) const { return values[i]; }

  void add(int i, const auto& inside, const auto& chunk) {
    values[i] = Op::combine(values[i], fold<Op>(where(inside, chunk, Op::template identity<T>())));
  }

  void combine(auto& reducer) { values = reducer.template reduce<Op>(values); }
};

// The two halves of a logsumexp, in one pass: the sum is scaled anew whenever the maximum grows.
// T is the dtype in memory.
template <class T>
struct ExpSum {
  using Acc = Accumulator<T>;
  static constexpr Acc kLargest = kSame<T, double> ? 0x1.fffffffffffffp1023 : 0x1.fffffep127;

  Acc shift = -kLargest;  // The maximum, kept finite so that no infinity is taken from another.
  Acc sum = 0;            // Of exp(value - shift).

  void add(const auto& inside, const auto& chunk) {
    const auto values = where(inside, chunk, Acc(-infinity()));
    move_to(fmin(fmax(fold<MaxOfNumbers>(values), shift), kLargest));
    sum += fold<Sum>(map([&](Acc value) { return Math<T>::exp(value - shift); }, values));
  }

  void combine(auto& reducer) {
    move_to(reducer.template reduce<Max>(Vec<Acc, 1>{shift})[0]);
    sum = reducer.template reduce<Sum>(Vec<Acc, 1>{sum})[0];
  }

 private:
  struct MaxOfNumbers {
    static Acc combine(Acc a, Acc b) { return fmax(a, b); }
  };

  void move_to(Acc larger) {
    sum *= Math<T>::exp(shift - larger);
    shift = larger;
  }
};

// The first column that holds the largest value, or a NaN. It is 0 for an empty row.
template <class T>
struct ArgMax {
  static constexpr Index kNone = kLargestIndex;

  T value = Max::identity<T>();
  Index column = kNone;

  template <class Tile>
  void add(const Chunk<Tile>& c, const auto& inside, const auto& chunk) {
#pragma unroll
    for (int i = 0; i < Tile::kVector; ++i) {
      const bool is_first = column == kNone;
      if (inside[i] && (is_first || (value == value && !(chunk[i] <= value)))) {
        value = chunk[i];
        column = c.column + i;
      }
    }
  }

  void combine(auto& reducer) {
    const T largest = reducer.template reduce<Max>(Vec<T, 1>{value})[0];
    const bool has_it = value == largest || value != value;
    column = reducer.template reduce<Min>(Vec<Index, 1>{has_it ? column : kNone})[0];
    column = column == kNone ? 0 : column;
  }
};

}  // namespace opweld
