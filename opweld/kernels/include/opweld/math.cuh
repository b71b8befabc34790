// Elementary functions and activations, each as exact as its storage type T can show.
//
// At memory speed a half-precision kernel has about 40 instructions for each element, and
// dropout takes 10. So those types use the hardware's approximate exp2 and reciprocal, which are
// good to about 2^-21.
#pragma once

#include "opweld/reduce.cuh"

namespace opweld {

inline float approximate_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

inline float approximate_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// c0 + c1 * t + c2 * t^2 + ...
template <class... Rest>
float polynomial(float t, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0;
  } else {
    return fmaf(polynomial(t, rest...), t, c0);
  }
}

template <class T>
struct Math {
  using Acc = Accumulator<T>;
  static constexpr bool kCoarse = sizeof(T) == 2;
  static constexpr double kLog2E = 1.4426950408889634;

  // exp(factor * x), where the factor is a constant.
  static Acc exp(Acc x, double factor = 1) {
    if constexpr (kCoarse) {
      return approximate_exp2(x * Acc(factor * kLog2E));
    } else {
      return ::exp(x * Acc(factor));
    }
  }

  static Acc reciprocal(Acc x) {
    if constexpr (kSame<T, double>) {
      return 1 / x;
    } else {
      return approximate_reciprocal(x);  // Within one unit in the last place.
    }
  }

  static Acc sigmoid(Acc x) { return reciprocal(1 + exp(x, -1)); }

  // The sigmoid and its slope, which as s * (1 - s) would lose its digits where s is near 1.
  static Vec<Acc, 2> sigmoid_and_slope(Acc x) {
    const Acc small = exp(fabs(x), -1);
    const Acc large_side = reciprocal(1 + small);
    const Acc small_side = small * large_side;
    return {x > 0 ? large_side : small_side, small_side * large_side};
  }

  // The standard normal's distribution function, given bell = exp(-x^2 / 2).
  //
  // The tail is bell * t * P(t) with t = 1 / (1 + c |x|). P and c are a minimax fit of the
  // *relative* error for |x| <= 14.5: 4.9e-5 with five terms, and 1.1e-7 with eight. The five are
  // exact where GELU's gradient cancels to zero, so that has a small relative error too.
  static Acc normal_cdf(Acc x, Acc bell) {
    if constexpr (kSame<T, double>) {
      return normcdf(x);
    } else {
      const float t = approximate_reciprocal(fmaf(fabsf(x), kCoarse ? 0.370625f : 0.30625f, 1));
      const float fit = kCoarse
                            ? polynomial(t, 0.147211894f, 0.157313064f, 0.0769740418f, 0.209428504f,
                                         -0.0909336433f)
                            : polynomial(t, 0.122145111f, 0.122849686f, 0.104598124f, 0.118046947f,
                                         -0.031823739f, 0.177813738f, -0.150125673f, 0.0364958598f);
      const float tail = bell * t * fit;
      return x > 0 ? 1 - tail : tail;
    }
  }
};

// Each activation has `value(x)`, and `gradient(x, dy)`.

template <class T>
struct Identity {
  using Acc = Accumulator<T>;

  static Acc value(Acc x) { return x; }
  static Acc gradient(Acc, Acc dy) { return dy; }
};

template <class T>
struct Relu {
  using Acc = Accumulator<T>;

  static Acc value(Acc x) { return x <= 0 ? 0 : x; }
  static Acc gradient(Acc x, Acc dy) { return x <= 0 ? 0 : dy; }
};

template <class T>
struct Gelu {
  using Acc = Accumulator<T>;
  static constexpr Acc kInverseRootTwoPi = 0.3989422804014327;

  // In half precision it is relu(x) - |x| * 2^P(|x|), where P is a minimax fit of log2 of the
  // normal's tail. For |x| <= 5.5 the relative error is 2.5e-4 for bfloat16 and 3.2e-6 for float16;
  // further out the absolute error is under 4e-11.
  static Acc value(Acc x) {
    if constexpr (Math<T>::kCoarse) {
      const float a = fminf(fabsf(x), 32);  // The tail is 0 long before; inf * 0 is not.
      const float log_tail =
          kSame<T, BFloat16>
              ? polynomial(a, -1.00035861f, -1.14626226f, -0.469679913f, -0.0445993717f,
                           0.00486981495f, -0.000233252405f)
              : polynomial(a, -0.999995471f, -1.15124679f, -0.458480603f, -0.0539377619f,
                           0.00849371957f, -0.000926020091f, 6.09031098e-05f, -1.79340518e-06f);
      return fmaf(-a, approximate_exp2(log_tail), Max::combine(x, 0.0f));
    } else {
      return x * Math<T>::normal_cdf(x, Math<T>::exp(x * x, -0.5));
    }
  }

  static Acc gradient(Acc x, Acc dy) {
    const Acc bell = Math<T>::exp(x * x, -0.5);
    return dy * (Math<T>::normal_cdf(x, bell) + x * kInverseRootTwoPi * bell);
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision in the negative tail.
template <class T>
struct GeluTanh {
  using Acc = Accumulator<T>;
  static constexpr Acc kLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
  static constexpr Acc kCubic = 1.5957691216057308 * 0.044715;
  static constexpr Acc kLargestSquare = 1e4;  // The gate is 0 or 1 long before; inf * 0 is not.

  static Acc value(Acc x) { return x * Math<T>::sigmoid(x * (kLinear + kCubic * (x * x))); }

  static Acc gradient(Acc x, Acc dy) {
    const Acc square = min(x * x, kLargestSquare);
    const auto gate = Math<T>::sigmoid_and_slope(x * (kLinear + kCubic * square));
    return dy * (gate[0] + x * gate[1] * (kLinear + 3 * kCubic * square));
  }
};

template <class T>
struct Silu {
  using Acc = Accumulator<T>;

  static Acc value(Acc x) { return x * Math<T>::sigmoid(x); }

  static Acc gradient(Acc x, Acc dy) {
    const auto gate = Math<T>::sigmoid_and_slope(x);
    return dy * (gate[0] + x * gate[1]);
  }
};

// The activation for a value of an op's enum(none, relu, gelu, gelu_tanh, silu).
template <class T, auto kKind, class Kind = decltype(kKind)>
using Activation = Choose<kKind == Kind::kRelu, Relu<T>,
                          Choose<kKind == Kind::kGelu, Gelu<T>,
                                 Choose<kKind == Kind::kGeluTanh, GeluTanh<T>,
                                        Choose<kKind == Kind::kSilu, Silu<T>, Identity<T>>>>>;

}  // namespace opweld
