// Which scores count: the ends of the keys, the band's diagonals, and the mask, which is a
// tensor or a formula.
//
// A hidden score is replaced by -inf and never computed with, so a NaN there goes no further. A
// first kernel makes a block mask, a byte for each tile. The others then skip the tiles that it
// hides wholly, and read it only in those where it does something.
#pragma once

#include "cache.cuh"
#include "scoring.cuh"

namespace opweld::attention {

template <class Params>
constexpr bool kMasked = Config<Params>::kHasMask || Config<Params>::kMasks;

// A key that the mask hides from every query may hold anything, so it is read as zeros.
template <class Params>
constexpr bool kPadded = kMasked<Params> && !Config<Params>::kMaskHasRows;

template <class M>
bool hides(M value) {
  if constexpr (kSame<M, bool>) {
    return !value;
  } else {
    return widen(value) == -infinity();
  }
}

// score * scale + mask, with one rounding, or -inf.
template <class Acc, class M>
Acc masked(Acc score, Acc scale, M value) {
  if constexpr (kSame<M, bool>) {
    return value ? score * scale : -infinity();
  } else {
    return hides(value) ? -infinity() : fma(score, scale, Acc(widen(value)));
  }
}

// One head's mask.
template <class Params>
class Mask {
 public:
  template <class Arguments>
  Mask(const Params& p, const Arguments& a, Word head)
      : matrix_(matrix(p.attn_mask, a.attn_mask, head)) {}

  using Value = typename decltype(Params::attn_mask)::Element;

  // A constant `further` costs no arithmetic on addresses. What is not `inside` is not read.
  Value operator()(int query, int key, int further = 0, bool inside = true) const {
    const Value* row = Config<Params>::kMaskHasRows ? &matrix_(query) : matrix_.data;
    const Index stride = Config<Params>::kMaskIsDense ? 1 : matrix_.column_stride;
    return inside ? (row + key * stride)[further * stride] : Value{};
  }

 private:
  Matrix<const Value> matrix_;
};

template <class Params, class Arguments>
struct FormulaMask : Scoring<Params, Arguments> {
  FormulaMask(const Params& p, const Arguments& a, Word head)
      : Scoring<Params, Arguments>(p, a, head) {}

  bool operator()(int query, int key, int further = 0, bool = true) const {
    return this->visible(query, key + further);
  }
};

struct NoMask {
  template <class Params, class Arguments>
  NoMask(const Params&, const Arguments&, Word) {}

  bool operator()(int, int, int = 0, bool = true) const { return true; }
};

template <class Params, class Arguments>
using MaskFor = Choose<Config<Params>::kHasMask, Mask<Params>,
                       Choose<Config<Params>::kMasks, FormulaMask<Params, Arguments>, NoMask>>;

// The block mask

constexpr unsigned char kShowsSome = 1;
constexpr unsigned char kChangesSome = 2;
constexpr int kBlockMaskThreads = 256;

// A tile of one of the mask's distinct matrices.
template <class Params, class Arguments>
struct MaskTile {
  using C = Config<Params>;

  MaskTile(const Params& p, const Arguments& a, Word index)
      : band(a.block_mask.across.quotient(index)),
        first_key(a.block_mask.across.remainder(index) * C::kKeys),
        first_query(a.block_mask.down.remainder(band) * C::kQueries),
        mask(p, a, a.block_mask.first.row_offset(a.block_mask.down.quotient(band))) {}

  // What the bounds of a formula's values over the tile show.
  unsigned char bounded(const Arguments& a) const {
    const Coverage found =
        mask.coverage(first_query, min(first_query + C::kQueries, int(a.queries)) - 1, first_key,
                      min(first_key + C::kKeys, int(a.keys)) - 1);
    return found.shows_some * kShowsSome | found.hides_some * kChangesSome;
  }

  Word band;
  int first_key;
  int first_query;
  MaskFor<Params, Arguments> mask;
};

// For a formula whose bounds say all that there is to know. One thread for each tile.
template <class Params, class Arguments>
void bound_block_mask(const Params& p, const Arguments& a) {
  const Word index = blockIdx.x * kBlockMaskThreads + threadIdx.x;
  if (index < a.block_mask.tiles) {
    scratch<unsigned char>(p, a.block_mask.offset)[index] = MaskTile(p, a, index).bounded(a);
  }
}

// One block for each tile.
template <class Params, class Arguments>
void make_block_mask(const Params& p, const Arguments& a) {
  using C = Config<Params>;
  constexpr int kRows = C::kMaskHasRows ? C::kQueries : 1;
  const MaskTile tile(p, a, blockIdx.x);
  const auto& [band, first_key, first_query, mask] = tile;
  unsigned char& flags = scratch<unsigned char>(p, a.block_mask.offset)[blockIdx.x];
  if constexpr (C::kMasks) {
    if (const unsigned char known = tile.bounded(a); known != (kShowsSome | kChangesSome)) {
      if (threadIdx.x == 0) {
        flags = known;
      }
      return;
    }
  }
  bool shows = false;
  bool changes = false;
#pragma unroll 8
  for (int i = threadIdx.x; i < kRows * C::kKeys; i += kBlockMaskThreads) {
    const auto value = mask(min(first_query + i / C::kKeys, int(a.queries) - 1),
                            min(first_key + i % C::kKeys, int(a.keys) - 1));
    shows |= !hides(value);
    changes |= masked(0.0f, 1.0f, value) != 0;
  }
  shows = __syncthreads_or(shows);
  changes = __syncthreads_or(changes);
  if (threadIdx.x == 0) {
    flags = shows * kShowsSome | changes * kChangesSome;
  }
}

// The query and the key of an element.
struct Pair {
  int query;
  int key;
};

struct Step {
  int tile;
  bool changed;  // By the mask.
};

// The tiles in [begin, end) of one row or column of tiles that the mask does not hide. A whole warp
// walks together, and reads the block mask 32 tiles at a time.
template <class Params>
class TileWalk {
 public:
  // Over the keys that a tile of queries may see.
  template <class Arguments>
  static TileWalk across(const Params& p, const Arguments& a, Word head, int query_tile) {
    using C = Config<Params>;
    const Sequence s = sequence_of(p, a, head);
    const int begin = key_begin_of<Params>(s, query_tile * C::kQueries) / C::kKeys;
    const int end = ceil_div(key_end_of<Params>(s, (query_tile + 1) * C::kQueries - 1), C::kKeys);
    return {p, a, head, query_tile, 0, false, begin, end};
  }

  // Over the queries that may see a tile of keys.
  template <class Arguments>
  static TileWalk down(const Params& p, const Arguments& a, Word head, int key_tile) {
    using C = Config<Params>;
    const Sequence s = sequence_of(p, a, head);
    const int first = query_begin_of<Params>(s, key_tile * C::kKeys);
    const int last = query_end_of<Params>(s, (key_tile + 1) * C::kKeys - 1);
    const int end = first < s.queries ? ceil_div(last, C::kQueries) : 0;
    return {p, a, head, 0, key_tile, true, first / C::kQueries, end};
  }

  // Before the first step of a walk across: pass over `skipped` tiles, and keep to `count`.
  void narrow_to(int skipped, int count) {
    next_ += skipped;
    end_ = min(end_, next_ + count);
  }

  // The same, for one of some equal parts.
  void narrow_to_part(int part, const Size& parts) {
    const int count = parts.quotient(Word(max(end_ - next_, 0) + parts.value - 1));
    narrow_to(part * count, count);
  }

  bool has(Step step) const { return step.tile < end_; }

  Step next() {
    if constexpr (kMasked<Params>) {
      while (!showing_) {
        if (next_ >= end_) {
          return {end_, false};
        }
        const int tile = next_ + lane_index();
        const unsigned char flags = tile < end_ ? flags_[Index(tile) * stride_] : 0;
        showing_ = __ballot_sync(kWholeWarp, flags & kShowsSome);
        changing_ = __ballot_sync(kWholeWarp, flags & kChangesSome);
        next_ += kWarpSize;
      }
      const int lane = __ffs(showing_) - 1;
      showing_ &= showing_ - 1;
      return {next_ - kWarpSize + lane, bool(changing_ >> lane & 1)};
    } else {
      return {next_++, false};
    }
  }

 private:
  template <class Arguments>
  TileWalk(const Params& p, const Arguments& a, Word head, int query_tile, int key_tile, bool down,
           int begin, int end)
      : next_(begin), end_(end) {
    if constexpr (kMasked<Params>) {
      const int pitch = Config<Params>::kMaskHasRows ? a.block_mask.across.value : 0;
      flags_ = scratch<unsigned char>(p, a.block_mask.offset) + a.block_mask.head.row_offset(head) +
               Index(query_tile) * pitch + key_tile;
      stride_ = down ? pitch : 1;
    }
  }

  const unsigned char* flags_;
  int stride_;
  int next_;
  int end_;
  Word showing_ = 0;
  Word changing_ = 0;
};

// Scores and masks the bands that the tensor cores give, for one head.
//
// Scores stay unscaled, so that one multiply-add scales them and subtracts their maximum. Only a
// score function, an additive mask, or a negative or extreme scale, has them scaled here:
// Config::kScalesFirst.
template <class Params, class Arguments>
class Masking {
  using C = Config<Params>;

  // A score function may make NaN of the zeros past the last query, which a gradient would sum.
  static constexpr bool kEndsQueries = C::kScores && C::kIsBackward;

 public:
  Masking(const Params& p, const Arguments& a, Word head)
      : a_(a), s_(sequence_of(p, a, head)), scoring_(p, a, head), mask_(p, a, head) {}

  const Sequence& sequence() const { return s_; }

  // Whether the tile at (query, key) crosses the end of the keys or a diagonal.
  bool meets_edge(int query, int key, int queries, int keys) const {
    return key + keys > key_end_of<Params>(s_, query) ||
           (C::kHasLower && key < key_begin_of<Params>(s_, query + queries - 1)) ||
           (kEndsQueries && query + queries > s_.queries);
  }

  // The passes of a copy of keys or values, from `key` on, whose rows some query may see.
  template <class Copy>
  Word visible_passes(int key, bool changed) const {
    Word passes = Copy::passes_within(s_.keys - key);
    if (C::kCached && C::kHasLower) {
      passes &= ~Copy::passes_within(first_kept_key<Params>(s_) - key);
    }
    if (kPadded<Params> && changed) {
      unroll<Copy::kPasses>([&](int pass) {
        passes &= ~(Word(hides(mask_(0, min(key + Copy::row(pass), s_.keys - 1)))) << pass);
      });
    }
    return passes;
  }

  // Bands whose rows are the queries `query(band, half)`, and whose columns are keys from `key` on.
  template <class Bands, class Query>
  void apply(Bands& scores, Query query, int key, bool changed, bool edge) const {
    const int first = key + lane_column();
    const int keys_left = s_.keys - first;
    Vec<decltype(mask_(0, 0)), 2> pair;  // A mask with no rows is read once for each column.
    score(scores, [&](int b, int i) { return Pair{query(b, half_of(i)), first + column_of(i)}; });
    apply_mask(scores, changed, [&](int b, int i) {
      if (Config<Params>::kMaskHasRows || (b == 0 && half_of(i) == 0)) {
        const int row = min(query(b, half_of(i)), s_.queries - 1);
        pair[i % 2] = mask_(row, first, column_of(i), column_of(i) < keys_left);
      }
      return pair[i % 2];
    });
    if (edge) {
      hide(scores, [&](int b, int i) {
        const int row = query(b, half_of(i));
        return column_of(i) >= key_end_of<Params>(s_, row) - first ||
               (C::kHasLower && column_of(i) < key_begin_of<Params>(s_, row) - first) ||
               (kEndsQueries && row >= s_.queries);
      });
    }
  }

  // Bands whose rows are the keys from `key` on, and whose columns are the queries from `query` on.
  template <class Bands>
  void apply_transposed(Bands& scores, int query, int key, bool changed, bool edge) const {
    const int first = query + lane_column();
    const auto key_of = [&](int b, int i) { return key + b * kBandRows + lane_row(half_of(i)); };
    score(scores, [&](int b, int i) { return Pair{first + column_of(i), key_of(b, i)}; });
    apply_mask(scores, changed, [&](int b, int i) {
      return mask_(min(first + column_of(i), s_.queries - 1), min(key_of(b, i), s_.keys - 1));
    });
    if (edge) {
      hide(scores, [&](int b, int i) {
        return column_of(i) < query_begin_of<Params>(s_, key_of(b, i)) - first ||
               ((C::kHasLower || kEndsQueries) &&
                column_of(i) >= query_end_of<Params>(s_, key_of(b, i)) - first);
      });
    }
  }

 private:
  template <class Bands, class PairOf>
  void score(Bands& scores, PairOf pair_of) const {
    if constexpr (C::kScores) {
      each(scores, [&](float& score, int b, int i) {
        const auto [query, key] = pair_of(b, i);
        score = scoring_.score(score * float(a_.scale), query, key);
      });
    }
  }

  template <class Bands, class Read>
  void apply_mask(Bands& scores, bool changed, Read read) const {
    constexpr bool kScales = C::kScalesFirst && !C::kScores;
    const float scale = kScales ? float(a_.scale) : 1;
    if (kMasked<Params> && changed) {
      each(scores, [&](float& score, int b, int i) { score = masked(score, scale, read(b, i)); });
    } else if (kScales) {
      each(scores, [&](float& score, int, int) { score = __fmul_rn(score, scale); });
    }
  }

  template <class Bands, class Hidden>
  static void hide(Bands& scores, Hidden hidden) {
    each(scores, [&](float& score, int b, int i) { score = hidden(b, i) ? -infinity() : score; });
  }

  const Arguments& a_;
  Sequence s_;
  Scoring<Params, Arguments> scoring_;
  MaskFor<Params, Arguments> mask_;
};

}  // namespace opweld::attention
