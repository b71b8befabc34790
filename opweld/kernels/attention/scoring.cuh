// What a variant of attention does to its scores, and what its formulas are written with.
//
// Config::Scoring is made from (p, a, head). It needs only the members that Config's flags name:
//
//   kScores      score(s, i, j), from the scaled product of query i and key j
//   kHasSlope    score_grad(s, i, j, grad), which is linear in the score's gradient
//   kMasks       visible(i, j), and coverage(first_i, last_i, first_j, last_j) of a tile
//   kScatters    scatter(sums, s, i, j, grad) and flush(sums), which add to the gradients of the
//                inputs that it indexes, and the static each_gradient(p, a, f)
//
// They may be asked about a query or a key past the last.
#pragma once

#include "problem.cuh"

namespace opweld::attention {

template <class Params, class Arguments>
using Scoring = typename Config<Params>::template Scoring<Params, Arguments>;

// Each may be true of a tile without being so.
struct Coverage {
  bool shows_some;
  bool hides_some;
};

// For half precision it is the hardware's, whose error is about one rounding of float16.
template <class T>
Accumulator<T> quick_tanh(Accumulator<T> x) {
  if constexpr (Math<T>::kCoarse) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else {
    return ::tanh(x);
  }
}

// For half precision it has no branch, which would stall the tensor cores.
template <class T>
Accumulator<T> divide(Accumulator<T> a, Accumulator<T> b) {
  return Math<T>::kCoarse ? a * Math<T>::reciprocal(b) : a / b;
}

template <class Stored, class X>
auto rounded_to(X x) {
  return unpack(pack<Stored>(Vec<Choose<kSame<X, int>, Index, X>, 1>{x}))[0];
}

template <class T>
bool is_given(const Optional<T>& attribute) {
  return attribute.present;
}

// cap * tanh(s / cap). Without Config::kScores it is not called.
template <class Params, class Arguments>
class SoftCap {
  using T = Element<Params>;
  using Acc = Accumulator<T>;

 public:
  SoftCap(const Params&, const Arguments& a, Word) : a_(a) {}

  Acc score(Acc s, int, int) const { return Acc(a_.softcap.cap) * squashed(s); }
  Acc score_grad(Acc s, int, int, Acc grad) const { return grad * (1 - squashed(s) * squashed(s)); }

 private:
  Acc squashed(Acc s) const { return quick_tanh<T>(s * Acc(a_.softcap.reciprocal)); }

  const Arguments& a_;
};

// Inputs that a formula indexes

// An element of such an input, and of the sums that become its gradient.
struct Place {
  Index offset;
  Index flat;
  bool inside;
};

template <class Layout, class... Indices>
Place place(const Layout& layout, Indices... indices) {
  Place found = {0, 0, true};
  int axis = 0;
  const auto step = [&](Index index) {
    const auto& along = layout.axes[axis++];
    found.offset += index * along.stride;
    found.flat += index * along.step;
    found.inside &= DoubleWord(index) < DoubleWord(along.size);
  };
  (step(indices), ...);
  return found;
}

// Out of range a float is NaN, and anything else 0, as an absent input is.
// The load has no side effect, so equal ones become one.
template <class Value, class Tensor>
Value read(const Tensor& tensor, Place at) {
  if constexpr (kPresent<Tensor>) {
    using T = typename Tensor::Element;
    Packed<T, 1> bits = {};
    const auto address = __cvta_generic_to_global(tensor.data) + at.offset * sizeof(T);
#define OPWELD_LOAD(text, ...)                               \
  asm("{ .reg .pred inside; setp.ne.b32 inside, " text "; }" \
      : __VA_ARGS__                                          \
      : "r"(int(at.inside)), "l"(address))
    if constexpr (sizeof(T) == 1) {
      OPWELD_LOAD("%1, 0; @inside ld.global.nc.u8 %0, [%2]", "+r"(bits.words[0]));
    } else if constexpr (sizeof(T) == 2) {
      OPWELD_LOAD("%1, 0; @inside ld.global.nc.u16 %0, [%2]", "+r"(bits.words[0]));
    } else if constexpr (sizeof(T) == 4) {
      OPWELD_LOAD("%1, 0; @inside ld.global.nc.u32 %0, [%2]", "+r"(bits.words[0]));
    } else {
      OPWELD_LOAD("%2, 0; @inside ld.global.nc.v2.u32 {%0, %1}, [%3]", "+r"(bits.words[0]),
                  "+r"(bits.words[1]));
    }
#undef OPWELD_LOAD
    if constexpr (kIsFloat<T>) {
      return at.inside ? unpack(bits)[0] : not_a_number();
    } else {
      return unpack(bits)[0];
    }
  } else {
    return 0;
  }
}

template <class Acc>
void add_atomically(Acc* sum, Acc term, bool counts) {
  if (counts) {
    atomicAdd(sum, term);
  }
}

template <class Params, class Gradient, class Layout, class Acc>
void add_to(const Params& p, const Gradient&, const Layout& layout, Place at, Acc term) {
  if constexpr (kPresent<Gradient>) {
    add_atomically(scratch<Acc>(p, layout.sums_offset) + at.flat, term, at.inside && term != 0);
  }
}

// For an element that a whole warp has terms for.
template <class Params, class Gradient, class Layout, class Acc>
void add_warps_to(const Params& p, const Gradient& gradient, const Layout& layout, Place at,
                  Acc term) {
  const Acc total = reduce_in_warp<Sum, kWarpSize>(Vec<Acc, 1>{term})[0];
  add_to(p, gradient, layout, at, lane_index() == 0 ? total : Acc(0));
}

// Calls f(gradient, its sums, an index) on each element of the gradients that are summed
// atomically.
template <class Params, class Arguments, class F>
void each_summed(const Params& p, const Arguments& a, F f) {
  const auto each = [&]<class Gradient>(const Gradient& gradient, const auto& layout) {
    if constexpr (kPresent<Gradient>) {
      auto* const sums = scratch<Accumulator<Element<Params>>>(p, layout.sums_offset);
      const Index stride = Index(gridDim.x) * blockDim.x;
      for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < layout.count; i += stride) {
        f(gradient.data[i], sums[i]);
      }
    }
  };
  if constexpr (Config<Params>::kScattersMask) {
    each(p.attn_mask_grad, a.attn_mask_grad);
  } else {
    Scoring<Params, Arguments>::each_gradient(p, a, each);
  }
}

template <class Params, class Arguments>
void clear_sums(const Params& p, const Arguments& a) {
  each_summed(p, a, [](auto&, auto& sum) { sum = 0; });
}

template <class Params, class Arguments>
void round_sums(const Params& p, const Arguments& a) {
  each_summed(p, a, []<class T>(T& gradient, auto sum) { gradient = narrow<T>(sum); });
}

}  // namespace opweld::attention
