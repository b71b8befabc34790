// The functions of the formula language, on chunks and on single values alike.
// kernels/formula.py has their twins.
#pragma once

#include "opweld/column_sums.cuh"
#include "opweld/dropout.cuh"
#include "opweld/math.cuh"
#include "opweld/row.cuh"

namespace opweld {

template <class Tile>
struct Formula {
  using T = typename Tile::Element;
  using Acc = typename Tile::Acc;

  // The same value in every position of a chunk.
  static auto spread(Acc value) {
    return generate<Tile::kVector>([&](int) { return value; });
  }

#define OPWELD_UNARY(name, Type, result)                \
  static auto name(const auto& operand) {               \
    return map([](Type a) { return result; }, operand); \
  }
#define OPWELD_BINARY(name, Type, result)                           \
  static auto name(const auto& left, const auto& right) {           \
    return map([](Type a, Type b) { return result; }, left, right); \
  }
  OPWELD_UNARY(abs, Acc, ::fabs(a))
  OPWELD_UNARY(erf, Acc, ::erf(a))
  OPWELD_UNARY(exp, Acc, Math<T>::exp(a))
  OPWELD_UNARY(gelu, Acc, Gelu<T>::value(a))
  OPWELD_UNARY(log, Acc, ::log(a))
  OPWELD_UNARY(logical_not, bool, !a)
  OPWELD_UNARY(relu, Acc, Relu<T>::value(a))
  OPWELD_UNARY(rsqrt, Acc, ::rsqrt(a))
  OPWELD_UNARY(sigmoid, Acc, Math<T>::sigmoid(a))
  OPWELD_UNARY(silu, Acc, Silu<T>::value(a))
  OPWELD_UNARY(sqrt, Acc, ::sqrt(a))
  OPWELD_UNARY(tanh, Acc, ::tanh(a))
  OPWELD_BINARY(divide, Acc, Math<T>::kCoarse ? a * Math<T>::reciprocal(b) : a / b)
  OPWELD_BINARY(gelu_gradient, Acc, Gelu<T>::gradient(a, b))
  OPWELD_BINARY(logical_and, bool, a&& b)
  OPWELD_BINARY(logical_or, bool, a || b)
  OPWELD_BINARY(maximum, Acc, Max::combine(a, b))
  OPWELD_BINARY(minimum, Acc, -Max::combine(-a, -b))
  OPWELD_BINARY(pow, Acc, ::pow(a, b))
  OPWELD_BINARY(relu_gradient, Acc, Relu<T>::gradient(a, b))
  OPWELD_BINARY(silu_gradient, Acc, Silu<T>::gradient(a, b))
#undef OPWELD_UNARY
#undef OPWELD_BINARY
};

}  // namespace opweld
