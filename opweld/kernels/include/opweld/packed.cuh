// Neighbouring elements as memory holds them: loads, stores, and conversion to and from the
// arithmetic type. Values stay packed until they are used, so a load in flight costs few registers.
#pragma once

#include "opweld/convert.cuh"

namespace opweld {

constexpr int kVectorBytes = 16;

template <class T, int N>
struct Packed {
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr int kGranule = kBytes < kVectorBytes ? kBytes : kVectorBytes;  // One access.
  static constexpr int kGranuleWords = (kGranule + 3) / 4;

  Word words[kWords];
};

// Conversion

template <class T, int N>
auto unpack(const Packed<T, N>& packed) {
  return generate<N>([&](int i) {
    const Word word = packed.words[i * sizeof(T) / 4];
    const int bit = i * sizeof(T) % 4 * 8;
    if constexpr (kSame<T, bool>) {
      return (word & (0xffu << bit)) != 0;
    } else if constexpr (kSame<T, Index>) {
      return Index(DoubleWord(packed.words[2 * i + 1]) << 32 | word);
    } else if constexpr (kIsInteger<T>) {
      return T(word >> bit);
    } else if constexpr (sizeof(T) == 1) {
      return float8_to_float<T>(word >> bit & 0xff);
    } else if constexpr (kSame<T, Half>) {
      return half_to_float(word >> bit);
    } else if constexpr (kSame<T, BFloat16>) {
      return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
    } else if constexpr (kSame<T, float>) {
      return __uint_as_float(word);
    } else {
      return __hiloint2double(packed.words[2 * i + 1], word);
    }
  });
}

template <class T, class Value, int N>
Packed<T, N> pack(const Vec<Value, N>& values) {
  Packed<T, N> packed;
#pragma unroll
  for (int w = 0; w < packed.kWords; ++w) {
    const auto at = [&](int i) { return values[(4 * w / sizeof(T) + i) % N]; };
    if constexpr (kSame<T, Index>) {
      packed.words[w] = DoubleWord(round_to_integer<T>(at(0))) >> (w % 2 * 32);
    } else if constexpr (!kIsFloat<T>) {
      constexpr int kBits = 8 * sizeof(T);
      packed.words[w] = 0;
#pragma unroll
      for (int i = 0; i < 32 / kBits; ++i) {
        packed.words[w] |= (Word(round_to_integer<T>(at(i))) & ~0u >> (32 - kBits)) << (i * kBits);
      }
    } else if constexpr (sizeof(T) == 1) {
      packed.words[w] = round_pair<T>(at(0), at(1)) | round_pair<T>(at(2), at(3)) << 16;
    } else if constexpr (sizeof(T) == 2) {
      packed.words[w] = round_pair<T>(at(0), at(1));
    } else if constexpr (kSame<T, float>) {
      packed.words[w] = __float_as_uint(at(0));
    } else {
      packed.words[w] = w % 2 ? __double2hiint(at(0)) : __double2loint(at(0));
    }
  }
  return packed;
}

// Memory

enum class Reuse {
  kOnce,      // Read once: keep it out of L1, where the weights live. It is first to leave L2.
  kAgain,     // The same, but L2 should keep it for a later pass.
  kAtEnds,    // Read once, but the same thread's next load shares a sector with it.
  kOften,     // Read by many rows.
  kIfNeeded,  // It may overlap another load, or go unused: the compiler may merge it or drop it.
};

#ifdef OPWELD_IN_PLACE
constexpr bool kInputsAreConstant = false;
#else
constexpr bool kInputsAreConstant = true;
#endif

// Policies for the L2 cache. What is first to leave it pushes nothing else out.
inline DoubleWord evict_first() {
  DoubleWord policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
inline DoubleWord evict_normal() {
  DoubleWord policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// The assembler is free to move a read-only load anywhere, which suits only what is cached.
template <Reuse kReuse, class T>
T load(const T* address) {
  return kReuse >= Reuse::kOften && kInputsAreConstant ? __ldg(address) : __ldca(address);
}

template <int kBytes, Reuse kReuse>
void load_granule(const void* address, Word* words) {
  if constexpr (kBytes == 16 && kReuse == Reuse::kOnce) {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  } else if constexpr (kBytes == 16 && kReuse == Reuse::kAgain) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address), "l"(evict_normal()));
  } else if constexpr (kBytes == 16 && kReuse == Reuse::kIfNeeded && kInputsAreConstant) {
    asm("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
        : "l"(address));
  } else if constexpr (kBytes == 16) {
    const uint4 v = load<kReuse>(static_cast<const uint4*>(address));
    words[0] = v.x;
    words[1] = v.y;
    words[2] = v.z;
    words[3] = v.w;
  } else if constexpr (kBytes == 8) {
    const uint2 v = load<kReuse>(static_cast<const uint2*>(address));
    words[0] = v.x;
    words[1] = v.y;
  } else if constexpr (kBytes == 4) {
    words[0] = load<kReuse>(static_cast<const Word*>(address));
  } else if constexpr (kBytes == 2) {
    words[0] = load<kReuse>(static_cast<const unsigned short*>(address));
  } else {
    words[0] = load<kReuse>(static_cast<const unsigned char*>(address));
  }
}

inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Asks the L2 cache for whole, aligned vectors that will be read once.
inline void prefetch_run(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :
               : "l"(__cvta_generic_to_global(address)), "r"(bytes), "l"(evict_first()));
#endif
}

template <int N, Reuse kReuse, class T>
Packed<T, N> load_aligned(const T* address) {
  Packed<T, N> packed;
#pragma unroll
  for (int w = 0; w < packed.kWords; w += packed.kGranuleWords) {
    load_granule<Packed<T, N>::kGranule, kReuse>(reinterpret_cast<const Word*>(address) + w,
                                                 packed.words + w);
  }
  return packed;
}

// Loads the aligned granules around `address`, and shifts the elements into place. The first
// `skipped` elements may lie before the allocation, and are not read.
template <int N, class T>
Packed<T, N> load_shifted(const T* address, int skipped) {
  using Result = Packed<T, N>;
  constexpr int kWindowWords = Result::kWords + Result::kGranuleWords;
  const int shift = reinterpret_cast<DoubleWord>(address) % Result::kGranule;
  const char* start = reinterpret_cast<const char*>(address) - shift;
  Word window[kWindowWords] = {};
#pragma unroll
  for (int w = 0; w < kWindowWords; w += Result::kGranuleWords) {
    if (skipped == 0 || 4 * w + Result::kGranule > shift + skipped * static_cast<int>(sizeof(T))) {
      load_granule<Result::kGranule, Reuse::kOften>(start + 4 * w, window + w);
    }
  }
  // A barrel shifter, since registers cannot be indexed: by two words, by one, then by bytes.
#pragma unroll
  for (int step = Result::kGranuleWords / 2; 4 * step >= static_cast<int>(sizeof(T)); step /= 2) {
#pragma unroll
    for (int w = 0; w + step < kWindowWords; ++w) {
      window[w] = shift & (4 * step) ? window[w + step] : window[w];
    }
  }
  Result packed;
#pragma unroll
  for (int w = 0; w < Result::kWords; ++w) {
    packed.words[w] =
        sizeof(T) < 4 ? __funnelshift_r(window[w], window[w + 1], 8 * shift) : window[w];
  }
  return packed;
}

// Loads elements [first, last) one at a time. The rest are zero.
template <int N, class T>
Packed<T, N> gather(const T* address, Index stride, int first, int last) {
  Packed<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    Word item[2] = {};
    if (first <= i && i < last) {
      load_granule<sizeof(T), Reuse::kOften>(address + i * stride, item);
    }
    packed.words[i * sizeof(T) / 4] |= item[0] << (i * sizeof(T) % 4 * 8);
    if constexpr (sizeof(T) == 8) {
      packed.words[2 * i + 1] = item[1];
    }
  }
  return packed;
}

// The same for neighbouring elements, slowly but in few instructions and registers.
template <int N, class T>
Packed<T, N> gather_in_a_loop(const T* address, int first, int last) {
  Packed<T, N> packed = {};
  const auto* bytes = reinterpret_cast<const unsigned char*>(address);
#pragma unroll 1
  for (int i = min(last, N) * sizeof(T) - 1; i >= 0; --i) {
#pragma unroll
    for (int w = packed.kWords - 1; w > 0; --w) {
      packed.words[w] = __funnelshift_l(packed.words[w - 1], packed.words[w], 8);
    }
    packed.words[0] = packed.words[0] << 8 | (i >= first * int{sizeof(T)} ? bytes[i] : 0);
  }
  return packed;
}

// The store is marked as streaming, so that it does not push out of L2 what will be read again.
template <class T, int N>
void store_aligned(T* address, const Packed<T, N>& packed) {
  const Word* words = packed.words;
  if constexpr (Packed<T, N>::kBytes == 1) {
    *reinterpret_cast<unsigned char*>(address) = words[0];
  } else if constexpr (Packed<T, N>::kBytes == 2) {
    *reinterpret_cast<unsigned short*>(address) = words[0];
  } else if constexpr (Packed<T, N>::kWords == 1) {
    __stcs(reinterpret_cast<Word*>(address), words[0]);
  } else if constexpr (Packed<T, N>::kWords == 2) {
    __stcs(reinterpret_cast<uint2*>(address), uint2{words[0], words[1]});
  } else {
#pragma unroll
    for (int w = 0; w < Packed<T, N>::kWords; w += 4) {
      asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(reinterpret_cast<Word*>(address) + w), "r"(words[w]), "r"(words[w + 1]),
                     "r"(words[w + 2]), "r"(words[w + 3]));
    }
  }
}

// Stores elements [first, last) one at a time.
template <class T, int N>
void scatter(T* address, const Packed<T, N>& packed, int first, int last) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (first <= i && i < last) {
      if constexpr (kIsFloat<T> && sizeof(T) <= 2) {
        address[i].bits = packed.words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
      } else {
        address[i] = unpack(packed)[i];
      }
    }
  }
}

// Stores the first or the last `bytes` of a vector, in pieces of 8, 4 and 2.
template <bool kFront>
void store_end(char* address, const Word* words, int bytes) {
  constexpr int kOuter = kFront ? 0 : 1;  // The half that lies at that end.
  constexpr int kInner = 1 - kOuter;
  const auto piece = [&](int size) {
    const int done = bytes & -(2 * size);
    return address + (kFront ? done : kVectorBytes - done - size);
  };
  uint2 pair = {words[2 * kOuter], words[2 * kOuter + 1]};
  if (bytes & 8) {
    *reinterpret_cast<uint2*>(piece(8)) = pair;
    pair = {words[2 * kInner], words[2 * kInner + 1]};
  }
  Word word = kFront ? pair.x : pair.y;
  if (bytes & 4) {
    *reinterpret_cast<Word*>(piece(4)) = word;
    word = kFront ? pair.y : pair.x;
  }
  if (bytes & 2) {
    *reinterpret_cast<unsigned short*>(piece(2)) = word >> (16 * kOuter);
  }
}

// Stores elements [first, last), which are not all of them.
template <class T, int N>
void store_part(T* address, const Packed<T, N>& packed, int first, int last) {
  constexpr bool kOneVector = Packed<T, N>::kBytes == kVectorBytes;
  if constexpr (!kOneVector) {
    scatter(address, packed, first, last);
  } else if (first == 0) {
    store_end<true>(reinterpret_cast<char*>(address), packed.words, last * sizeof(T));
  } else if (last >= N) {
    store_end<false>(reinterpret_cast<char*>(address), packed.words, (N - first) * sizeof(T));
  } else {
    scatter(address, packed, first, last);
  }
}

template <class T>
auto load_scalar(const T* address) {
  return unpack(load_aligned<1, Reuse::kOnce>(address))[0];
}

template <class T, class Value>
void store_scalar(T* address, Value value) {
  scatter(address, pack<T>(Vec<Value, 1>{value}), 0, 1);
}

}  // namespace opweld
