// Needs registers.cuh before it.

// TileLang fences before each TMA and WGMMA once a kernel writes shared memory any other way. Those writes are only
// the scales, which neither unit reads, so the fences would stall the main loops for nothing.
namespace tl {
FQ_DEVICE void no_fence() {}
} // namespace tl
#define fence_proxy_async no_fence

namespace fq {
// A warp holds 16 weight rows by 8 tokens as WGMMA accumulators, four values a thread. Afterwards thread t has token
// t / 4 and four consecutive weight rows, from row t % 2 * 8 + t % 4 / 2 * 4, as 16-bit values.
template <Kind K> FQ_DEVICE void transpose_fragment(uint32_t *words, const float *values) {
  pack<K, 4>(words, values);
  FQ_EACH(i, 2) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(words[i]));
  bool odd = threadIdx.x & 1;
  uint32_t received = __shfl_xor_sync(0xffffffff, odd ? words[0] : words[1], 1);
  words[0] = odd ? received : words[0];
  words[1] = odd ? words[1] : received;
}
} // namespace fq
