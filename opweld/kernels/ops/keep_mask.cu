// The mask of attention's dropout, for its twins. Each thread decides one weight.
#include "../attention/dropout.cuh"
#include "attention_keep_mask.cuh"

using namespace opweld;

template <class V, class Arguments>
void attention_keep_mask(const AttentionKeepMaskParams<V>& p, const Arguments& a) {
  const Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const Index row = a.keys.quotient(at);
  if (row >= p.sizes.N.value) {
    return;
  }
  const int key = a.keys.remainder(at) - p.first_keys.data[row];
  const attention::DropoutFor<AttentionKeepMaskParams<V>> dropout(p, a);
  p.keep.data[at] = key >= 0 && dropout.keeps(p.heads.data[row], p.rows.data[row], key);
}
