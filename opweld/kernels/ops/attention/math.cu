// The `math` backend's forward: an online softmax over squares of 64 x 64 scores.
//
// A block takes 64 queries, and up to kSlabs squares of their output. Wider values take more
// blocks, each of which works out the scores again.
#include "math_gradients.cuh"

using opweld::attention::gather_key_gradient;
using opweld::attention::gather_query_gradient;
using opweld::attention::gather_value_gradient;
using opweld::attention::mask_gradient;
using opweld::attention::row_deltas;

template <class Params, class Arguments>
void forward(const Params& p, const Arguments& a) {
  using namespace opweld;
  using namespace opweld::attention;
  using Acc = Accumulator<Element<Params>>;
  constexpr int kSlabs = Config<Params>::kSlabs;
  const Piece<kSlabs * kSquare> piece(a.queries, a.value_width);
  const MathHead head(p, a, piece.matrix);
  auto row_max = generate<4>([](int) { return Acc(-infinity()); });
  Vec<Acc, 4> row_sum = {};
  Vec<Square<Acc>, kSlabs> out = {};
  for (int key = 0; key < key_end_of<Params>(a, piece.row + kSquare - 1); key += kSquare) {
    Square<Acc> weights = head.scores(piece.row, key);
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
    head.drop(weights, head.kept(piece.row, key), 1);
    add_to_slabs<Depth::kAlongRows>(head, out, weights, head.values(), key, piece.column);
  }
  row_sum = reduce_in_warp<Sum, kSquareLanes>(row_sum);
  const auto factors = normalizer(row_sum, dropout_gain<Acc>(p));
  unroll<kSlabs>([&](int slab) {
    store_square(matrix(p.out, a.out, piece.matrix), piece.row, piece.column + slab * kSquare,
                 a.queries, a.value_width, out[slab] * factors);
  });
  unroll<4>([&](int i) {
    const int query = piece.row + square_row(i);
    if (piece.column + square_column(0) == 0 && query < a.queries) {
      store_statistics(p, piece.matrix * a.queries + query, row_max[i], row_sum[i]);
    }
  });
}
