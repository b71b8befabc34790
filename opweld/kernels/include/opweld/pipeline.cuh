// Copies by the tensor memory accelerator, and the barriers that pass their buffers between warps.
// For sm_90a.
#pragma once

#include "opweld/wgmma.cuh"

namespace opweld {

// Between ordinary stores to shared memory and a bulk copy or a wgmma that reads them.
inline void publish_to_async() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// A numbered hardware barrier among `threads` threads. Number 0 is the whole block's.
inline void sync_at(int number, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(number), "r"(threads) : "memory");
}

inline void arrive_at(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(number), "r"(threads) : "memory");
}

// A barrier in shared memory. A phase ends when all have arrived and all the bytes have landed.
class Barrier {
 public:
  void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(address()), "r"(arrivals) : "memory");
  }

  // One arrival, for the whole warp.
  void arrive() {
    __syncwarp();
    asm volatile(
        "{ .reg .pred first; elect.sync _|first, 0xffffffff;"
        " @first mbarrier.arrive.shared.b64 _, [%0]; }"
        :
        : "r"(address())
        : "memory");
  }

  // An arrival for each lane. compute-sanitizer orders a read only by its own thread's arrival.
  void arrive_each() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" : : "r"(address()) : "memory");
  }

  // One thread's arrival, ahead of the copies that it starts.
  void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. Phase -1 ended before the start.
  void wait(Word phase) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        " @!done bra.uni again; }"
        :
        : "r"(address()), "r"(phase % 2)
        : "memory");
  }

  Word address() const { return shared_address(&state_); }

 private:
  DoubleWord state_;
};

// kStages buffers that one warp fills and others read, each with a note on what it holds. Every
// warp counts the buffers that it has been through, and passes that count as `turn`.
template <int kStages, class Note = int>
class Ring {
 public:
  static int stage(Word turn) { return turn % kStages; }

  void init(int reading_warps) {
    unroll<kStages>([&](int i) {
      full_[i].init(1);
      empty_[i].init(reading_warps * kWarpSize);
    });
  }

  // Waits for the buffer's readers, and leaves the note. Its filler then arrives at the result.
  Barrier& claim(Word turn, Note note = {}) {
    empty_[stage(turn)].wait(turn / kStages + 1);
    __syncwarp();  // A lane that lagged could miss the phase.
    if (lane_index() == 0) {
      notes_[stage(turn)] = note;
    }
    return full_[stage(turn)];
  }

  Note await(Word turn) const {
    full_[stage(turn)].wait(turn / kStages);
    return notes_[stage(turn)];
  }

  // Finishes the arithmetic on `values` here. The assembler would rather wait for a wgmma first,
  // which loses their overlap; but it moves nothing across a loop, such as that of a second wait
  // for a buffer that the warp holds.
  template <class Values>
  void settle(Word turn, Values& values) const {
    pin(values);
    await(turn);
  }

  void release(Word turn) { empty_[stage(turn)].arrive_each(); }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
  Note notes_[kStages];
};

// A row of a matrix, in a tensor map whose axes are (columns, rows, and three that pick the
// matrix).
struct RowIn {
  const TensorMap& map;
  int row;
  Vec<int, 3> matrix;
  bool once = false;  // The kernel will not come back to it, so it is first to leave the L2 cache.
  int column = 0;

  DoubleWord cache_policy() const { return once ? evict_first() : evict_normal(); }
};

inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory");
}

// One thread starts to fill a tile, whose panel is the map's box. Beyond the matrix it gets zeros.
template <class Tile>
void start_load(Tile tile, const RowIn& from, const Barrier& barrier) {
  unroll<Tile::kPanels>([&](int panel) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
        :
        : "r"(tile.start + panel * Tile::kPanelBytes), "l"(&from.map),
          "r"(from.column + panel * kPanelColumns), "r"(from.row), "r"(from.matrix[0]),
          "r"(from.matrix[1]), "r"(from.matrix[2]), "r"(barrier.address()), "l"(from.cache_policy())
        : "memory");
  });
}

template <class T>
void start_load(T* target, const T* source, const Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "n"(sizeof(T)),
        "r"(barrier.address())
      : "memory");
}

// Shared memory of a warp's own, through which it writes to global memory.
class Outlet {
 public:
  explicit Outlet(Word start) : start_(start) {}

  // `fill(tile)` writes a tile, which then goes out. What lies beyond the matrix is left out.
  template <class Tile, class Fill>
  void store(const RowIn& to, Fill fill) const {
    send([&] { fill(Tile{start_}); },
         [&] {
           unroll<Tile::kPanels>([&](int panel) {
             asm volatile(
                 "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
                 " [%0, {%1, %2, %3, %4, %5}], [%6], %7;"
                 :
                 : "l"(&to.map), "r"(to.column + panel * kPanelColumns), "r"(to.row),
                   "r"(to.matrix[0]), "r"(to.matrix[1]), "r"(to.matrix[2]),
                   "r"(start_ + panel * Tile::kPanelBytes), "l"(to.cache_policy())
                 : "memory");
           });
         });
  }

  // Adds elements 4 v to 4 v + 3 of each lane to `sums[32 v + lane]`, atomically.
  template <int N>
  void add(float4* sums, const Vec<float, N>& values) const {
    send(
        [&] {
          unroll<N / 4>([&](int v) {
            asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                         :
                         : "r"(start_ + (v * kWarpSize + lane_index()) * kVectorBytes),
                           "f"(values[4 * v]), "f"(values[4 * v + 1]), "f"(values[4 * v + 2]),
                           "f"(values[4 * v + 3])
                         : "memory");
          });
        },
        [&] {
          asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                       :
                       : "l"(__cvta_generic_to_global(sums)), "r"(start_),
                         "n"(N * kWarpSize * sizeof(float))
                       : "memory");
        });
  }

  // The memory must be left alone, and the block must live, until this returns.
  void drain() const {
    asm volatile("cp.async.bulk.wait_group.read 0;" : : : "memory");
    __syncwarp();
  }

 private:
  template <class Fill, class Start>
  void send(Fill fill, Start start) const {
    drain();
    fill();
    publish_to_async();
    __syncwarp();
    if (lane_index() == 0) {
      start();
      asm volatile("cp.async.bulk.commit_group;" : : : "memory");
    }
  }

  Word start_;
};

}  // namespace opweld
