// Products of 16 weight rows with one token. Needs decoding.cuh before it.
namespace fq {
// Takes four of a token's 128 values from each lane, and gives each the 32 that it multiplies, as 16-bit operands.
// With a `Block` they are cast to E4M3 first. `Apart` keeps their scale out of them, and returns it.
template <Kind K, int Block, bool PowerOfTwo, bool Apart>
FQ_DEVICE float share_token(uint32_t *operands, uint32_t *shared, float *values, float floor) {
  float scale = 1;
  if constexpr (Block > 0) {
    float amax = floor;
    FQ_EACH(i, 4) amax = max_nan(amax, fabsf(values[i]));
    if constexpr (Block == 128) amax = __uint_as_float(__reduce_max_sync(0xffffffff, __float_as_uint(amax)));
    else FQ_EACH(bit, 5) if (4 << bit < Block) amax = max_nan(amax, __shfl_xor_sync(0xffffffff, amax, 1 << bit));
    float multiplier;
    if constexpr (PowerOfTwo) {
      scale = __uint_as_float(__float_as_uint(amax) + (0x3fffffff - 0x43e00000) & 0x7f800000);
      multiplier = __uint_as_float(0x7f000000 - __float_as_uint(scale));
    } else {
      scale = __fdiv_rn(amax, 448.f), multiplier = __fdiv_rn(448.f, amax);
    }
    scale = amax < INFINITY ? scale : NAN;
    uint32_t codes;
    FQ_EACH(i, 4) values[i] = __fmul_rn(values[i], multiplier);
    pack<e4m3, 4>(&codes, values);
    unpack<e4m3, 4>(values, &codes);
    if constexpr (!Apart) FQ_EACH(i, 4) values[i] *= scale;
  }
  uint32_t words[2];
  pack<K, 4>(words, values);
  __syncwarp();
  // A run's 16 words are 20 apart, so that the four runs lie in different banks.
  store<8>(shared + threadIdx.x % 32 / 8 * 20 + threadIdx.x % 8 * 2, words);
  __syncwarp();
  load<64>(operands, shared + threadIdx.x % 4 * 20);
  return Apart ? scale : 1;
}

// E4M3 weights, two rows of 32 a thread, against FP16 operands.
FQ_DEVICE void add_e4m3_rows(float *total, const uint32_t *rows, const uint32_t *x, float scale) {
  float partial[4] = {};
  FQ_EACH(step, 8) {
    uint32_t a[4];
    FQ_EACH(i, 4) {
      __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(uint16_t(rows[i % 2 * 8 + step] >> i / 2 * 16), __NV_E4M3);
      memcpy(a + i, &pair, 4);
    }
    multiply<f16>(partial, a, x[2 * step], x[2 * step + 1]);
  }
  total[0] += partial[0] * scale, total[2] += partial[2] * scale;
}
} // namespace fq
