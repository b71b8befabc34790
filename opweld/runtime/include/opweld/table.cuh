// One launch for many positions of a formula's lists. runtime/cuda/tables.py fills the table.
#pragma once

#include "opweld/abi.cuh"

namespace opweld {

template <int kCapacity, int kColumns, int kLaunches>
struct Table {
  Word ends[kLaunches][kCapacity];  // One past each position's last block.
  DoubleWord words[kCapacity][kColumns];

  // The position that this block works on. It tells the frame which blocks that has.
  int enter(int launch, Frame& frame) const {
    int position = 0;
#pragma unroll
    for (int count = kCapacity; count > 1; count -= count / 2) {
      position += ends[launch][position + count / 2 - 1] <= blockIdx.x ? count / 2 : 0;
    }
    frame.first_block = position ? ends[launch][position - 1] : 0;
    frame.own_blocks = ends[launch][position] - frame.first_block;
    return position;
  }
};

// The compiler keeps each member in a register, since every index is a constant.
template <int... kIndices, class Struct>
void set_words(Struct& target, DoubleWord value) {
  (memcpy(reinterpret_cast<char*>(&target) + kIndices * sizeof(value), &value, sizeof(value)), ...);
}

}  // namespace opweld
