// A product of a few tokens with a large matrix, which is bound by reading that matrix once.
//
// A block makes kColumns columns of the output, or their gates too, for kTokens tokens. Both
// factors stream through kStages stages of shared memory, kDepth at a time. The warps stand kAcross
// by kLayers: each layer takes a part of every stage's depth, and their sums are added at the end
// in a fixed order. With kSplits, that many blocks share out the depth and leave float32 sums.
#include "decoder_linear.cuh"
#include "decoder_partials.cuh"
#include "opweld/launch.cuh"
#include "opweld/math.cuh"
#include "opweld/mma.cuh"

using namespace opweld;

// Four neighbouring columns.
using Quad = Vec<float, 4>;
struct alignas(kVectorBytes) AlignedQuad : Quad {};

// Copies a tile from a matrix that may end inside it. What lies beyond becomes zeros.
template <int kAllThreads, class Tile, bool kOnce>
struct EdgeCopy {
  static constexpr int kThreads = kAllThreads < 8 * Tile::kRows ? kAllThreads : 8 * Tile::kRows;
  using Copy = TileCopy<kThreads, Tile::kRows>;

  template <class T>
  static void load(Tile tile, const T* corner, Index stride, int rows, int columns) {
    if (kThreads == kAllThreads || threadIdx.x < kThreads) {
      const T* const own = corner + Copy::row(0) * stride + Copy::column();
      Copy::template each_chunk<Tile::kColumns, kOnce>(tile, [&](int pass, int further, Word to) {
        copy_async<kOnce>(to, own + pass * Copy::kRowsPerPass * stride + further,
                          Copy::row(pass) < rows && Copy::column() + further < columns);
      });
    }
  }
};

template <class V, class Arguments>
class SkinnyProduct {
  using T = typename V::x::Element;
  using TokenTile = SharedTile<V::kTokens, V::kDepth>;
  using WeightTile = Choose<V::kTransposed, SharedTile<V::kColumns, V::kDepth>,
                            SharedTile<V::kDepth, V::kColumns>>;

  static constexpr int kWarps = V::kAcross * V::kLayers;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kOwnColumns = V::kColumns / V::kAcross;
  static constexpr int kOwnDepth = V::kDepth / V::kLayers;
  static constexpr int kStageBytes = TokenTile::kBytes + V::kHalves * WeightTile::kBytes;

  using Sums = Vec<Band<V::kHalves * kOwnColumns>, V::kTokens / kBandRows>;
  // The padding moves each token's sums to other banks.
  using LayerSums = float[V::kTokens][V::kHalves * V::kColumns + 8];
  static_assert(V::kLayers * sizeof(LayerSums) <= V::kStages * kStageBytes);

 public:
  SkinnyProduct(const T* x, const T* weight, const Arguments& a) : x_(x), weight_(weight), a_(a) {}

  // Calls `store(token, column, sums)` with a Quad of each half.
  template <class Store>
  void run(Store store) const {
    prefetch();
    wait_for_previous_kernel();
    const Sums sums = multiply_all();
    __syncthreads();
    add_layers(sums, store);
  }

  // Leaves each token's sums split by split.
  void store_partials(float* partials) const {
    run([&](Index token, Index column, const auto& sums) {
      unroll<V::kHalves>([&](int half) {
        const Index row = (token * V::kSplits + split_) * V::kHalves + half;
        *reinterpret_cast<AlignedQuad*>(partials + row * a_.width.value + column) = {sums[half]};
      });
    });
  }

 private:
  TokenTile tokens(int stage) const { return {start_ + stage * kStageBytes}; }
  WeightTile weights(int stage, int half) const {
    return {tokens(stage).end() + half * WeightTile::kBytes};
  }

  const T* weight_at(int half, int depth) const {
    const Index column = half * a_.width.value + first_column_;
    const Index row = first_depth_ + depth;
    return weight_ +
           (V::kTransposed ? column * a_.weight_stride + row : row * a_.weight_stride + column);
  }

  // Asks the L2 cache for the first depths, while the kernel before this one is still running.
  void prefetch() const {
    if (const int depths = min(int(a_.prefetched_depth), depth_); depths > 0 && lane_index() == 0) {
      for (int line = warp_; line < (V::kTransposed ? columns_ : depths); line += kWarps) {
        unroll<V::kHalves>([&](int half) {
          prefetch_run(weight_at(half, 0) + line * a_.weight_stride,
                       (V::kTransposed ? depths : columns_) * sizeof(T));
        });
      }
    }
  }

  void load(int step, int stage) const {
    if (const int depths = depth_ - step * V::kDepth; depths > 0) {
      unroll<V::kHalves>([&](int half) {
        EdgeCopy<kThreads, WeightTile, true>::load(
            weights(stage, half), weight_at(half, step * V::kDepth), a_.weight_stride,
            V::kTransposed ? columns_ : depths, V::kTransposed ? depths : columns_);
      });
      const T* const corner = x_ + first_token_ * a_.x_stride + first_depth_ + step * V::kDepth;
      EdgeCopy<kThreads, TokenTile, false>::load(tokens(stage), corner, a_.x_stride, tokens_,
                                                 depths);
    }
    commit_copies();
  }

  Sums multiply_all() const {
    constexpr int kBlocks = kOwnColumns / 16;
    constexpr int kLastSteps = 4;
    constexpr Depth kWeightDepth = V::kTransposed ? Depth::kAlongRows : Depth::kDownColumns;
    const int steps = ceil_div(depth_, V::kDepth);
    Sums sums = {};
    unroll<V::kStages - 1>([&](int step) { load(step, step); });
#pragma unroll 1
    for (int step = 0, stage = 0; step < steps; ++step) {
      // Any earlier, and what the next kernel prefetches would be pushed out by these weights.
      if (step + kLastSteps >= steps) {
        let_next_kernel_start();
      }
      finish_copies_but<V::kStages - 2>();
      load(step + V::kStages - 1, stage ? stage - 1 : V::kStages - 1);
      const auto right =
          operand<Side::kRight, kWeightDepth>(weights(stage, 0), own_column_, layer_ * kOwnDepth);
      multiply<T, kOwnDepth>(
          sums, operand<Side::kLeft, Depth::kAlongRows>(tokens(stage), 0, layer_ * kOwnDepth),
          [&](int block, int depth) {
            return right(block % kBlocks, depth, block / kBlocks * WeightTile::kBytes);
          });
      stage = stage + 1 < V::kStages ? stage + 1 : 0;
    }
    return sums;
  }

  template <class Store>
  void add_layers(const Sums& sums, Store store) const {
    constexpr int kQuads = V::kColumns / 4;
    auto* const layers = dynamic_shared<LayerSums>();
    unroll<V::kTokens / kBandRows>([&](int band) {
      unroll<V::kHalves * kOwnColumns / 4>([&](int pair) {
        const int i = 2 * pair, token = band * kBandRows + lane_row(half_of(i));
        const int column = column_of(i) / kOwnColumns * V::kColumns + column_of(i) % kOwnColumns;
        if (token < tokens_) {
          *reinterpret_cast<float2*>(
              &layers[layer_][token][own_column_ + column + lane_column()]) = {sums[band][i],
                                                                               sums[band][i + 1]};
        }
      });
    });
    __syncthreads();
    const int column = threadIdx.x % kQuads * 4;
    unroll<ceil_div(V::kTokens * kQuads, kThreads)>([&](int pass) {
      const int token = (pass * kThreads + threadIdx.x) / kQuads;
      if (token < tokens_ && column < columns_) {
        store(first_token_ + token, first_column_ + column, generate<V::kHalves>([&](int half) {
                Quad total = {};
                unroll<V::kLayers>([&](int layer) {
                  const AlignedQuad term = *reinterpret_cast<const AlignedQuad*>(
                      &layers[layer][token][half * V::kColumns + column]);
                  total = total + Quad(term);
                });
                return total;
              }));
      }
    });
  }

  const T* const x_;
  const T* const weight_;
  const Arguments& a_;
  const int split_ = blockIdx.x % V::kSplits;
  const Word tile_ = blockIdx.x / V::kSplits;
  const Index first_token_ = Index(a_.token_tiles.remainder(tile_)) * V::kTokens;
  const Index first_column_ = Index(a_.token_tiles.quotient(tile_)) * V::kColumns;
  const int first_depth_ = split_ * a_.split_depth;
  const int tokens_ = min(int(a_.tokens - first_token_), V::kTokens);
  const int columns_ = min(int(a_.width.value - first_column_), V::kColumns);
  const int depth_ = min(a_.split_depth, a_.depth - first_depth_);
  const int warp_ = warp_index();
  const int layer_ = warp_ / V::kAcross;
  const int own_column_ = warp_ % V::kAcross * kOwnColumns;
  const Word start_ = shared_address(dynamic_shared());
};

template <class V, class Arguments>
void decoder_partials(const DecoderPartialsParams<V>& p, const Arguments& a) {
  SkinnyProduct<V, Arguments>(p.x.data, p.weight.data, a).store_partials(p.partials.data);
}

template <class V, class Arguments>
void activate(const DecoderLinearParams<V>& p, const Arguments& a, Index token, Index column,
              Vec<Quad, V::kHalves> sums) {
  using T = typename V::x::Element;
  if constexpr (kPresent<typename V::bias>) {
    unroll<V::kHalves * 4>([&](int i) {
      const Index at = i / 4 * a.width.value + column + i % 4;
      sums[i / 4][i % 4] += load_scalar(p.bias.data + at * a.bias_stride);
    });
  }
  const Quad values = map(
      [](float z) { return Activation<T, DecoderLinearParams<V>::activation>::value(z); }, sums[0]);
  store_aligned(p.out.data + token * a.width.value + column,
                pack<T>(V::kHalves == 2 ? values * sums[V::kHalves - 1] : values));
}

template <class V, class Arguments>
void decoder_linear(const DecoderLinearParams<V>& p, const Arguments& a) {
  const SkinnyProduct<V, Arguments> product(p.x.data, p.weight.data, a);
  if constexpr (V::kSplits > 1) {
    product.store_partials(static_cast<float*>(p.frame.scratch));
  } else {
    product.run(
        [&](Index token, Index column, const auto& sums) { activate(p, a, token, column, sums); });
  }
}

// One thread for each four columns of the output.
template <class V, class Arguments>
void add_splits(const DecoderLinearParams<V>& p, const Arguments& a) {
  const Index element = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * 4;
  const Index token = a.width.quotient(element), column = a.width.remainder(element);
  if (token < a.tokens) {
    const auto* const partials = static_cast<const float*>(p.frame.scratch) + column;
    Vec<Quad, V::kHalves> sums = {};
    unroll<V::kSplits * V::kHalves>([&](int i) {
      const float* const term = partials + (token * V::kSplits * V::kHalves + i) * a.width.value;
      sums[i % V::kHalves] = sums[i % V::kHalves] + unpack(load_aligned<4, Reuse::kOnce>(term));
    });
    activate(p, a, token, column, sums);
  }
}
