// Bias, activation and dropout. With no reduction along the row, a wide row is split
// over blocks. Only a bias's gradient ties rows together.
#include "fused_dropout_act_bias.cuh"
#include "fused_dropout_act_bias_grad.cuh"
#include "opweld/column_sums.cuh"
#include "opweld/dropout.cuh"
#include "opweld/math.cuh"
#include "opweld/row.cuh"

using namespace opweld;

template <class V>
void fused_dropout_act_bias(const FusedDropoutActBiasParams<V>& p) {
  using Tile = typename V::Tile;
  using Act = Activation<typename Tile::Element, FusedDropoutActBiasParams<V>::activation>;
  const auto dropout = make_dropout<Tile>(p);
  Row<Tile> row(p.frame);
  const auto bias = row.weight(p.bias);
  for (; row.exists(); row.advance()) {
    const auto x = row.load(p.x);
    row.each([&](auto c) {
      row.store(p.out, c, dropout(c, map([](auto z) { return Act::value(z); }, x(c) + bias(c))));
    });
  }
}

template <class V>
void fused_dropout_act_bias_grad(const FusedDropoutActBiasGradParams<V>& p) {
  using Tile = typename V::Tile;
  using Act = Activation<typename Tile::Element, FusedDropoutActBiasGradParams<V>::activation>;
  const auto dropout = make_dropout<Tile>(p);
  const auto sums = column_sums<Tile>(p.frame, p.bias_grad);
  Row<Tile> row(p.frame);
  const auto bias = row.weight(p.bias);
  for (; row.exists(); row.advance()) {
    const auto x = row.load(p.x);
    const auto dy = row.load(p.out_grad);
    row.each([&](auto c) {
      // The mask goes on last, so that a dropped element's gradient is 0 whatever x holds.
      const auto dx = dropout(
          c, map([](auto z, auto g) { return Act::gradient(z, g); }, x(c) + bias(c), dy(c)));
      row.store(p.x_grad, c, dx);
      sums.template add<0>(c, dx);
    });
  }
  sums.flush();
}

template <class V>
void finish(const FusedDropoutActBiasGradParams<V>& p) {
  finish_column_sums<typename V::Tile>(p.frame, p.bias_grad);
}
