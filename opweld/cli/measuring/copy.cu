// The copy whose bandwidth sets the floor. A thread moves one 16-byte vector: that is the widest
// access, and with no loop the hardware balances the blocks.
extern "C" __global__ void copy(const uint4* source, uint4* target) {
  const unsigned long long i = 1ull * blockIdx.x * blockDim.x + threadIdx.x;
  target[i] = source[i];
}
