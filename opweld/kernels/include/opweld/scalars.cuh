// The functions of single values that every kind of formula may call.
#pragma once

#include "opweld/math.cuh"

namespace opweld {

inline float not_a_number() { return __int_as_float(0x7fffffff); }

// Python's `//` and `%`, except that a divisor of 0 gives 0.
template <class Int>
Int floor_remainder(Int a, Int b) {
  const Int remainder = b == 0 || b == -1 ? 0 : a % b;
  return remainder != 0 && (remainder ^ b) < 0 ? remainder + b : remainder;
}
template <class Int>
Int floor_quotient(Int a, Int b) {
  return b == 0 || b == -1 ? a * b : a / b - (a % b != 0 && (a ^ b) < 0);
}

inline int whole_below(int a) { return a; }
inline Index whole_below(Index a) { return a; }
inline auto whole_below(auto a) { return ::floor(a); }
inline int nearest_whole(int a) { return a; }
inline Index nearest_whole(Index a) { return a; }
inline auto nearest_whole(auto a) { return ::rint(a); }

}  // namespace opweld
