// How the Hopper backward sums the queries' gradient over the tiles of keys.
//
// As a rule, blocks share a head. Each warp adds its band to float32 sums with a bulk reduction,
// `prepare` zeroes those beforehand, and `round_query_sums` rounds them afterwards.
//
// With few keys those two passes cost as much as the products. So with Config::kWholeHeads a block
// takes every tile of a head, and keeps sums of its own, which stay in the L2 cache. The first tile
// of keys that some queries see writes their sums, and the last rounds them. One thread makes all
// the accesses to an element, so their order is fixed.
#pragma once

#include "hopper.cuh"
#include "prepare.cuh"

namespace opweld::attention {

// A computing warp's band of a tile of the gradient.
template <class C>
struct QueryBand {
  static constexpr int kVectors = kBandRows * kPanelColumns / 4;
  static_assert(C::kQueries * C::kDepth == kBackwardWarps * kBandRows * kPanelColumns);

  using Grads = Band<kPanelColumns>;

  static int row(Word warp) { return warp * kBandRows % C::kQueries; }
  static int column(Word warp) { return warp * kBandRows / C::kQueries * kPanelColumns; }

  // Its sums, in which elements 4 v to 4 v + 3 of each lane are at 32 v + lane.
  template <class Params, class Arguments>
  static float4* sums(const Params& p, const Arguments& a, Word owner, int query_tile, int warp) {
    return query_sums(p, a, owner, query_tile) + warp * kVectors;
  }

  static Grads read(const float4* sums) {
    Grads grads;
    unroll<kLength<Grads> / 4>([&](int v) {
      asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(grads[4 * v]), "=f"(grads[4 * v + 1]), "=f"(grads[4 * v + 2]),
                     "=f"(grads[4 * v + 3])
                   : "l"(sums + v * kWarpSize + lane_index())
                   : "memory");
    });
    return grads;
  }

  static void write(float4* sums, const Grads& grads) {
    unroll<kLength<Grads> / 4>([&](int v) {
      asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(sums + v * kWarpSize + lane_index()), "f"(grads[4 * v]),
                     "f"(grads[4 * v + 1]), "f"(grads[4 * v + 2]), "f"(grads[4 * v + 3])
                   : "memory");
    });
  }

  static void add(float4* sums, const Grads& grads) {
    unroll<kLength<Grads> / 4>([&](int v) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(sums + v * kWarpSize + lane_index()), "f"(grads[4 * v]),
                     "f"(grads[4 * v + 1]), "f"(grads[4 * v + 2]), "f"(grads[4 * v + 3])
                   : "memory");
    });
  }
};

// A block of eight warps for each tile of queries.
template <class Params, class Arguments>
void round_query_sums(const Params& p, const Arguments& a) {
  using C = Config<Params>;
  using Part = QueryBand<C>;
  const Tile own = own_tile(p, a);
  if (!exists<Params>(own)) {
    return;
  }
  const auto [head, query_tile] = own;
  const int warp = warp_index();
  const auto grads = Part::read(Part::sums(p, a, head, query_tile, warp));
  const SharedTile<C::kQueries, C::kDepth> tile = {shared_address(dynamic_shared())};
  store_band<Element<Params>>(tile, Part::row(warp), Part::column(warp),
                              grads * (dropout_gain<float>(p) * float(a.scale)));
  store_query_grads<kBackwardWarps * kWarpSize>(p, a, tile, head, query_tile);
}

}  // namespace opweld::attention
