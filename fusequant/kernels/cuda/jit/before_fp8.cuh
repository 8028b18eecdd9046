// E4M3 conversions for chips that have none. CUDA's own go through FP64 and loops. Comes before registers.cuh.
#include <cuda_fp16.h>
#include <cuda_fp8.h>

namespace fq {
// Under an FP16's sign and lowest exponent bits, a code reads as its value times 2^-8. Only NaN's bits carry to the top.
__device__ __forceinline__ __half2_raw e4m3_pair_to_halves(uint16_t codes) {
  uint32_t high = __byte_perm(codes, 0, 0x1404), magnitudes = high >> 1 & 0x3f803f80;
  uint32_t word = high & 0x80008000 | magnitudes | magnitudes + 0x00800080 & 0x40004000;
  __half2 pair;
  memcpy(&pair, &word, 4);
  return __hmul2(pair, __float2half2_rn(256.f));
}

// To nearest even, and saturating. Adding 2^14 rounds to a multiple of the least subnormal.
__device__ __forceinline__ uint32_t float_to_e4m3(float value) {
  float magnitude = fminf(fabsf(value), 448.f);
  uint32_t word = __float_as_uint(magnitude);
  uint32_t normal = word - (120 << 23) + 0x7ffff + (word >> 20 & 1) >> 20;
  uint32_t code = magnitude < 0x1p-6f ? __float_as_uint(__fadd_rn(magnitude, 0x1p14f)) & 15 : normal;
  return value != value ? 0x7f : code | __float_as_uint(value) >> 24 & 0x80;
}

__device__ __forceinline__ uint16_t floats_to_e4m3_pair(float2 pair) {
  return float_to_e4m3(pair.x) | float_to_e4m3(pair.y) << 8;
}
} // namespace fq

#define __nv_cvt_fp8x2_to_halfraw2(codes, kind) fq::e4m3_pair_to_halves(codes)
#define __nv_cvt_float2_to_fp8x2(pair, saturation, kind) fq::floats_to_e4m3_pair(pair)
