// The middle of a backward on the tensor cores: from a tile's two products to the two left
// operands.
#pragma once

#include "masking.cuh"
#include "softmax.cuh"

namespace opweld::attention {

// Adds a tile's share to the gradients of an additive mask, or of the inputs that a formula
// indexes.
template <class Params, class Arguments, class Bands, class PairOf>
void scatter(const Params& p, const Arguments& a, Word head, const Bands& products, Bands& grads,
             PairOf pair_of) {
  const float gain = dropout_gain<float>(p);
  if constexpr (Config<Params>::kScattersMask) {
    const auto& layout = a.attn_mask_grad;
    const Matrix<float> sums = {
        scratch<float>(p, layout.sums_offset) + layout.head.row_offset(head), layout.row,
        layout.column};
    each(grads, [&](float& grad, int b, int i) {
      const auto [query, key] = pair_of(b, i);
      add_atomically(&sums(query, key), grad * gain, query < int(a.queries) && key < int(a.keys));
    });
  } else {
    const Scoring<Params, Arguments> scoring(p, a, head);
    typename Scoring<Params, Arguments>::Sums sums = {};
    each(grads, [&](float& grad, int b, int i) {
      const auto [query, key] = pair_of(b, i);
      scoring.scatter(sums, products[b][i] * float(a.scale), query, key, grad * gain);
    });
    scoring.flush(sums);
  }
}

// Turns `scores` from products into dropped weights, and `grads` from the weights' gradient into
// that of the scaled products, short of the dropout's gain.
//
// `mask()` scores and masks the products. `await_grads()` fills `grads`, and gives what dropout
// keeps. `row(band, i)` is an element's query within the tile.
template <bool kMayScatter, class Params, class Arguments, class Facts, class Bands>
void differentiate(const Params& p, const Arguments& a, Word head, const Facts& facts, bool large,
                   Bands& scores, Bands& grads, auto row, auto pair_of, auto mask,
                   auto await_grads) {
  using C = Config<Params>;
  constexpr bool kScatters = kMayScatter && (C::kScatters || C::kScattersMask);
  const auto rebuild = [&] {
    mask();
    facts.rebuild(scores, pending_scale<Params>(a), large, row);
  };
  const auto await = [&] {
    const auto keep = await_grads();
    grads = C::kHasOutGrad ? grads : Bands{};
    return keep;
  };
  const auto through_score = [&](float product, int b, int i, float grad) {
    if constexpr (C::kHasSlope) {
      const auto [query, key] = pair_of(b, i);
      const Scoring<Params, Arguments> scoring(p, a, head);
      return scoring.score_grad(product * float(a.scale), query, key, grad);
    }
  };
  // A hidden score's slope may be anything, so a zero is kept apart from it.
  if constexpr (C::kHasSlope && !kScatters) {
    // The slope goes in before the weight, since there are no registers to keep the products in.
    const auto keep = await();
    each(grads, [&](float& grad, int b, int i) {
      const float kept = !C::kRandom || keep[b][i] ? grad : 0;
      grad = through_score(scores[b][i], b, i, kept - facts.delta[row(b, i)]);
    });
    rebuild();
    each(scores, [&](float& weight, int b, int i) {
      grads[b][i] = weight == 0 ? 0 : grads[b][i] * weight;
      weight = !C::kRandom || keep[b][i] ? weight : 0;
    });
  } else {
    const Bands products = scores;
    rebuild();
    facts.template differentiate<C::kRandom>(grads, scores, await(), row);
    if constexpr (kScatters) {
      scatter(p, a, head, products, grads, pair_of);
    }
    if constexpr (C::kHasSlope) {
      each(grads, [&](float& grad, int b, int i) {
        grad = grad == 0 ? 0 : through_score(products[b][i], b, i, grad);
      });
    }
  }
  scores = C::kHasOutGrad ? scores : Bands{};
}

}  // namespace opweld::attention
