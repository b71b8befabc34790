// Keys and values that lie in a cache. cache.py beside this works out the arguments.
//
// With Config::kPaged, a sequence's rows lie in pages whose size is a power of two, and a table
// names those. A first kernel checks the table, so that the others can follow it with no test.
#pragma once

#include "sequences.cuh"

namespace opweld::attention {

// The first key that any query may see. The slots before it may hold anything, or have no page.
template <class Params>
int first_kept_key(const Sequence& s) {
  return Config<Params>::kCached ? key_begin_of<Params>(s, 0) : 0;
}

// One sequence's row of the table.
class PageTable {
 public:
  template <class Params, class Arguments>
  PageTable(const Params& p, const Arguments& a, Word sequence)
      : pages_(p.block_table.data + sequence * a.cache.table_row),
        stride_(a.cache.table_column),
        shift_(__ffs(int(a.cache.page_size)) - 1) {}

  int index_of(int key) const { return key >> shift_; }
  int slot_of(int key) const { return key & ((1 << shift_) - 1); }
  int operator[](int index) const { return __ldg(pages_ + index * stride_); }

 private:
  const int* pages_;
  Index stride_;
  int shift_;
};

// One head's keys or values. `in_page` has those of page 0.
template <class T>
struct PagedMatrix {
  Matrix<T> in_page;
  Index page_stride;
  PageTable table;

  T& at(int page, int key, int column) const {
    return (&in_page(table.slot_of(key), column))[page * page_stride];
  }
  T& operator()(int key, int column) const { return at(table[table.index_of(key)], key, column); }
};

template <class Params, class Arguments, class Matrix>
auto in_pages(const Params& p, const Arguments& a, Word head, Matrix matrix, Index page_stride) {
  if constexpr (Config<Params>::kPaged) {
    return PagedMatrix{matrix, page_stride, PageTable(p, a, a.cache.heads.quotient(head))};
  } else {
    return matrix;
  }
}

// A head's keys, and its values, wherever they lie.
template <class Params, class Arguments>
auto keys_of(const Params& p, const Arguments& a, Word head, const Sequence& s) {
  const auto matrix = by_key(Config<Params>::key_of(p), a.key, head, s);
  if constexpr (Config<Params>::kCached) {
    return in_pages(p, a, head, matrix, a.cache.key_stride);
  } else {
    return matrix;
  }
}

template <class Params, class Arguments>
auto values_of(const Params& p, const Arguments& a, Word head, const Sequence& s) {
  auto matrix = by_key(Config<Params>::value_of(p), a.value, head, s);
  if constexpr (Config<Params>::kCached) {
    matrix.data += Config<Params>::kPaged ? 0 : a.cache.value_stride;
    return in_pages(p, a, head, matrix, a.cache.value_stride);
  } else {
    return matrix;
  }
}

// One block for each sequence. It leaves the length, or -1 if that or a page is out of range.
template <class Params, class Arguments>
void check_pages(const Params& p, const Arguments& a) {
  const Sequence s = cached_sequence(a, p.lengths.data[blockIdx.x * a.cache.length_stride]);
  const PageTable table(p, a, blockIdx.x);
  const int first = first_kept_key<Params>(s);
  const int end = first < s.keys ? table.index_of(s.keys - 1) + 1 : 0;
  bool is_lost = !s.is_sound;
  for (int i = table.index_of(first) + threadIdx.x; i < end; i += blockDim.x) {
    is_lost |= table[i] < 0 || table[i] >= a.cache.pages;
  }
  is_lost = __syncthreads_or(is_lost);
  if (threadIdx.x == 0) {
    scratch<int>(p, a.cache.lengths_offset)[blockIdx.x] = is_lost ? -1 : s.keys;
  }
}

}  // namespace opweld::attention
