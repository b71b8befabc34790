// Conversion between the dtypes in memory and the three kinds of value: bools, integers of 64
// bits, and floats. It rounds to nearest even. An integer or an FP8 dtype stops at its ends.
#pragma once

#include "opweld/vec.cuh"

namespace opweld {

template <class T>
constexpr bool kIsInteger = kSame<T, signed char> || kSame<T, unsigned char> || kSame<T, short> ||
                            kSame<T, int> || kSame<T, Index>;
template <class T>
constexpr bool kIsFloat = !kIsInteger<T> && !kSame<T, bool>;

// What a kernel whose arithmetic is in Acc sees of an element of type T.
template <class T, class Acc>
using Widened = Choose<kSame<T, bool>, bool, Choose<kIsInteger<T>, Index, Acc>>;

inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Both FP8 formats are a float16 with fewer bits.
template <class T>
float float8_to_float(Word byte) {
  if constexpr (kSame<T, Float8E5M2>) {
    return half_to_float(byte << 8);
  } else {
    const Word magnitude = byte & 0x7f;
    return half_to_float((byte & 0x80) << 8 | (magnitude == 0x7f ? 0x7fff : magnitude << 7)) * 256;
  }
}

// For the cards that have no instruction for it.
template <class T>
Word round_to_float8(float value) {
  constexpr bool kE4M3 = kSame<T, Float8E4M3>;
  constexpr int kDropped = kE4M3 ? 20 : 21;  // Of float32's 23 bits of mantissa.
  constexpr int kBias = kE4M3 ? 7 : 15;
  constexpr float kLargest = kE4M3 ? 448 : 57344;
  constexpr float kSmallestNormal = kE4M3 ? 0x1p-6f : 0x1p-14f;
  constexpr float kSmallest = kE4M3 ? 0x1p-9f : 0x1p-16f;
  const float magnitude = fminf(fabsf(value), kLargest);
  const Word bits = __float_as_uint(magnitude) - ((127 - kBias) << 23);
  const Word normal = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const Word subnormal = __float2int_rn(magnitude / kSmallest);
  const Word sign = __float_as_uint(value) >> 24 & 0x80;
  return value != value ? 0x7f : sign | (magnitude < kSmallestNormal ? subnormal : normal);
}

// Two floats of one or two bytes each, side by side.
template <class T>
Word round_pair(float low, float high) {
  if constexpr (sizeof(T) == 2) {
    Word pair;
    if constexpr (kSame<T, Half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  } else {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    if constexpr (kSame<T, Float8E4M3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    return round_to_float8<T>(low) | round_to_float8<T>(high) << 8;
#endif
  }
}

// As an integer, a NaN is 0.
template <class T, class Value>
T round_to_integer(Value value) {
  if constexpr (kSame<T, bool>) {
    return value != 0;
  } else if constexpr (kSame<Value, float> && sizeof(T) <= 4) {
    return round_to_integer<T>(__float2int_rn(value));
  } else if constexpr (kIsFloat<Value>) {
    return value != value ? 0 : round_to_integer<T>(__double2ll_rn(value));
  } else if constexpr (kSame<Value, bool> || kSame<Value, T> || kSame<T, Index>) {
    return value;
  } else {
    constexpr bool kSigned = T(-1) < 0;
    constexpr int kLargest = (1ll << (8 * sizeof(T) - kSigned)) - 1;
    return max(Value(kSigned ? -kLargest - 1 : 0), min(value, Value(kLargest)));
  }
}

}  // namespace opweld
