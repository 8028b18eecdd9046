// An FP8 product that casts its own tokens. Needs fragments.cuh before it.
namespace fq {
// One thread's 32 values of a token, cast as the FP8 recipe casts them. Returns the scale of their 128.
template <bool PowerOfTwo> FQ_DEVICE float cast_run(uint32_t *codes, float *values, float floor) {
  float amax = floor;
  FQ_EACH(i, 32) amax = max_nan(amax, fabsf(values[i]));
  FQ_EACH(bit, 2) amax = max_nan(amax, __shfl_xor_sync(0xffffffff, amax, 1 << bit));
  float scale = __fdiv_rn(amax, 448.f), multiplier = __fdiv_rn(448.f, amax);
  if constexpr (PowerOfTwo) {
    scale = __uint_as_float(__float_as_uint(scale) + 0x007fffff & 0x7f800000);
    multiplier = __uint_as_float(0x7f000000 - __float_as_uint(scale));
  }
  FQ_EACH(i, 32) values[i] = __fmul_rn(values[i], multiplier);
  pack<e4m3, 32>(codes, values);
  return amax < INFINITY ? scale : NAN;
}

// Adds 16 rows of E4M3 weights times eight tokens that `cast_run` cast, over 128 of K.
FQ_DEVICE void add_fp8_block(float *total, const uint32_t *rows, const uint32_t *codes, float x_scale, float w_scale) {
  float partial[4] = {};
  FQ_EACH(step, 4) {
    uint32_t a[] = {rows[2 * step], rows[8 + 2 * step], rows[2 * step + 1], rows[9 + 2 * step]};
    multiply<e4m3>(partial, a, codes[2 * step], codes[2 * step + 1]);
  }
  FQ_EACH(i, 2) {
    float scale = __shfl_sync(0xffffffff, x_scale, (threadIdx.x % 4 * 2 + i) * 4) * w_scale;
    total[i] += partial[i] * scale, total[2 + i] += partial[2 + i] * scale;
  }
}
} // namespace fq
