// The kernels that put new tokens into a cache of keys and values.
//
// Each thread moves one vector or one element, so that a single token still fills several blocks.
#include "append_kv.cuh"
#include "opweld/launch.cuh"
#include "opweld/packed.cuh"
#include "opweld/reduce.cuh"
#include "opweld/scalars.cuh"
#include "rotate_and_cache.cuh"
#include "token_slots.cuh"

using namespace opweld;

// A thread's place among axes whose sizes, but for the outermost, are given innermost first.
template <int kAxes>
Vec<Index, kAxes + 1> place_among(const Size (&sizes)[kAxes]) {
  Vec<Index, kAxes + 1> place;
  Index rest = Index(blockIdx.x) * blockDim.x + threadIdx.x;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    place[kAxes - axis] = sizes[axis].remainder(rest);
    rest = sizes[axis].quotient(rest);
  }
  place[0] = rest;
  return place;
}

// The address of an element, from the strides of its tensor.
template <class T, class Strides, class... Indices>
T* at(T* data, const Strides& strides, Indices... indices) {
  int axis = 0;
  ((data += indices * strides[axis++].stride), ...);
  return data;
}

// A head's keys and then its values are one row, of vectors of V::kVector elements.
template <class V, class Arguments>
void append_kv(const AppendKvParams<V>& p, const Arguments& a) {
  const auto place = place_among({a.vectors, p.sizes.G, p.sizes.L});
  const Index b = place[0];
  if (b >= p.sizes.B.value) {
    return;
  }
  Index slot = *at(p.positions.data, a.positions, b) + place[1];
  Index page = b;
  if (slot < place[1] || slot >= a.slots) {
    return;
  }
  if constexpr (kPresent<typename V::block_table>) {
    page = *at(p.block_table.data, a.block_table, b, p.sizes.M.quotient(slot));
    slot = p.sizes.M.remainder(slot);
    if (page < 0 || page >= p.sizes.P.value) {
      return;
    }
  }
  const auto move = [&](auto* cache, const auto& to, const auto* tokens, const auto& from,
                        Index d) {
    const auto* source = at(tokens, from, b, place[1], place[2], d);
    store_aligned(at(cache, to, page, slot, place[2], d),
                  load_aligned<V::kVector, Reuse::kOnce>(source));
  };
  if (const Index column = place[3] * V::kVector; column < p.sizes.D.value) {
    move(p.key_cache_out.data, a.key_cache, p.key.data, a.key, column);
  } else {
    move(p.value_cache_out.data, a.value_cache, p.value.data, a.value, column - p.sizes.D.value);
  }
}

// One thread for each token, and one for a sequence that has none.
template <class V, class Arguments>
void token_slots(const TokenSlotsParams<V>& p, const Arguments& a) {
  const auto place = place_among({a.tokens});
  const Index b = place[0];
  const Index tokens = p.sizes.L.value;
  if (b >= p.sizes.B.value) {
    return;
  }
  Index first = 0;
  Index count = tokens;
  if constexpr (kPresent<typename V::seq_lens>) {
    const Index given = *at(p.seq_lens.data, a.seq_lens, b);
    first = kPresent<typename V::time_step> ? given : 0;
    count = kPresent<typename V::time_step> ? tokens * (given != 0) : given;
  } else if constexpr (kPresent<typename V::time_step>) {
    first = *p.time_step.data;
  }
  const bool is_sound = first >= 0 && count >= 0 && count <= tokens && first + count <= p.slots;
  if (place[1] < tokens) {
    p.is_real.data[b * tokens + place[1]] = is_sound ? place[1] < count : not_a_number();
  }
  if (place[1] == 0) {
    p.positions.data[b] = is_sound ? first : 0;
    p.lengths.data[b] = is_sound ? first + count : -1;
  }
}

// Asks the L2 cache for the first slots, which a decoding step's attention reads next.
template <class V, class Arguments>
void prefetch_slots(const RotateAndCacheParams<V>& p, const Arguments& a) {
  if constexpr (kPresent<typename V::cache_kv>) {
    const Word run = blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
    if (run < a.ahead.runs && threadIdx.x % kWarpSize == 0) {
      prefetch_run(p.cache_kv.data + a.ahead.starts.row_offset(run), a.ahead.bytes);
    }
  }
}

// A step's time is one thread's chain of instructions. So it works out its place before the
// previous kernel ends, and then makes all its loads at once.
template <class V, class Arguments>
void rotate_and_cache(const RotateAndCacheParams<V>& p, const Arguments& a) {
  using T = typename V::query::Element;
  prefetch_slots(p, a);
  const auto place = place_among({p.sizes.D, p.sizes.N, p.sizes.L});
  const Index b = place[0], token = place[1], head = place[2], column = place[3];
  const Index heads = p.sizes.H.value, key_heads = p.key_heads;
  const Index tokens = p.sizes.L.value, width = p.sizes.D.value;
  const int which = head >= heads + key_heads;
  const Index own = head - heads - which * key_heads;

  // A column is paired with the one that is `gap` away, within a run of 2 * `gap`.
  const bool is_second = a.gap.quotient(column) % 2;
  const Vec<Index, 2> columns = {column, column + (is_second ? -a.gap.value : a.gap.value)};
  const auto terms =
      map([&](Index d) { return at(p.qkv.data, a.qkv, b, token, 0, head, d); }, columns);
  T* target = p.query.data + ((b * tokens + token) * heads + head) * width + column;
  follow_previous_kernel();
  if (b >= p.sizes.B.value) {
    return;
  }

  Index slot = token;
  Index end = a.slots;
  if constexpr (kPresent<typename V::positions>) {
    slot += load<Reuse::kOnce>(at(p.positions.data, a.positions, b));
    end = min(end, Index(load<Reuse::kOnce>(at(p.lengths.data, a.lengths, b))));
  }
  const auto read = [&](int i) {
    Accumulator<T> sum = load_scalar(terms[i]);
#pragma unroll
    for (int term = 1; term < V::kTerms; ++term) {
      sum += load_scalar(terms[i] + term * a.qkv[2].stride);
    }
    if constexpr (kPresent<typename V::bias>) {
      sum += load_scalar(at(p.bias.data, a.bias, head, columns[i]));
    }
    return sum;
  };
  auto value = read(0);
  if constexpr (V::kTurns) {
    const auto table = [&](int sine) {
      return load_scalar(at(p.rotary_embs.data, a.rotary_embs, sine, b, 0, token, column));
    };
    const auto other = read(1);
    const Accumulator<T> turned = value * table(0) + (is_second ? other : -other) * table(1);
    value = which ? value : turned;
  }
  if constexpr (kPresent<typename V::kv>) {
    const Index row = ((which * p.sizes.B.value + b) * key_heads + own) * tokens + token;
    store_scalar(head < heads ? target : p.kv.data + row * width + column, value);
  }
  bool is_stored = head < heads && !kPresent<typename V::kv>;
  if constexpr (kPresent<typename V::cache_kv_out>) {
    target =
        head < heads ? target : at(p.cache_kv_out.data, a.cache_kv, which, b, own, slot, column);
    is_stored |= head >= heads && slot >= token && slot < end;
  }
  if (is_stored) {
    store_scalar(target, value);
  }
}
