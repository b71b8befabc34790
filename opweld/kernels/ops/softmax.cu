// Scaled, masked softmax with dropout. The row stays in registers between its maximum and its
// sum. A hidden position is replaced, never multiplied away, so whatever it holds goes no further.
#include "fused_scale_mask_softmax.cuh"
#include "fused_scale_mask_softmax_dropout.cuh"
#include "fused_scale_mask_softmax_dropout_grad.cuh"
#include "fused_scale_mask_softmax_grad.cuh"
#include "fused_scale_tril_softmax_mask_scale.cuh"
#include "fused_scale_tril_softmax_mask_scale_grad.cuh"
#include "opweld/dropout.cuh"
#include "opweld/math.cuh"
#include "opweld/row.cuh"

using namespace opweld;

// Hands softmax(where(visible, x * scale, fill)) to emit(chunk, values).
template <class Tile, class X, class Visible, class Emit>
void softmax(Row<Tile>& row, X x, Visible visible, double scale, double fill, Emit emit) {
  using Acc = typename Tile::Acc;
  using M = Math<typename Tile::Element>;
  // Toward zero, so that a finite fill stays finite.
  const Acc hidden = kSame<Acc, double> ? fill : __double2float_rz(fill);
  const auto scores =
      row.keep([&](auto c) { return where(visible(c), x(c) * Acc(scale), hidden); });
  constexpr bool kStreamed = Tile::kSweep == Sweep::kStreamed;
  ExpSum<typename Tile::Element> exponentials;
  if constexpr (kStreamed) {  // A second exponential costs less than reading the row again.
    row.each([&](auto c) { exponentials.add(c.inside(), scores(c)); });
    row.combine(exponentials);
  }
  const Acc largest = kStreamed ? exponentials.shift : row.max(scores);
  // A row with nothing visible has weights of exp(-inf - 0), and a total of 0.
  const Acc shift = largest == -infinity() ? 0 : largest;
  const auto weights =
      row.keep([&](auto c) { return map([](Acc s) { return M::exp(s); }, scores(c) - shift); });
  // A score of inf makes the whole row NaN either way.
  const Acc total = kStreamed ? exponentials.sum + 0 * exponentials.sum : row.sum(weights);
  const Acc share = total == 0 ? 0 : M::reciprocal(total);
  row.each([&](auto c) { emit(c, weights(c) * share); });
}

template <class Tile, class Y, class Dy, class Visible, class Dx>
void softmax_grad(Row<Tile>& row, Y y, Dy dy, Visible visible, double scale, const Dx& dx) {
  using Acc = typename Tile::Acc;
  const Acc mean = row.sum([&](auto c) { return y(c) * dy(c); });
  row.each([&](auto c) {
    row.store(dx, c, where(visible(c), y(c) * (dy(c) - mean) * Acc(scale), Acc(0)));
  });
}

// What the two ops with dropout share: they store both outputs, and take a gradient through both.
template <class Tile, class P, class Dropout>
auto store_both(const Row<Tile>& row, const P& p, const Dropout& dropout) {
  return [&](auto c, auto probabilities) {
    row.store(p.softmax_y, c, probabilities);
    row.store(p.y, c, dropout(c, probabilities));
  };
}

template <class Tile, class P, class Dropout, class Dropped, class Direct>
auto add_both(const Row<Tile>& row, const P& p, const Dropout& dropout, Dropped dropped,
              Direct direct) {
  return row.keep([=, &dropout](auto c) {
    return decltype(p.y_grad)::kPresent ? dropout(c, dropped(c)) + direct(c) : direct(c);
  });
}

// How many columns of this row are in the triangle.
template <class Tile, class P>
typename Tile::Column triangle_width(const Row<Tile>& row, const P& p) {
  const Index diagonal = max(-p.sizes.L.value, min(p.diagonal, p.frame.width));
  return max(Index(0), min(p.sizes.L.remainder(row.index()) + diagonal + 1, p.frame.width));
}

template <class V>
void fused_scale_mask_softmax(const FusedScaleMaskSoftmaxParams<V>& p) {
  for (Row<typename V::Tile> row(p.frame); row.exists(); row.advance()) {
    const auto x = row.load(p.x);
    const auto mask = row.load(p.mask);
    softmax(row, x, mask, p.scale, p.fill_value, [&](auto c, auto y) { row.store(p.y, c, y); });
  }
}

template <class V>
void fused_scale_mask_softmax_grad(const FusedScaleMaskSoftmaxGradParams<V>& p) {
  for (Row<typename V::Tile> row(p.frame); row.exists(); row.advance()) {
    const auto y = row.load(p.y);
    const auto dy = row.load(p.y_grad);
    const auto mask = row.load(p.mask);
    softmax_grad(row, y, dy, mask, p.scale, p.x_grad);
  }
}

template <class V>
void fused_scale_mask_softmax_dropout(const FusedScaleMaskSoftmaxDropoutParams<V>& p) {
  const auto dropout = make_dropout<typename V::Tile>(p, p.p);
  for (Row<typename V::Tile> row(p.frame); row.exists(); row.advance()) {
    const auto x = row.load(p.x);
    const auto mask = row.load(p.mask);
    softmax(row, x, mask, p.scale, p.fill_value, store_both(row, p, dropout));
  }
}

template <class V>
void fused_scale_mask_softmax_dropout_grad(const FusedScaleMaskSoftmaxDropoutGradParams<V>& p) {
  const auto dropout = make_dropout<typename V::Tile>(p, p.p);
  for (Row<typename V::Tile> row(p.frame); row.exists(); row.advance()) {
    const auto y = row.load(p.softmax_y);
    const auto dropped = row.load(p.y_grad);
    const auto direct = row.load(p.softmax_y_grad);
    const auto mask = row.load(p.mask);
    softmax_grad(row, y, add_both(row, p, dropout, dropped, direct), mask, p.scale, p.x_grad);
  }
}

template <class V>
void fused_scale_tril_softmax_mask_scale(const FusedScaleTrilSoftmaxMaskScaleParams<V>& p) {
  const auto dropout = make_dropout<typename V::Tile>(p, p.p);
  for (Row<typename V::Tile> row(p.frame); row.exists(); row.advance()) {
    const auto shown = triangle_width(row, p);
    const auto x = row.load_before(p.a, shown);
    softmax(
        row, x, [&](auto c) { return c.before(shown); }, p.tril_scale_value, p.tril_fill_value,
        store_both(row, p, dropout));
  }
}

template <class V>
void fused_scale_tril_softmax_mask_scale_grad(
    const FusedScaleTrilSoftmaxMaskScaleGradParams<V>& p) {
  const auto dropout = make_dropout<typename V::Tile>(p, p.p);
  for (Row<typename V::Tile> row(p.frame); row.exists(); row.advance()) {
    const auto shown = triangle_width(row, p);
    // With a finite fill, the positions above the triangle have weight too.
    const auto weighted = p.tril_fill_value == -infinity() ? shown : p.frame.width;
    const auto y = row.load_before(p.softmax_y, weighted);
    const auto dropped = row.load_before(p.y_grad, weighted);
    const auto direct = row.load_before(p.softmax_y_grad, weighted);
    const auto visible = [&](auto c) { return c.before(shown); };
    softmax_grad(row, y, add_both(row, p, dropout, dropped, direct), visible, p.tril_scale_value,
                 p.a_grad);
  }
}
