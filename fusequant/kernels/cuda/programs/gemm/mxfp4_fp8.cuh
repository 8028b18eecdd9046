// MXFP4 to E4M3 under a base exponent, which is exact for blocks up to `span - 1` below it. Needs decoding.cuh.
namespace fq {
FQ_DEVICE void fetch_blocks(uint32_t *codes, int *exponents, const void *all_codes, const uint8_t *all_exponents,
                            const int *blocks, int stage) {
  FQ_EACH(r, 4) {
    uint32_t block = opaque(blocks[r] + 4 * stage);
    stream<mxfp4>(codes + 4 * r, static_cast<const uint4 *>(all_codes) + block);
    exponents[r] = all_exponents[block];
  }
}

FQ_DEVICE float fetch_scale(const float *scales, int index) { return scales[opaque(index)]; }

// Is `stage`, but only once the last loads have landed. Loads share a few counters, so a later wait for these would
// also wait for the next stage's.
FQ_DEVICE int once_fetched(int stage, const uint32_t *codes, const int *exponents, const float *scales) {
  uint32_t bits = __float_as_uint(scales[0]) | __float_as_uint(scales[1]);
  FQ_EACH(r, 4) bits |= codes[4 * r] | exponents[r];
  return min(uint32_t(stage), bits | 1u << 30);
}

// Of the rows that start with `blocks` and have `words` times four exponents. Four neighbouring lanes share a row out.
FQ_DEVICE void largest_exponents(int *largest, const uint8_t *exponents, const int *blocks, int words) {
  FQ_EACH(r, 4) largest[r] = 0;
#pragma unroll 4
  for (int word = threadIdx.x % 4; word < words; word += 4) FQ_EACH(r, 4) {
    uint32_t four = reinterpret_cast<const uint32_t *>(exponents)[opaque(blocks[r] / 4u + word)];
    largest[r] = __vimax3_u16x2(largest[r], four & 0x00ff00ff, permute(four, 0, 0x4341));
  }
  FQ_EACH(r, 4) {
    largest[r] = max(largest[r] & 255, largest[r] >> 16);
    FQ_EACH(bit, 2) largest[r] = max(largest[r], __shfl_xor_sync(0xffffffff, largest[r], 1 << bit));
  }
}

// Writes a block's codes times 2^(6 - below) to its row of a panel, or zeros if it lies outside the span. Returns
// nonzero if that leaves values to a lower base.
template <int Span> FQ_DEVICE uint32_t decode_block(void *panel, int row, const uint32_t *codes, int below) {
  bool near = uint32_t(below) < Span;
  // The codes of 0, 0.5, 1 and 1.5, and of 2, 3, 4 and 6.
  uint32_t small = near ? 0x6c686000 - below * 0x08080800 : 0, large = near ? 0x7c787470 - below * 0x08080808 : 0;
  uint32_t decoded[8];
  FQ_EACH(j, 4) FQ_EACH(i, 2) {
    uint32_t signs = permute(codes[j] << 4, codes[j], 0x5140 + 0x2222 * i);
    decoded[2 * j + i] = permute(small, large, (codes[j] & 0x77777777) >> 16 * i) | signs & 0x80808080;
  }
  FQ_EACH(i, 2)
  store<16>(static_cast<char *>(panel) + swizzled_byte<128>(row, threadIdx.x % 4 * 2 + i), decoded + 4 * i);
  return below < Span ? 0 : (codes[0] | codes[1] | codes[2] | codes[3]) & 0x77777777;
}

FQ_DEVICE bool any_in_warpgroup(uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; barrier.red.or.pred p, 1, 128, p; selp.u32 %0, 1, 0, p; }"
               : "+r"(value));
  return value;
}

FQ_DEVICE float e8m0_value(int byte) { return __uint_as_float(e8m0_bits(byte)); }
} // namespace fq
