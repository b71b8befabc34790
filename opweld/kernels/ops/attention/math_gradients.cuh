// Attention's gradients without the tensor cores. A block owns a piece of one gradient, and adds
// up all that belongs to it in a fixed order, so the results repeat bit for bit.
#pragma once

#include "math_tiles.cuh"

namespace opweld::attention {

// The sum of out * out_grad for each query. A block takes 16 queries.
template <class Params, class Arguments>
void row_deltas(const Params& p, const Arguments& a) {
  using Acc = Accumulator<Element<Params>>;
  const Index flat = Index(blockIdx.x) * kSquareLanes + square_row(0);
  const bool exists = flat < a.heads * a.queries;
  Vec<Acc, 1> sum = {};
  if (exists) {
    const Word head = p.sizes.L.quotient(flat);
    const int query = p.sizes.L.remainder(flat);
    const auto out = matrix(p.out, a.out, head);
    const auto out_grad = matrix(p.out_grad, a.out_grad, head);
    for (int column = square_column(0); column < a.value_width; column += kSquareLanes) {
      sum[0] += widen(out(query, column)) * widen(out_grad(query, column));
    }
  }
  sum = reduce_in_warp<Sum, kSquareLanes>(sum);
  if (exists && square_column(0) == 0) {
    scratch<Acc>(p, a.deltas_offset)[flat] = sum[0];
  }
}

template <class Params, class Arguments>
class MathGradientHead : public MathHead<Params, Arguments> {
  using Base = MathHead<Params, Arguments>;
  using Base::a_;
  using Base::index_;
  using Base::p_;

 public:
  using Acc = typename Base::Acc;

  MathGradientHead(const Params& p, const Arguments& a, Word index) : Base(p, a, index) {}

  Square<Acc> dropped_weights(int query, int key) const {
    Square<Acc> dropped = weights(query, key);
    Base::drop(dropped, Base::kept(query, key), dropout_gain<Acc>(p_));
    return dropped;
  }

  Square<Acc> score_grads(int query, int key) const {
    Square<Acc> grads = Base::dots(Base::out_grads(), query, Base::values(), key, a_.value_width);
    Base::drop(grads, Base::kept(query, key), dropout_gain<Acc>(p_));
    const Acc* deltas = scratch<Acc>(p_, a_.deltas_offset) + index_ * a_.queries;
    unroll<4>([&](int i) { grads[i] = grads[i] - deltas[clamped(query, i)]; });
    return grads * weights(query, key);
  }

 private:
  int clamped(int query, int i) const { return min(query + square_row(i), int(a_.queries) - 1); }

  Square<Acc> weights(int query, int key) const {
    Square<Acc> square = Base::scores(query, key);
    unroll<4>([&](int i) {
      const Acc row_max = matrix(p_.row_max, a_.row_max, index_)(clamped(query, i));
      const Acc row_sum = matrix(p_.row_sum, a_.row_sum, index_)(clamped(query, i));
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

// A gradient with `rows` x `width` in each matrix. `add(head, row, column, sums)` adds one head's
// terms to kSlabs squares that lie side by side.
template <class Params, class Arguments, class Tensor, class Layout, class Add>
void gather_gradient(const Params& p, const Arguments& a, const Tensor& grad, const Layout& layout,
                     int rows, int width, double factor, Add add) {
  using Acc = Accumulator<Element<Params>>;
  constexpr int kSlabs = Config<Params>::kSlabs;
  const Piece<kSlabs * kSquare> piece(rows, width);
  Vec<Square<Acc>, kSlabs> sums = {};
  for (int member = 0; member < layout.members; ++member) {
    add(MathGradientHead(p, a, reader(layout, piece.matrix, member)), piece.row, piece.column,
        sums);
  }
  const auto target = matrix(grad, layout, reader(layout, piece.matrix, 0));
  unroll<kSlabs>([&](int slab) {
    store_square(target, piece.row, piece.column + slab * kSquare, rows, width,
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
int first_square_of(const Arguments& a, int key) {
  return first_query_of<Params>(a, key) / kSquare * kSquare;
}

template <class Params, class Arguments>
void gather_query_gradient(const Params& p, const Arguments& a) {
  gather_gradient(p, a, p.query_grad, a.query_grad, a.queries, a.width, a.scale,
                  [&](const auto& head, int query, int column, auto& sums) {
                    for (int key = 0; key < key_end_of<Params>(a, query + kSquare - 1);
                         key += kSquare) {
                      add_to_slabs<Depth::kAlongRows>(head, sums, head.score_grads(query, key),
                                                      head.keys(), key, column);
                    }
                  });
}

template <class Params, class Arguments>
void gather_key_gradient(const Params& p, const Arguments& a) {
  gather_gradient(p, a, p.key_grad, a.key_grad, p.sizes.S.value, a.width, a.scale,
                  [&](const auto& head, int key, int column, auto& sums) {
                    for (int query = first_square_of<Params>(a, key); query < a.queries;
                         query += kSquare) {
                      add_to_slabs<Depth::kDownColumns>(head, sums, head.score_grads(query, key),
                                                        head.queries(), query, column);
                    }
                  });
}

template <class Params, class Arguments>
void gather_value_gradient(const Params& p, const Arguments& a) {
  gather_gradient(
      p, a, p.value_grad, a.value_grad, p.sizes.S.value, a.value_width, 1,
      [&](const auto& head, int key, int column, auto& sums) {
        for (int query = first_square_of<Params>(a, key); query < a.queries; query += kSquare) {
          add_to_slabs<Depth::kDownColumns>(head, sums, head.dropped_weights(query, key),
                                            head.out_grads(), query, column);
        }
      });
}

// A mask with one row or one column takes the sum of all the scores' gradients along that axis.
template <class Params, class Arguments>
void mask_gradient(const Params& p, const Arguments& a) {
  using Acc = Accumulator<Element<Params>>;
  const auto& layout = a.attn_mask_grad;
  const Piece<kSquare> piece(layout.rows, layout.columns);
  const int query_end = layout.rows == 1 ? a.queries : piece.row + 1;
  const int key_end = layout.columns == 1 ? a.keys : piece.column + 1;
  Square<double> sum = {};
  for (int member = 0; member < layout.members; ++member) {
    const MathGradientHead head(p, a, reader(layout, piece.matrix, member));
    for (int query = piece.row; query < query_end; query += kSquare) {
      const int seen = min(key_end, key_end_of<Params>(a, query + kSquare - 1));
      for (int key = piece.column; key < seen; key += kSquare) {
        sum = sum + head.score_grads(query, key);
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
  store_square(matrix(p.attn_mask_grad, layout, reader(layout, piece.matrix, 0)), piece.row,
               piece.column, layout.rows, layout.columns, rounded);
}

}  // namespace opweld::attention
