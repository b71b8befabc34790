// Which queries and keys a head has, and the band of them that may meet.
//
// As a rule every head has all the rows of its matrices. With Config::kPacked, sequences lie end to
// end in those rows, and heads are counted through the sequences. Tiles then start where their
// sequence does, and a first kernel lists them from the offsets, which the host never reads. With
// Config::kCached, each sequence has as many of its keys as its length says.
#pragma once

#include "problem.cuh"

namespace opweld::attention {

// Query i may see key j if lower <= j - i <= upper. Both count from the sequence's start.
struct alignas(16) Sequence {
  int first_query;
  int queries;
  int first_key;
  int keys;  // Up to the last that some query may see.
  int all_keys;
  int upper;
  int lower;
  bool is_sound;  // The offsets were valid.
};

// Its queries are the last of the `length` tokens in its cache.
template <class Arguments>
Sequence cached_sequence(const Arguments& a, int length) {
  const bool is_sound = length >= 0 && length <= a.keys;
  const int keys = is_sound ? length : 0;
  const int diagonal = keys - a.queries;
  return {0,       int(a.queries), 0, keys, keys, diagonal + int(a.upper), diagonal + int(a.lower),
          is_sound};
}

template <class Params, class Arguments>
Sequence sequence_of(const Params& p, const Arguments& a, Word head) {
  if constexpr (Config<Params>::kPaged) {
    const int* const checked = scratch<const int>(p, a.cache.lengths_offset);
    return cached_sequence(a, __ldg(checked + a.cache.heads.quotient(head)));
  } else if constexpr (Config<Params>::kCached) {
    const Index place = a.cache.heads.quotient(head) * a.cache.length_stride;
    return cached_sequence(a, __ldg(p.lengths.data + place));
  } else if constexpr (Config<Params>::kPacked) {
    const auto* const all = scratch<const int4>(p, a.sequences.offset);
    const Word index = a.sequences.heads.quotient(head);
    const int4 x = __ldg(all + 2 * index);
    const int4 y = __ldg(all + 2 * index + 1);
    return {x.x, x.y, x.z, x.w, y.x, y.y, y.z, (y.w & 1) != 0};
  } else {
    return {0,   int(a.queries), 0, int(a.keys), int(a.all_keys.value), int(a.upper), int(a.lower),
            true};
  }
}

// The keys [begin, end) that a query may see, and the queries that may see a key.
template <class Params>
int key_begin_of(const Sequence& s, int query) {
  return Config<Params>::kHasLower ? max(query + s.lower, 0) : 0;
}

template <class Params>
int key_end_of(const Sequence& s, int query) {
  return Config<Params>::kHasUpper ? min(max(query + s.upper + 1, 0), s.keys) : s.keys;
}

template <class Params>
int query_begin_of(const Sequence& s, int key) {
  return key >= s.keys ? s.queries : Config<Params>::kHasUpper ? max(key - s.upper, 0) : 0;
}

template <class Params>
int query_end_of(const Sequence& s, int key) {
  return Config<Params>::kHasLower ? min(max(key - s.lower + 1, 0), s.queries) : s.queries;
}

// A head's rows of a tensor that has one for each query, or for each key.
template <class Tensor, class Layout>
auto by_query(const Tensor& tensor, const Layout& layout, Word head, const Sequence& s) {
  return matrix(tensor, layout, head).below(s.first_query);
}

template <class Tensor, class Layout>
auto by_key(const Tensor& tensor, const Layout& layout, Word head, const Sequence& s) {
  return matrix(tensor, layout, head).below(s.first_key);
}

// The place of a head's first query, in a contiguous tensor with one element for each.
template <class Params, class Arguments>
Index first_flat(const Arguments& a, Word head, const Sequence& s) {
  if constexpr (Config<Params>::kPacked) {
    return a.sequences.heads.remainder(head) * a.queries + s.first_query;
  } else {
    return head * a.queries;
  }
}

// Tiles

// A tile of a head. With packed sequences there may be none, and then it is -1.
struct Tile {
  Word head;
  int index;
};

// Packed tiles lie in slots. Those of a sequence start here, which may leave one empty before it.
inline int first_slot(int sequence, int first_row, int tile_rows) {
  return first_row / tile_rows + sequence;
}

// The tile in a slot, for one of the `heads` that each sequence has.
template <class Params, class Arguments>
Tile listed_tile(const Params& p, const Arguments& a, Index list, Word heads, Word head, int slot) {
  const int2 listed = __ldg(scratch<const int2>(p, list) + slot);
  return {listed.x * heads + head, listed.y};
}

template <class Params, class Arguments>
Tile tile_of_queries(const Params& p, const Arguments& a, Word head, int slot) {
  if constexpr (Config<Params>::kPacked) {
    return listed_tile(p, a, a.sequences.query_list, a.sequences.heads.value, head, slot);
  } else {
    return {head, slot};
  }
}

// Its `head` counts matrices of keys.
template <class Params, class Arguments>
Tile tile_of_keys(const Params& p, const Arguments& a, Word matrix, int slot) {
  if constexpr (Config<Params>::kPacked) {
    return listed_tile(p, a, a.sequences.key_list, a.sequences.key_heads, matrix, slot);
  } else {
    return {matrix, slot};
  }
}

template <class Params>
bool exists(Tile tile) {
  return !Config<Params>::kPacked || tile.index >= 0;
}

// The place of a tile of queries among those of all heads.
template <class Params, class Arguments>
Index place_of_queries(const Params& p, const Arguments& a, Word head, int query_tile) {
  if constexpr (Config<Params>::kPacked) {
    const int first = first_slot(a.sequences.heads.quotient(head),
                                 sequence_of(p, a, head).first_query, Config<Params>::kQueries);
    return a.sequences.heads.remainder(head) * a.query_tiles.value + first + query_tile;
  } else {
    return head * a.query_tiles.value + query_tile;
  }
}

// One block lists the sequences and their tiles. The rows before the first offset, and those after
// the last, are two more sequences, whose queries see nothing. With invalid offsets all rows are.
template <class Params, class Arguments>
void list_sequences(const Params& p, const Arguments& a) {
  using C = Config<Params>;
  const int count = a.sequences.count;
  const auto given = [&](const auto& offsets, Index stride, int total) {
    return [&offsets, stride, total, count](int i) {
      return i == 0 ? 0 : i == count ? total : offsets.data[(i - 1) * stride];
    };
  };
  const auto query_at = given(p.cu_seqlens_q, a.sequences.query_stride, a.queries);
  const auto key_at = given(p.cu_seqlens_k, a.sequences.key_stride, a.all_keys.value);
  bool falls = false;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    falls |= query_at(i + 1) < query_at(i) || key_at(i + 1) < key_at(i);
  }
  const bool is_sound = !__syncthreads_or(falls);
  const auto start = [&](auto at, int i) { return is_sound || i == count ? at(i) : 0; };
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int queries = start(query_at, i + 1) - start(query_at, i);
    const int keys = start(key_at, i + 1) - start(key_at, i);
    const int diagonal = keys - queries;
    const int seen = i == 0 || i == count - 1 ? 0 : keys;
    int4* const target = scratch<int4>(p, a.sequences.offset) + 2 * i;
    target[0] = make_int4(start(query_at, i), queries, start(key_at, i), seen);
    target[1] = make_int4(keys, diagonal + a.upper, diagonal + a.lower, is_sound);
  }
  const auto list = [&](auto at, Index offset, int tile_rows) {
    const auto first = [&](int i) { return first_slot(i, start(at, i), tile_rows); };
    for (int slot = threadIdx.x; slot < first(count); slot += blockDim.x) {
      int low = 0;
      for (int high = count; high - low > 1;) {
        const int middle = (low + high) / 2;
        (first(middle) <= slot ? low : high) = middle;
      }
      const int tile = slot - first(low);
      const bool has_rows = tile * tile_rows < start(at, low + 1) - start(at, low);
      scratch<int2>(p, offset)[slot] = {low, has_rows ? tile : -1};
    }
  };
  list(query_at, a.sequences.query_list, C::kQueries);
  list(key_at, a.sequences.key_list, C::kKeys);
}

}  // namespace opweld::attention
