// The `math` backend's forward: an online softmax over squares of 64 x 64 scores.
//
// A block takes 64 queries, and up to kSlabs squares of their output. Wider values take more
// blocks, each of which works out the scores again.
#include "math_gradients.cuh"

using namespace opweld;
using namespace opweld::attention;

template <class Params, class Arguments>
void forward(const Params& p, const Arguments& a) {
  using Acc = Accumulator<Element<Params>>;
  constexpr int kSlabs = Config<Params>::kSlabs;
  const Piece<kSlabs * kSquare> piece(a.query_tiles.value, a.value_width);
  const Tile tile = tile_of_queries(p, a, piece.matrix, piece.slot);
  if (!exists<Params>(tile)) {
    return;
  }
  const int first = tile.index * kSquare;
  const MathHead head(p, a, tile.head);
  auto row_max = generate<4>([](int) { return Acc(-infinity()); });
  Vec<Acc, 4> row_sum = {};
  Vec<Square<Acc>, kSlabs> out = {};
  head.across(first, [&](int key) {
    Square<Acc> weights = head.scores(head.products(first, key), first, key);
    const auto before = row_max;
    row_max = reduce_in_warp<Max, kSquareLanes>(
        generate<4>([&](int i) { return Max::combine(before[i], fold<Max>(weights[i])); }));
    unroll<4>([&](int i) {
      const Acc base = row_max[i] == -infinity() ? 0 : row_max[i];
      const Acc decay = exp(before[i] - base);
      weights[i] = map([&](Acc score) { return exp(score - base); }, weights[i]);
      row_sum[i] = row_sum[i] * decay + fold<Sum>(weights[i]);
      unroll<kSlabs>([&](int slab) { out[slab][i] = out[slab][i] * decay; });
    });
    head.drop(weights, head.kept(first, key), 1);
    add_to_slabs<Depth::kAlongRows>(head, out, weights, head.values(), key, piece.column);
  });
  row_sum = reduce_in_warp<Sum, kSquareLanes>(row_sum);
  const auto factors = generate<4>([&](int i) {
    RowEnd<Acc> end = {row_max[i], row_sum[i]};
    const Acc factor = end.close(p, a, tile.head, head.sequence);
    const int query = first + square_row(i);
    if (piece.column + square_column(0) == 0 && query < head.sequence.queries) {
      end.store(p, first_flat<Params>(a, tile.head, head.sequence) + query);
    }
    return factor;
  });
  const auto target = by_query(Config<Params>::out_of(p), a.out, tile.head, head.sequence);
  unroll<kSlabs>([&](int slab) {
    store_square(target, first, piece.column + slab * kSquare, head.sequence.queries, a.value_width,
                 out[slab] * factors);
  });
}
