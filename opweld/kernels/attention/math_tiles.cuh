// Attention without the tensor cores, for any dtype, head size and layout.
//
// A block of 16 x 16 threads works on squares of 64 x 64, in float32 or float64. Thread (y, x)
// holds the 4 x 4 elements at rows y + 16 i and columns x + 16 j, so that half a warp shares each
// row. Two squares in shared memory stage the operands of each product.
#pragma once

#include "masking.cuh"
#include "softmax.cuh"

namespace opweld::attention {

constexpr int kSquare = 64;
constexpr int kSquareLanes = 16;
constexpr int kSquareThreads = kSquareLanes * kSquareLanes;

template <class Acc>
using Square = Vec<Vec<Acc, 4>, 4>;

inline int square_row(int i) { return threadIdx.x / kSquareLanes + i * kSquareLanes; }
inline int square_column(int j) { return threadIdx.x % kSquareLanes + j * kSquareLanes; }

template <class F>
void each_in_square(F f) {
  unroll<16>([&](int e) { f(e / 4, e % 4); });
}

// A square in shared memory. The padding spreads a column's vectors over the banks.
template <class Acc>
struct alignas(16) Staged {
  Acc at[kSquare][kSquare + 4];

  static Staged& number(int index) { return dynamic_shared<Staged>()[index]; }

  template <class F>
  void fill(F element) {
    each_in_square([&](int i, int j) { at[square_row(i)][square_column(j)] = element(i, j); });
  }

  // From a matrix, at (row, column), with zeros beyond `width` and for the rows not `wanted`.
  template <class Source, class Wanted>
  void fill(const Source& source, int row, int column, int width, Wanted wanted) {
    const auto rows = generate<4>([&](int i) { return wanted(row + square_row(i)); });
    fill([&](int i, int j) {
      const int c = column + square_column(j);
      return rows[i] && c < width ? Acc(widen(source(row + square_row(i), c))) : Acc(0);
    });
  }
};

// sum += left times right, once `stage(left, right)` has filled them.
template <Depth kLeft, Depth kRight, class Acc, class Stage>
void add_product(Square<Acc>& sum, int depth, Stage stage) {
  auto& left = Staged<Acc>::number(0);
  auto& right = Staged<Acc>::number(1);
  __syncthreads();
  stage(left, right);
  __syncthreads();
  // Runs of terms, and then squares, are summed apart, so that a long sum rounds less.
  constexpr int kRun = kVectorBytes * 2 / sizeof(Acc);
  Square<Acc> part = {};
#pragma unroll 1
  for (int first = 0; first < min(depth, kSquare); first += kRun) {
    Square<Acc> run = {};
    unroll<kRun>([&](int step) {
      const int k = first + step;
      each_in_square([&](int i, int j) {
        const int row = square_row(i);
        const int column = square_column(j);
        run[i][j] += (kLeft == Depth::kAlongRows ? left.at[row][k] : left.at[k][row]) *
                     (kRight == Depth::kAlongRows ? right.at[column][k] : right.at[k][column]);
      });
    });
    part = part + run;
  }
  sum = sum + part;
}

// One head's inputs.
template <class Params, class Arguments>
class MathHead {
 public:
  using Acc = Accumulator<Element<Params>>;

  MathHead(const Params& p, const Arguments& a, Word index)
      : sequence(sequence_of(p, a, index)),
        p_(p),
        a_(a),
        index_(index),
        scoring_(p, a, index),
        mask_(p, a, index),
        dropout_(p, a) {}

  const Sequence sequence;

  auto queries() const { return stage_queries(p_.query, a_.query, a_.width); }
  auto out_grads() const {
    const int width = Config<Params>::kHasOutGrad ? a_.value_width : 0;
    return stage_queries(Config<Params>::out_grad_of(p_), a_.out_grad, width);
  }
  auto keys() const { return stage_keys(keys_of(p_, a_, index_, sequence), a_.width); }
  auto values() const { return stage_keys(values_of(p_, a_, index_, sequence), a_.value_width); }

  // Calls f(key) on each square in which the queries from `query` on may see a key.
  template <class F>
  void across(int query, F f) const {
    const int end = key_end_of<Params>(sequence, query + kSquare - 1);
    for (int key = key_begin_of<Params>(sequence, query) / kSquare * kSquare; key < end;
         key += kSquare) {
      if (may_show(query, key)) {
        f(key);
      }
    }
  }

  template <class F>
  void down(int key, F f) const {
    const int first = query_begin_of<Params>(sequence, key);
    const int end =
        first < sequence.queries ? query_end_of<Params>(sequence, key + kSquare - 1) : 0;
    for (int query = first / kSquare * kSquare; query < end; query += kSquare) {
      if (may_show(query, key)) {
        f(query);
      }
    }
  }

  // left[query] . right[key] for a square of queries and keys.
  template <class Left, class Right>
  static Square<Acc> dots(Left left, int query, Right right, int key, int width) {
    Square<Acc> sum = {};
    for (int column = 0; column < width; column += kSquare) {
      add_product<Depth::kAlongRows, Depth::kAlongRows>(sum, width - column, [&](auto& l, auto& r) {
        left(l, query, column);
        right(r, key, column);
      });
    }
    return sum;
  }

  // sum += weights times the square of `right` at (row, column).
  template <Depth kWeights, class Right>
  static void add_weighted(Square<Acc>& sum, const Square<Acc>& weights, Right right, int row,
                           int column) {
    add_product<kWeights, Depth::kDownColumns>(sum, kSquare, [&](auto& l, auto& r) {
      l.fill([&](int i, int j) { return weights[i][j]; });
      right(r, row, column);
    });
  }

  Square<Acc> products(int query, int key) const {
    return dots(queries(), query, keys(), key, a_.width);
  }

  Square<Acc> scores(Square<Acc> square, int query, int key) const {
    each_in_square([&](int i, int j) {
      const int q = query + square_row(i);
      const int k = key + square_column(j);
      const bool seen = q < sequence.queries && k < key_end_of<Params>(sequence, q) &&
                        (!Config<Params>::kHasLower || k >= key_begin_of<Params>(sequence, q));
      Acc scale = a_.scale;
      if constexpr (Config<Params>::kScores) {
        square[i][j] = scoring_.score(square[i][j] * scale, q, k);
        scale = 1;
      }
      square[i][j] = seen ? masked(square[i][j], scale, mask_(q, k)) : Acc(-infinity());
    });
    return square;
  }

  // Bit 4 i + j says whether dropout keeps element (i, j).
  Word kept(int query, int key) const {
    Word bits = 0;
#pragma unroll 1
    for (int e = 0; e < 16; ++e) {
      bits |= dropout_.keeps(index_, query + square_row(e / 4), key + square_column(e % 4)) << e;
    }
    return Config<Params>::kRandom ? bits : ~0u;
  }

  static void drop(Square<Acc>& square, Word kept, Acc gain) {
    each_in_square(
        [&](int i, int j) { square[i][j] = kept >> (4 * i + j) & 1 ? square[i][j] * gain : 0; });
  }

 protected:
  const Params& p_;
  const Arguments& a_;
  const Word index_;
  const Scoring<Params, Arguments> scoring_;

 private:
  bool may_show(int query, int key) const {
    if constexpr (Config<Params>::kMasks) {
      return scoring_.coverage(query, query + kSquare - 1, key, key + kSquare - 1).shows_some;
    } else {
      return true;
    }
  }

  // Functions (staged, row, column) that stage a square of an input.
  template <class Tensor, class Layout>
  auto stage_queries(const Tensor& tensor, const Layout& layout, int width) const {
    const auto source = by_query(tensor, layout, index_, sequence);
    return [this, width, source](auto& to, int row, int column) {
      to.fill(source, row, column, width, [&](int query) { return query < sequence.queries; });
    };
  }

  template <class Source>
  auto stage_keys(Source source, int width) const {
    return [this, width, source](auto& to, int row, int column) {
      to.fill(source, row, column, width, [&](int key) {
        const bool is_kept = !Config<Params>::kCached || key >= first_kept_key<Params>(sequence);
        return is_kept && key < sequence.keys && !(kPadded<Params> && hides(mask_(0, key)));
      });
    };
  }

  const MaskFor<Params, Arguments> mask_;
  const DropoutFor<Params> dropout_;
};

template <class T, class Acc>
void store_square(const Matrix<T>& target, int row, int column, int rows, int columns,
                  const Square<Acc>& square) {
  each_in_square([&](int i, int j) {
    if (row + square_row(i) < rows && column + square_column(j) < columns) {
      target(row + square_row(i), column + square_column(j)) = narrow<T>(square[i][j]);
    }
  });
}

// The block's share of matrices that are cut into pieces of 64 rows and kColumns columns.
template <int kColumns>
struct Piece {
  Piece(Word down, int columns) {
    const Word across = max(ceil_div(columns, kColumns), 1);
    column = blockIdx.x % across * kColumns;
    slot = blockIdx.x / across % down;
    matrix = blockIdx.x / across / down;
  }

  Word matrix;
  int slot;
  int column;
};

}  // namespace opweld::attention
