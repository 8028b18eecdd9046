// A warp's row of MXFP4 weights, of `count` blocks, for `widening.py`. Needs mxfp4_fp8.cuh before it.
namespace fq {
FQ_DEVICE void widen_row(const void *all_codes, const uint8_t *all_exponents, int count, int64_t row, void *widened,
                         float *scale, int *far_base) {
  const uint8_t *exponents = all_exponents + row * count;
  int lane = threadIdx.x % 32, base = 0, is_far = 0;
#pragma unroll 8
  for (int block = lane; block < count; block += 32) base = max(base, int(exponents[block]));
  FQ_EACH(bit, 5) base = max(base, __shfl_xor_sync(0xffffffff, base, 1 << bit));
#pragma unroll 4
  for (int block = lane; block < count; block += 32) {
    uint32_t codes[4], spaced[16], words[8];
    load<16>(codes, static_cast<const uint4 *>(all_codes) + row * count + block);
    decode_block(spaced, 0, codes, base - exponents[block]);
    FQ_EACH(i, 8) words[i] = spaced[2 * i];
    store<32>(static_cast<uint4 *>(widened) + 2 * block, words);
    is_far |= base - exponents[block] >= span && magnitudes(codes);
  }
  is_far = __any_sync(0xffffffff, is_far);
  if (lane == 0) *scale = __uint_as_float(e8m0_bits(base)) * 0x1p-6f, *far_base = is_far ? base : 0;
}

// `out` is where the first of `tokens` has its result for this row.
template <class Value>
FQ_DEVICE void add_far_row(const void *all_codes, const uint8_t *all_exponents, int count, int64_t row, int base,
                           const void *x, const float *x_sf, int x_sf_down, int x_sf_across, Value *out, int out_stride,
                           int tokens) {
  constexpr int at_once = 16;
  for (int first = threadIdx.x % 32; first < tokens; first += 32 * at_once) {
    float sums[at_once] = {};
    for (int block = 0; block < count; ++block) {
      int exponent = all_exponents[row * count + block];
      if (base - exponent < span) continue;
      uint32_t codes[4], own[8];
      load<16>(codes, static_cast<const uint4 *>(all_codes) + row * count + block);
      if (magnitudes(codes)) FQ_EACH(i, at_once) {
        int64_t token = min(first + 32 * i, tokens - 1);
        load<32>(own, static_cast<const uint4 *>(x) + 2 * (token * count + block));
        sums[i] += block_product<1>(codes, own) * x_sf[token * x_sf_down + block / 4 * x_sf_across] *
            __uint_as_float(e8m0_bits(exponent));
      }
    }
    FQ_EACH(i, at_once) if (int64_t token = first + 32 * i; token < tokens)
      out[token * out_stride] = Value(float(out[token * out_stride]) + sums[i]);
  }
}
} // namespace fq
