// sm_120a's block-scaled mma in shuffles and scalar arithmetic, so that the kernel around it can run on a Hopper.
namespace fq {
FQ_DEVICE float e4m3_value(uint32_t byte) { return __half2float(__half(__nv_cvt_fp8_to_halfraw(byte & 255, __NV_E4M3))); }

FQ_DEVICE float e2m1_value(uint32_t code) {
  float magnitude = (0xc8643210u >> (code & 7) * 4 & 15) * 0.5f;
  return code & 8 ? -magnitude : magnitude;
}

template <Weights W>
__device__ __noinline__ float scaled_sum(uint2 a, uint2 b, uint32_t a_scales, uint32_t b_scales, int row, int token) {
  a_scales = __shfl_sync(~0u, a_scales, row % 8 * 4 + row / 8), b_scales = __shfl_sync(~0u, b_scales, token * 4);
  float sum = 0;
  for (int half = 0; half < 2; ++half)
    for (int t = 0; t < 4; ++t) {
      uint32_t x = __shfl_sync(~0u, half ? a.y : a.x, row % 8 * 4 + t);
      uint32_t y = __shfl_sync(~0u, half ? b.y : b.x, token * 4 + t);
      if constexpr (W == nvfp4) {
        int shift = (2 * half + t / 2) * 8;
        float scale = e4m3_value(a_scales >> shift) * e4m3_value(b_scales >> shift);
        for (int u = 0; u < 32; u += 4) sum += e2m1_value(x >> u) * e2m1_value(y >> u) * scale;
      } else {
        float scale = __uint_as_float(e8m0_bits(a_scales & 255)) * __uint_as_float(e8m0_bits(b_scales & 255));
        for (int u = 0; u < 32; u += 8)
          sum += (W == mxfp4 ? e2m1_value(x >> u + 2) : e4m3_value(x >> u)) * e4m3_value(y >> u) * scale;
      }
    }
  return sum;
}

template <Weights W>
FQ_DEVICE void scaled_stand_in(float *total, const uint32_t *a, const uint32_t *b, uint32_t a_scales, uint32_t b_scales) {
  int lane = threadIdx.x % 32;
  FQ_EACH(i, 4)
  total[i] += scaled_sum<W>({a[i / 2], a[i / 2 + 2]}, {b[0], b[1]}, a_scales, b_scales,
                            lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
}
} // namespace fq
#define FQ_SCALED_STAND_IN scaled_stand_in
