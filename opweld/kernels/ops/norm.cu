// LayerNorm with what comes before it fused in. The row stays in registers, so the variance is
// taken about the mean at no cost in traffic. The gradient needs only the normalised row: it is
// bounded, where the sum that it came from can overflow half precision.
#include "fused_bias_dropout_residual_layer_norm.cuh"
#include "fused_bias_dropout_residual_layer_norm_grad.cuh"
#include "opweld/column_sums.cuh"
#include "opweld/dropout.cuh"
#include "opweld/math.cuh"
#include "opweld/row.cuh"
#include "skip_layernorm.cuh"
#include "skip_layernorm_grad.cuh"

using namespace opweld;

// Stores out = normalized * scale + bias, where normalized = (h - mean) * inv_std. Gives the mean.
template <class Tile, class P, class H, class Scale, class Bias, class Out>
auto layer_norm(Row<Tile>& row, const P& p, H sum, double epsilon, Scale scale, Bias bias,
                const Out& out) {
  using Acc = typename Tile::Acc;
  const auto h = row.keep(sum);
  const Acc per_column = Math<Acc>::reciprocal(row.width());
  const Acc rough_mean = row.sum(h) * per_column;
  const auto centred = row.keep([&](auto c) { return h(c) - rough_mean; });
  // The first moment is what rounding left of the mean. It matters when the mean dwarfs the spread.
  const auto moments =
      row.sum(centred, [&](auto c) { return centred(c) * centred(c); }) * per_column;
  const Acc variance = moments[1] - moments[0] * moments[0];
  const Acc inv_std = rsqrt((variance < 0 ? 0 : variance) + Acc(epsilon));

  row.each([&](auto c) {
    const auto normalized = (centred(c) - moments[0]) * inv_std;
    row.store(out, c, normalized * scale(c) + bias(c));
    row.store(p.normalized, c, normalized);
  });
  row.store(p.inv_std, inv_std);
  return rough_mean + moments[0];
}

// Adds to the gradients of the scale and the bias, which are sums 0 and 1, and hands the gradient
// of the normalised sum to emit(chunk, values).
template <class Tile, class Dy, class Normalized, class Scale, class Sums, class Emit>
void layer_norm_grad(Row<Tile>& row, Dy dy, Normalized normalized, typename Tile::Acc inv_std,
                     Scale scale, const Sums& sums, Emit emit) {
  const auto scaled = [&](auto c) { return dy(c) * scale(c); };
  const auto projection = [&](auto c) {
    // In this pass, so that the next needs only `scaled` and `normalized` in registers.
    sums.template add<0>(c, dy(c) * normalized(c));
    sums.template add<1>(c, dy(c));
    return scaled(c) * normalized(c);
  };
  const auto means =
      row.sum(scaled, projection) * Math<typename Tile::Acc>::reciprocal(row.width());
  // A lone column has no gradient, but a fused multiply-add would leave its product's rounding.
  const auto factor = row.width() > 1 ? inv_std : 0;
  row.each([&](auto c) { emit(c, (scaled(c) - means[0] - normalized(c) * means[1]) * factor); });
}

template <class V>
void fused_bias_dropout_residual_layer_norm(const FusedBiasDropoutResidualLayerNormParams<V>& p) {
  using Tile = typename V::Tile;
  const auto dropout = make_dropout<Tile>(p);
  Row<Tile> row(p.frame);
  const auto bias = row.weight(p.bias);
  const auto ln_scale = row.weight(p.ln_scale, 1);
  const auto ln_bias = row.weight(p.ln_bias);
  for (; row.exists(); row.advance()) {
    const auto x = row.load(p.x);
    const auto residual = row.load(p.residual);
    const auto sum = [&](auto c) { return residual(c) + dropout(c, x(c) + bias(c)); };
    layer_norm(row, p, sum, p.ln_epsilon, ln_scale, ln_bias, p.y);
  }
}

template <class V>
void fused_bias_dropout_residual_layer_norm_grad(
    const FusedBiasDropoutResidualLayerNormGradParams<V>& p) {
  using Tile = typename V::Tile;
  const auto dropout = make_dropout<Tile>(p);
  const auto sums = column_sums<Tile>(p.frame, p.ln_scale_grad, p.ln_bias_grad, p.bias_grad);
  Row<Tile> row(p.frame);
  const auto ln_scale = row.weight(p.ln_scale, 1);
  for (; row.exists(); row.advance()) {
    const auto dy = row.load(p.y_grad);
    const auto normalized = row.load(p.normalized);
    layer_norm_grad(row, dy, normalized, row.scalar(p.inv_std), ln_scale, sums,
                    [&](auto c, auto dh) {
                      const auto dx = dropout(c, dh);
                      row.store(p.residual_grad, c, dh);
                      row.store(p.x_grad, c, dx);
                      sums.template add<2>(c, dx);
                    });
  }
  sums.flush();
}

template <class V>
void finish(const FusedBiasDropoutResidualLayerNormGradParams<V>& p) {
  finish_column_sums<typename V::Tile>(p.frame, p.ln_scale_grad, p.ln_bias_grad, p.bias_grad);
}

template <class V>
void skip_layernorm(const SkipLayernormParams<V>& p) {
  Row<typename V::Tile> row(p.frame);
  const auto scale = row.weight(p.scale, 1);
  const auto bias = row.weight(p.bias);
  for (; row.exists(); row.advance()) {
    const auto x = row.load(p.x);
    const auto y = row.load(p.y);
    const auto sum = [&](auto c) { return x(c) + y(c); };
    row.store(p.mean, layer_norm(row, p, sum, p.epsilon, scale, bias, p.out));
  }
}

template <class V>
void skip_layernorm_grad(const SkipLayernormGradParams<V>& p) {
  using Tile = typename V::Tile;
  const auto sums = column_sums<Tile>(p.frame, p.scale_grad, p.bias_grad);
  Row<Tile> row(p.frame);
  const auto scale = row.weight(p.scale, 1);
  for (; row.exists(); row.advance()) {
    const auto dy = row.load(p.out_grad);
    const auto saved = row.load(p.normalized);
    const auto x = row.load(p.x);
    const auto mean = row.scalar(p.mean);
    const auto inv_std = row.scalar(p.inv_std);
    const auto normalized = [&](auto c) {
      return V::normalized::kPresent ? saved(c) : (x(c) - mean) * inv_std;
    };
    layer_norm_grad(row, dy, normalized, inv_std, scale, sums, [&](auto c, auto dh) {
      row.store(p.sum_grad, c, dh);
      row.store(p.y_grad, c, dh);
    });
  }
  sums.flush();
}

template <class V>
void finish(const SkipLayernormGradParams<V>& p) {
  finish_column_sums<typename V::Tile>(p.frame, p.scale_grad, p.bias_grad);
}
