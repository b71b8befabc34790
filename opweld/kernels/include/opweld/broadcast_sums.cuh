// Sums over the rows that share an input, for the gradients of inputs that broadcast.
// kernels/broadcasts.py plans them.
//
// The rows that share one row of the input are a segment. A segment is dealt into parts, and one
// group of threads adds up a part in slots of its own. If a segment has several parts, a second
// kernel adds those in a fixed order. So there are no atomics, and results repeat bit for bit.
//
// Inputs that broadcast along different axes need the rows in different orders. Each order is a
// round, which computes only what its own sums need. All else is done in the first.
#pragma once

#include "opweld/column_sums.cuh"
#include "opweld/row.cuh"

namespace opweld {

struct Summed {
  int round;  // Or -1, if it is not wanted, or if no rows share its input in this call.
  int sum;    // Its place among the kernel's SumSlots, or -1 if it has one value for each row.
};

// `Arguments` has the plan's `rounds` and `sums`. `Apply` calls a function on all the outputs.
template <class V, class Arguments, class Apply, int kOutputs>
class BroadcastSums {
 public:
  using Tile = typename V::Tile;
  using Acc = typename Tile::Acc;

  BroadcastSums(const Frame& frame, const Arguments& arguments, Apply apply)
      : frame_(frame), arguments_(arguments), apply_(apply) {}

  // What the kernel gives its gradients to. The first argument of `add` is an output's position.
  template <int kRound>
  struct Round {
    BroadcastSums& sums;
    Row<Tile>& row;

    static constexpr bool first() { return kRound == 0; }

    template <int kOutput>
    void add(const Chunk<Tile>& c, const Vec<Acc, Tile::kVector>& values) const {
      if constexpr (summed(kOutput).round == kRound) {
        sums.template slots<kOutput>(c).add(values);
      } else if constexpr (summed(kOutput).round < 0 && first()) {
        row.store(sums.template output<kOutput>(), c, values);
      }
    }

    template <int kOutput>
    void add(Acc value) const {
      if constexpr (summed(kOutput).round == kRound) {
        sums.scalars_[kOutput] += value;
      } else if constexpr (summed(kOutput).round < 0 && first()) {
        row.store(sums.template output<kOutput>(), value);
      }
    }
  };

  // Takes the place of the loop over rows. It calls f(round) with `row` at each row in turn.
  template <class F>
  void each_row(Row<Tile>& row, F f) {
    if constexpr (V::Rounds::kCount == 0) {
      for (; row.exists(); row.advance()) {
        f(Round<0>{*this, row});
      }
    } else {
      group_ = row.index();
      const Index groups = row.step();
      row.leave_warp();
      for_each_constant<V::Rounds::kCount>([&]<int kRound>() { run<kRound>(row, groups, f); });
    }
  }

  // The second kernel. `ways` threads share out the parts of one element.
  void finish() const {
    __shared__ Acc by_thread[kFinishThreads];
    for_each_constant<kOutputs>([&]<int kOutput>() {
      if constexpr (summed(kOutput).round >= 0) {
        const auto& round = arguments_.rounds[summed(kOutput).round];
        const auto target = part_of<kOutput>();
        const Index parts = round.parts.value;
        const Index elements = parts > 1 ? round.segments * target.width : 0;
        const int ways = arguments_.sums[kOutput].ways;
        const int share = kFinishThreads / ways;
        for (Index first = Index(frame_.block()) * share; first < elements;
             first += frame_.grid() * share) {
          const Index element = first + threadIdx.x % share;
          const Index segment = element / target.width;
          const Index column = element - segment * target.width;
          Acc total = 0;
          if (element < elements) {
#pragma unroll 4
            for (Index part = threadIdx.x / share; part < parts; part += ways) {
              total += partials<kOutput>()[(segment * parts + part) * target.width + column];
            }
          }
          for (int half = kFinishThreads / 2; half >= share; half /= 2) {
            by_thread[threadIdx.x] = total;
            __syncthreads();
            total += threadIdx.x < half ? by_thread[threadIdx.x + half] : 0;
            __syncthreads();
          }
          if (threadIdx.x < share && element < elements) {
            store_scalar(target.data + segment * target.pitch + column, total);
          }
        }
      }
    });
  }

 private:
  static constexpr int kFinishThreads = 256;

  static constexpr Summed summed(int output) { return V::Rounds::of(output); }

  template <int kRound, class F>
  void run(Row<Tile>& row, Index groups, F f) {
    using RowIndex = typename Tile::RowIndex;
    const auto& round = arguments_.rounds[kRound];
    const RowIndex parts = round.parts.value;
    const RowIndex members = round.members;
    for (Index unit = group_; unit < round.segments * round.parts.value; unit += groups) {
      const RowIndex segment = round.parts.quotient(RowIndex(unit));
      const RowIndex first_row = round.kept.row_offset(segment);
      const auto row_of = [&](RowIndex member) -> RowIndex {
        return member < members ? first_row + round.summed.row_offset(member) : frame_.rows;
      };
      each_output<kRound>([&]<int kOutput>() { clear<kOutput>(row); });
      RowIndex member = RowIndex(unit) - segment * parts;
      for (RowIndex next = row_of(member); member < members; member += parts) {
        const RowIndex index = next;
        next = row_of(member + parts);
        row.seek(index, next);
        f(Round<kRound>{*this, row});
      }
      each_output<kRound>([&]<int kOutput>() {
        const auto target = part_of<kOutput>();
        if (parts == 1) {
          write<kOutput>(row, target, unit);
        } else {
          write<kOutput>(row, Part<Acc>{partials<kOutput>(), target.width, target.width}, unit);
        }
      });
    }
  }

  template <int kOutput>
  void clear(const Row<Tile>& row) {
    if constexpr (summed(kOutput).sum < 0) {
      scalars_[kOutput] = 0;
    } else {
      row.each([&](const Chunk<Tile>& c) { slots<kOutput>(c).clear(); });
    }
  }

  template <int kOutput>
  void write(const Row<Tile>& row, const auto& target, Index unit) const {
    if constexpr (summed(kOutput).sum >= 0) {
      row.each([&](const Chunk<Tile>& c) { target.store(unit, c, slots<kOutput>(c).values()); });
    } else if (row.leads()) {
      store_scalar(target.data + unit, scalars_[kOutput]);
    }
  }

  template <int kOutput>
  SumSlots<Tile> slots(const Chunk<Tile>& c) const {
    if constexpr (Tile::kSharedSums) {
      return SumSlots<Tile>::shared(summed(kOutput).sum, c.slot, threadIdx.x);
    } else {
      const Index own = arguments_.sums[kOutput].slots + group_ * frame_.width;
      return SumSlots<Tile>::global(static_cast<Acc*>(frame_.scratch) + own + c.column);
    }
  }

  template <int kOutput>
  Acc* partials() const {
    return static_cast<Acc*>(frame_.scratch) + arguments_.sums[kOutput].partials;
  }

  template <int kOutput>
  auto output() const {
    return apply_([](const auto&... outputs) { return pick<kOutput>(outputs...); });
  }

  template <int kOutput>
  auto part_of() const {
    return as_part(output<kOutput>(), summed(kOutput).sum < 0 ? 1 : frame_.width);
  }

  template <int kRound, class F>
  static void each_output(F f) {
    for_each_constant<kOutputs>([&]<int kOutput>() {
      if constexpr (summed(kOutput).round == kRound) {
        f.template operator()<kOutput>();
      }
    });
  }

  const Frame& frame_;
  const Arguments& arguments_;
  Apply apply_;
  Index group_;  // Among all the launch's.
  Acc scalars_[kOutputs];
};

template <class V, class Arguments, class... Outputs>
auto broadcast_sums(const Frame& frame, const Arguments& arguments, const Outputs&... outputs) {
  const auto apply = [outputs...](auto f) { return f(outputs...); };
  return BroadcastSums<V, Arguments, decltype(apply), sizeof...(Outputs)>(frame, arguments, apply);
}

}  // namespace opweld
