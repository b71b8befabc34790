// How a backward on the tensor cores begins and ends, with a block for each tile of queries.
#pragma once

#include "masking.cuh"
#include "softmax.cuh"

namespace opweld::attention {

constexpr int kPrepareThreads = 256;

template <class Params, class Arguments>
auto* row_facts(const Params& p, const Arguments& a, Word head, int query_tile) {
  return scratch<FactsOf<Params>>(p, a.facts_offset) + place_of_queries(p, a, head, query_tile);
}

// A tile of the queries' gradient, as float32 sums in the order that its kernel holds them.
template <class Params, class Arguments>
float4* query_sums(const Params& p, const Arguments& a, Word head, int query_tile) {
  constexpr int kVectors = Config<Params>::kQueries * Config<Params>::kDepth / 4;
  return scratch<float4>(p, a.sums_offset) + place_of_queries(p, a, head, query_tile) * kVectors;
}

// The tile of a block, in a launch that has one for each.
template <class Params, class Arguments>
Tile own_tile(const Params& p, const Arguments& a) {
  return tile_of_queries(p, a, a.query_tiles.quotient(blockIdx.x),
                         a.query_tiles.remainder(blockIdx.x));
}

// Notes the first and the last tile of keys that a tile of queries sees. If it sees none, nothing
// else will write its gradient.
template <class Params, class Arguments>
void find_key_tiles(const Params& p, const Arguments& a, Word head, int query_tile) {
  using C = Config<Params>;
  const int query = query_tile * C::kQueries;
  auto walk = TileWalk<Params>::across(p, a, head, query_tile);
  Step step = walk.next();
  const int first = step.tile;
  int last = -1;
  for (; walk.has(step); step = walk.next()) {
    last = step.tile;
  }
  if (threadIdx.x == 0) {
    row_facts(p, a, head, query_tile)->first_key_tile = first;
    row_facts(p, a, head, query_tile)->last_key_tile = last;
  }
  if (last < 0) {
    constexpr int kChunks = C::kWidth / kChunkColumns;
    const auto grads = matrix(p.query_grad, a.query_grad, head);
    const int chunks = min(int(a.queries) - query, C::kQueries) * kChunks;
    for (int i = threadIdx.x; i < chunks; i += kPrepareThreads) {
      *reinterpret_cast<uint4*>(&grads(query + i / kChunks, i % kChunks * kChunkColumns)) = {};
    }
  }
}

// Works out the tile's RowFacts, and zeroes its sums.
template <class Params, class Arguments>
void prepare(const Params& p, const Arguments& a) {
  using C = Config<Params>;
  using Copy = TileCopy<kPrepareThreads, C::kQueries>;
  const Tile tile = own_tile(p, a);
  if (!exists<Params>(tile)) {
    return;
  }
  const auto [head, query_tile] = tile;
  const Sequence sequence = sequence_of(p, a, head);
  const int first = query_tile * C::kQueries;
  const int count = sequence.queries - first;
  const auto out = by_query(C::out_of(p), a.out, head, sequence).rows_from(first);
  const auto out_grad = by_query(C::out_grad_of(p), a.out_grad, head, sequence).rows_from(first);
  auto deltas = generate<Copy::kPasses>([&](int pass) {
    const int row = min(Copy::row(pass), count - 1);
    float sum = 0;
    unroll<ceil_div(C::kValueWidth, kPanelColumns)>([&](int panel) {
      const int column = panel * kPanelColumns + Copy::column();
      const auto load = [&](auto rows) {
        const auto* chunk = rows(row, min(column, C::kValueWidth - kChunkColumns), 0);
        return unpack(load_aligned<kChunkColumns, Reuse::kOften>(chunk));
      };
      const float part = fold<Sum>(load(out) * load(out_grad));
      sum += column < C::kValueWidth ? part : 0;
    });
    return sum;
  });
  if constexpr (C::kWholeHeads) {
    find_key_tiles(p, a, head, query_tile);
  } else if constexpr (C::kSumsQueries) {
    float4* const sums = query_sums(p, a, head, query_tile) + threadIdx.x;
    unroll<C::kQueries * C::kDepth / 4 / kPrepareThreads>(
        [&](int i) { sums[i * kPrepareThreads] = {}; });
  }
  deltas = reduce_in_warp<Sum, 8>(deltas);
  // Of the eight threads that share some rows, each finishes one.
  static_assert(Copy::kPasses <= 8);
  const int pass = threadIdx.x % 8;
  if (pass < Copy::kPasses) {
    float delta = 0;
    unroll<Copy::kPasses>([&](int i) { delta = i == pass ? deltas[i] : delta; });
    const int row = Copy::row(pass);
    auto* const facts = row_facts(p, a, head, query_tile);
    if (row < count) {
      const int query = sequence.first_query + first + row;
      delta = delta_of(p, a, head, query, delta);
      facts->set(row, matrix(p.row_max, a.row_max, head)(query),
                 matrix(p.row_sum, a.row_sum, head)(query), delta / dropout_gain<float>(p));
      if constexpr (C::kHasSinksGrad) {
        scratch<float>(p, a.deltas_offset)[first_flat<Params>(a, head, sequence) + first + row] =
            delta;
      }
    } else {
      facts->set(row, 0, 0, 0);
    }
  }
}

// Stores a tile of the queries' gradient, once the block's kThreads threads have filled it.
template <int kThreads, class Params, class Arguments, class Staged>
void store_query_grads(const Params& p, const Arguments& a, Staged tile, Word head,
                       int query_tile) {
  using Copy = CopyOf<Element<Params>, kThreads, Staged::kRows>;
  const int query = query_tile * Staged::kRows;
  const Sequence sequence = sequence_of(p, a, head);
  __syncthreads();
  Copy::template store<Config<Params>::kWidth>(
      tile, Copy::passes_within(sequence.queries - query),
      by_query(p.query_grad, a.query_grad, head, sequence).rows_from(query));
}

}  // namespace opweld::attention
