// Attention's gradients without the tensor cores. A block owns a piece of one gradient, and adds
// up all that belongs to it in a fixed order, so the results repeat bit for bit.
#pragma once

#include "math_tiles.cuh"

namespace opweld::attention {

// Each query's delta. A block takes 16 queries.
template <class Params, class Arguments>
void row_deltas(const Params& p, const Arguments& a) {
  using Acc = Accumulator<Element<Params>>;
  const Index flat = Index(blockIdx.x) * kSquareLanes + square_row(0);
  const bool exists = flat < a.heads * a.queries;
  Vec<Acc, 1> sum = {};
  const Word head = a.all_queries.quotient(flat);
  const int query = a.all_queries.remainder(flat);
  if (exists) {
    const auto out = matrix(Config<Params>::out_of(p), a.out, head);
    const auto out_grad = matrix(Config<Params>::out_grad_of(p), a.out_grad, head);
    for (int column = square_column(0); column < a.value_width; column += kSquareLanes) {
      sum[0] += widen(out(query, column)) * widen(out_grad(query, column));
    }
  }
  sum = reduce_in_warp<Sum, kSquareLanes>(sum);
  if (exists && square_column(0) == 0) {
    scratch<Acc>(p, a.deltas_offset)[flat] = delta_of(p, a, head, query, sum[0]);
  }
}

template <class Params, class Arguments>
class MathGradientHead : public MathHead<Params, Arguments> {
  using Base = MathHead<Params, Arguments>;
  using Base::a_;
  using Base::index_;
  using Base::p_;
  using Base::scoring_;

 public:
  using Acc = typename Base::Acc;
  using Base::sequence;

  MathGradientHead(const Params& p, const Arguments& a, Word index) : Base(p, a, index) {}

  Square<Acc> dropped_weights(int query, int key) const {
    Square<Acc> dropped = weights(Base::products(query, key), query, key);
    Base::drop(dropped, Base::kept(query, key), dropout_gain<Acc>(p_));
    return dropped;
  }

  // It leaves the products in `products`.
  Square<Acc> score_grads(int query, int key, Square<Acc>& products) const {
    Square<Acc> grads = Base::dots(Base::out_grads(), query, Base::values(), key, a_.value_width);
    Base::drop(grads, Base::kept(query, key), dropout_gain<Acc>(p_));
    const Acc* deltas =
        scratch<Acc>(p_, a_.deltas_offset) + first_flat<Params>(a_, index_, sequence);
    unroll<4>([&](int i) { grads[i] = grads[i] - deltas[clamped(query, i)]; });
    products = Base::products(query, key);
    return grads * weights(products, query, key);
  }

  // The gradient of the scaled products. A hidden score's slope may be anything.
  Square<Acc> product_grads(int query, int key) const {
    Square<Acc> products;
    Square<Acc> grads = score_grads(query, key, products);
    if constexpr (Config<Params>::kHasSlope) {
      each_in_square([&](int i, int j) {
        const Acc passed =
            scoring_.score_grad(products[i][j] * Acc(a_.scale), query + square_row(i),
                                key + square_column(j), grads[i][j]);
        grads[i][j] = grads[i][j] == 0 ? 0 : passed;
      });
    }
    return grads;
  }

  void scatter(int query, int key) const {
    Square<Acc> products;
    const Square<Acc> grads = score_grads(query, key, products);
    typename Scoring<Params, Arguments>::Sums sums = {};
    each_in_square([&](int i, int j) {
      scoring_.scatter(sums, products[i][j] * Acc(a_.scale), query + square_row(i),
                       key + square_column(j), grads[i][j]);
    });
    scoring_.flush(sums);
  }

 private:
  int clamped(int query, int i) const { return min(query + square_row(i), sequence.queries - 1); }

  Square<Acc> weights(const Square<Acc>& products, int query, int key) const {
    Square<Acc> square = Base::scores(products, query, key);
    unroll<4>([&](int i) {
      const Acc row_max = by_query(p_.row_max, a_.row_max, index_, sequence)(clamped(query, i));
      const Acc row_sum = by_query(p_.row_sum, a_.row_sum, index_, sequence)(clamped(query, i));
      const Acc factor = normalizer(row_sum, Acc(1));
      unroll<4>([&](int j) {
        const Acc below = square[i][j] - (row_sum == 0 ? 0 : row_max);
        // Another kernel may have rounded the maximum differently.
        square[i][j] = exp(below > 0 ? 0 : below) * factor;
      });
    });
    return square;
  }
};

// A gradient that has a row for each query, or with kByKey for each key. `add(head, row, column,
// sums)` adds one head's terms to kSlabs squares that lie side by side.
template <bool kByKey, class Params, class Arguments, class Tensor, class Layout, class Add>
void gather_gradient(const Params& p, const Arguments& a, const Tensor& grad, const Layout& layout,
                     int width, double factor, Add add) {
  using Acc = Accumulator<Element<Params>>;
  constexpr int kSlabs = Config<Params>::kSlabs;
  const Piece<kSlabs * kSquare> piece(layout.tiles, width);
  const Tile tile = kByKey ? tile_of_keys(p, a, piece.matrix, piece.slot)
                           : tile_of_queries(p, a, piece.matrix, piece.slot);
  if (!exists<Params>(tile)) {
    return;
  }
  const int row = tile.index * kSquare;
  Vec<Square<Acc>, kSlabs> sums = {};
  for (int member = 0; member < layout.members; ++member) {
    add(MathGradientHead(p, a, reader(layout, tile.head, member)), row, piece.column, sums);
  }
  const Word head = reader(layout, tile.head, 0);
  const Sequence s = sequence_of(p, a, head);
  const auto target = kByKey ? by_key(grad, layout, head, s) : by_query(grad, layout, head, s);
  unroll<kSlabs>([&](int slab) {
    store_square(target, row, piece.column + slab * kSquare, kByKey ? s.all_keys : s.queries, width,
                 sums[slab] * Acc(factor));
  });
}

template <Depth kWeights, class Head, class Sums, class Weights, class Right>
void add_to_slabs(const Head& head, Sums& sums, const Weights& weights, Right right, int row,
                  int column) {
  unroll<kLength<Sums>>([&](int slab) {
    head.template add_weighted<kWeights>(sums[slab], weights, right, row, column + slab * kSquare);
  });
}

template <class Params, class Arguments>
void gather_query_gradient(const Params& p, const Arguments& a) {
  const auto add = [&](const auto& head, int query, int column, auto& sums) {
    head.across(query, [&](int key) {
      add_to_slabs<Depth::kAlongRows>(head, sums, head.product_grads(query, key), head.keys(), key,
                                      column);
    });
  };
  gather_gradient<false>(p, a, p.query_grad, a.query_grad, a.width, a.scale, add);
}

template <class Params, class Arguments>
void gather_key_gradient(const Params& p, const Arguments& a) {
  const auto add = [&](const auto& head, int key, int column, auto& sums) {
    head.down(key, [&](int query) {
      add_to_slabs<Depth::kDownColumns>(head, sums, head.product_grads(query, key), head.queries(),
                                        query, column);
    });
  };
  gather_gradient<true>(p, a, p.key_grad, a.key_grad, a.width, a.scale, add);
}

template <class Params, class Arguments>
void gather_value_gradient(const Params& p, const Arguments& a) {
  const auto add = [&](const auto& head, int key, int column, auto& sums) {
    head.down(key, [&](int query) {
      add_to_slabs<Depth::kDownColumns>(head, sums, head.dropped_weights(query, key),
                                        head.out_grads(), query, column);
    });
  };
  gather_gradient<true>(p, a, p.value_grad, a.value_grad, a.value_width, 1, add);
}

// For the inputs that a formula indexes, which alone are summed atomically. A block takes 64
// queries.
template <class Params, class Arguments>
void scatter_gradients(const Params& p, const Arguments& a) {
  const MathGradientHead head(p, a, a.query_tiles.quotient(blockIdx.x));
  const int query = a.query_tiles.remainder(blockIdx.x) * kSquare;
  head.across(query, [&](int key) { head.scatter(query, key); });
}

// A mask with one row or one column takes the sum of all the scores' gradients along that axis.
template <class Params, class Arguments>
void mask_gradient(const Params& p, const Arguments& a) {
  using Acc = Accumulator<Element<Params>>;
  const auto& layout = a.attn_mask_grad;
  const Piece<kSquare> piece(ceil_div(layout.rows, kSquare), layout.columns);
  const int first = piece.slot * kSquare;
  const int query_end = layout.rows == 1 ? a.queries : first + 1;
  const int key_end = layout.columns == 1 ? a.keys : piece.column + 1;
  Square<double> sum = {};
  for (int member = 0; member < layout.members; ++member) {
    const MathGradientHead head(p, a, reader(layout, piece.matrix, member));
    for (int query = first; query < query_end; query += kSquare) {
      const int seen = min(key_end, key_end_of<Params>(head.sequence, query + kSquare - 1));
      for (int key = piece.column; key < seen; key += kSquare) {
        Square<Acc> products;
        sum = sum + head.score_grads(query, key, products);
      }
    }
  }
  auto& staged = Staged<double>::number(0);
  const auto add_up = [&](auto element) {
    __syncthreads();
    staged.fill([&](int i, int j) { return sum[i][j]; });
    __syncthreads();
    sum = {};
#pragma unroll 1
    for (int k = 0; k < kSquare; ++k) {
      each_in_square([&](int i, int j) { sum[i][j] += element(i, j, k); });
    }
  };
  if (layout.rows == 1) {
    add_up([&](int, int j, int k) { return staged.at[k][square_column(j)]; });
  }
  if (layout.columns == 1) {
    add_up([&](int i, int, int k) { return staged.at[square_row(i)][k]; });
  }
  Square<Acc> rounded;
  each_in_square([&](int i, int j) { rounded[i][j] = sum[i][j]; });
  store_square(matrix(p.attn_mask_grad, layout, reader(layout, piece.matrix, 0)), first,
               piece.column, layout.rows, layout.columns, rounded);
}

}  // namespace opweld::attention
