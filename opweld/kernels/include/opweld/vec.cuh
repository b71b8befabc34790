// A few values in one thread's registers, with elementwise arithmetic. A scalar operand stands
// for itself in every position.
#pragma once

#include "opweld/abi.cuh"

namespace opweld {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct ChooseType {
  using Type = A;
};
template <class A, class B>
struct ChooseType<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using Choose = typename ChooseType<kFirst, A, B>::Type;

// The type that arithmetic on T is done in.
template <class T>
using Accumulator = Choose<kSame<T, double>, double, float>;

template <class T, int N>
struct Vec {
  T values[N];

  T& operator[](int i) { return values[i]; }
  const T& operator[](int i) const { return values[i]; }
};

template <class T>
constexpr int kLength = 0;
template <class T, int N>
constexpr int kLength<Vec<T, N>> = N;

template <class T>
auto element(const T& operand, int i) {
  if constexpr (kLength<T> > 0) {
    return operand[i];
  } else {
    return operand;
  }
}

// The vector {f(0), ..., f(N - 1)}.
template <int N, class F>
auto generate(F f) {
  Vec<decltype(f(0)), N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    result[i] = f(i);
  }
  return result;
}

// Calls f<0>(), ..., f<N - 1>().
template <int N, class F>
void for_each_constant(F f) {
  if constexpr (N > 0) {
    for_each_constant<N - 1>(f);
    f.template operator()<N - 1>();
  }
}

template <int kPosition>
auto pick(const auto& first, const auto&... rest) {
  if constexpr (kPosition == 0) {
    return first;
  } else {
    return pick<kPosition - 1>(rest...);
  }
}

// Applies f to each position of the operands.
template <class F, class... Operands>
auto map(F f, const Operands&... operands) {
  constexpr int kCount = (kLength<Operands> | ...);
  if constexpr (kCount == 0) {
    return f(operands...);
  } else {
    return generate<kCount>([&](int i) { return f(element(operands, i)...); });
  }
}

#define OPWELD_ELEMENTWISE(op)                                             \
  template <class A, class B>                                              \
    requires(kLength<A> > 0 || kLength<B> > 0)                             \
  auto operator op(const A& a, const B& b) {                               \
    return map([](auto left, auto right) { return left op right; }, a, b); \
  }
OPWELD_ELEMENTWISE(+)
OPWELD_ELEMENTWISE(-)
OPWELD_ELEMENTWISE(*)
OPWELD_ELEMENTWISE(/)
OPWELD_ELEMENTWISE(<)
OPWELD_ELEMENTWISE(<=)
OPWELD_ELEMENTWISE(>)
OPWELD_ELEMENTWISE(>=)
OPWELD_ELEMENTWISE(==)
OPWELD_ELEMENTWISE(!=)
#undef OPWELD_ELEMENTWISE

template <class T, int N>
Vec<T, N> operator-(const Vec<T, N>& v) {
  return map([](T value) { return -value; }, v);
}

// A selection, not arithmetic: a NaN on the side that is not chosen goes no further.
template <class Condition, class A, class B>
auto where(const Condition& condition, const A& a, const B& b) {
  return map([](bool choose, auto yes, auto no) { return choose ? yes : no; }, condition, a, b);
}

}  // namespace opweld
