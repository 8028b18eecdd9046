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

// A slab of a warp's totals. `out` is where this thread's four values of its first token go, of `count` from there on.
// The stores are predicated by hand, since branches would make each fragment wait for the one before.
template <Kind K, int Tokens> FQ_DEVICE void store_fragments(void *out, int row_stride, int count, const float *total) {
  FQ_EACH(j, Tokens / 8) {
    uint32_t words[2];
    transpose_fragment<K>(words, total + 4 * j);
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %3, %4; @p st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(
                     static_cast<uint16_t *>(out) + int64_t(row_stride) * (8 * j)),
                 "r"(words[0]), "r"(words[1]), "r"(count), "r"(8 * j));
  }
}

// The same, a value at a time. `out` is where this thread's first goes, of `count` tokens and `rows` from there on.
template <int Tokens, class Value>
FQ_DEVICE void store_values(Value *out, int row_stride, int count, int rows, const float *total) {
  FQ_EACH(j, Tokens / 4) {
    int token = j / 2 * 8 + j % 2;
    Value *row = out + int64_t(row_stride) * token;
    FQ_EACH(r, 2) if (token < count && 8 * r < rows) row[8 * r] = Value(total[j / 2 * 4 + 2 * r + j % 2]);
  }
}

// One warp's product of 16 weight rows and 8 tokens, over 32 bytes of K.
template <Kind K> FQ_DEVICE void multiply(float *total, const uint32_t *a, uint32_t b0, uint32_t b1) {
#define FQ_MMA(shape, type)                                                                                          \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
      "{%0,%1,%2,%3};"                                                                                               \
      : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (K == bf16) FQ_MMA("m16n8k16", "bf16");
  else if constexpr (K == f16) FQ_MMA("m16n8k16", "f16");
  else FQ_MMA("m16n8k32", "e4m3");
}

// Where a row's 16 bytes number `block` lie in a swizzled panel.
template <int RowBytes> FQ_DEVICE int swizzled_byte(int row, int block) {
  return row * RowBytes + (block ^ (RowBytes == 128 ? row % 8 : row / 2 % 4)) * 16;
}

// Four blocks of 8 rows by 16 bytes. Each lane names one row of one block.
template <int RowBytes = 128> FQ_DEVICE void load_blocks(uint32_t *words, const void *panel, int row, int block) {
  uint32_t address = __cvta_generic_to_shared(panel) + swizzled_byte<RowBytes>(row, block);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// Sixteen rows of a panel as the four weight operands of `multiply_panel`.
FQ_DEVICE void load_fragments(uint32_t *a, const void *panel, int first_row) {
  FQ_EACH(step, 4) load_blocks(a + 4 * step, panel, first_row + threadIdx.x % 16, 2 * step + threadIdx.x % 32 / 16);
}

// What four WGMMAs do with weights in registers, for GPUs that have none. The registers' layouts are the same.
template <Kind K, int Tokens, bool Clear>
FQ_DEVICE void multiply_panel(float *total, const uint32_t *a, const void *panel) {
  if constexpr (Clear) FQ_EACH(i, Tokens / 2) total[i] = 0;
  FQ_EACH(half, 2) FQ_EACH(j, Tokens / 8) {
    uint32_t b[4];
    load_blocks(b, panel, 8 * j + threadIdx.x % 8, 4 * half + threadIdx.x % 32 / 8);
    FQ_EACH(i, 2) multiply<K>(total + 4 * j, a + 8 * half + 4 * i, b[2 * i], b[2 * i + 1]);
  }
}

// For the one case in which a tensor core does read what threads wrote.
FQ_DEVICE void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
} // namespace fq
