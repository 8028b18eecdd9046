// What TileLang can't spell: moves and conversions between packed 32-bit words and FP32 registers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

namespace fq {
#define FQ_DEVICE __device__ __forceinline__
#define FQ_EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

enum Kind { f32, bf16, f16, e4m3, e2m1 };

#ifdef __CUDA_ARCH__
FQ_DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FQ_DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FQ_DEVICE void prefetch(const void *at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
// Of each two 16-bit values, the one of larger magnitude or NaN, with any sign.
template <Kind K> FQ_DEVICE uint32_t larger_halves(uint32_t a, uint32_t b) {
  if constexpr (K == bf16) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#else
FQ_DEVICE void prefetch(const void *) {}
template <Kind K> FQ_DEVICE uint32_t larger_halves(uint32_t a, uint32_t b) {
  return max(a & 0x7fff0000, b & 0x7fff0000) | max(a & 0x7fff, b & 0x7fff);
}
FQ_DEVICE float max_nan(float a, float b) { return a != a || a > b ? a : b; }
FQ_DEVICE float min_nan(float a, float b) { return a != a || a < b ? a : b; }
#endif

FQ_DEVICE int grid_height() { return gridDim.y; }

// Makes the compiler unpack these words again, where it would hold twice the registers to save the work.
template <int Words> FQ_DEVICE void keep_packed(uint32_t *words) {
  FQ_EACH(i, Words) asm volatile("" : "+r"(words[i]));
}

template <int Bytes> FQ_DEVICE void load(uint32_t *words, const void *from) {
  if constexpr (Bytes >= 16) {
    FQ_EACH(i, Bytes / 16) {
      uint4 v = static_cast<const uint4 *>(from)[i];
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
  } else if constexpr (Bytes == 8) {
    uint2 v = *static_cast<const uint2 *>(from);
    words[0] = v.x, words[1] = v.y;
  } else if constexpr (Bytes == 4) {
    words[0] = *static_cast<const uint32_t *>(from);
  } else {
    words[0] = *static_cast<const uint16_t *>(from);
  }
}

template <int Bytes> FQ_DEVICE void store(void *to, const uint32_t *words) {
  if constexpr (Bytes >= 16) {
    FQ_EACH(i, Bytes / 16)
    static_cast<uint4 *>(to)[i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
  } else if constexpr (Bytes == 8) {
    *static_cast<uint2 *>(to) = make_uint2(words[0], words[1]);
  } else {
    *static_cast<uint32_t *>(to) = words[0];
  }
}

// For rows that are misaligned or end inside a chunk. The words start as zeros.
template <int Bytes> FQ_DEVICE void load_ragged(uint32_t *words, const void *from, int bytes) {
  FQ_EACH(i, Bytes) if (i < bytes) words[i / 4] |= uint32_t(static_cast<const uint8_t *>(from)[i]) << i % 4 * 8;
}

template <int Bytes> FQ_DEVICE void store_ragged(void *to, const uint32_t *words, int bytes) {
  FQ_EACH(i, Bytes) if (i < bytes) static_cast<uint8_t *>(to)[i] = words[i / 4] >> i % 4 * 8;
}

FQ_DEVICE int load_byte(const void *at) { return *static_cast<const uint8_t *>(at); }

FQ_DEVICE void store_byte(void *word, int index, uint32_t value) { static_cast<uint8_t *>(word)[index] = value; }

FQ_DEVICE void raise_flag(int64_t address) { *reinterpret_cast<volatile int *>(address) = 1; }

FQ_DEVICE void add_count(void *total, int count) {
  atomicAdd(static_cast<unsigned long long *>(total), static_cast<unsigned long long>(count));
}

template <Kind K, int N> FQ_DEVICE void unpack(float *values, const uint32_t *words) {
  FQ_EACH(i, N / 2) {
    float2 v;
    if constexpr (K == f32) {
      v = make_float2(__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1]));
    } else if constexpr (K == bf16) {
      v = make_float2(__uint_as_float(words[i] << 16), __uint_as_float(words[i] & 0xffff0000u));
    } else if constexpr (K == f16) {
      v = __half22float2(__half2(__half2_raw{uint16_t(words[i]), uint16_t(words[i] >> 16)}));
    } else if constexpr (K == e4m3) {
      v = __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(uint16_t(words[i / 2] >> i % 2 * 16), __NV_E4M3)));
    } else {
      // Spread over the sign and the lowest exponent bits of an FP32, a code reads as its value times 2^-126.
      int32_t low = words[i / 4] << (28 - i % 4 * 8), high = words[i / 4] << (24 - i % 4 * 8);
      v = make_float2(__uint_as_float(low >> 6 & 0x81c00000u) * 0x1p126f,
                      __uint_as_float(high >> 6 & 0x81c00000u) * 0x1p126f);
    }
    values[2 * i] = v.x, values[2 * i + 1] = v.y;
  }
}

// Eight values to E2M1 without the Blackwell instruction. The code is min(2a, a + 2, a/2 + 4, 7) for magnitude a,
// and adding 2^23 rounds each term to nearest even in the float's low bits.
FQ_DEVICE uint32_t pack_e2m1(const float *values) {
  constexpr float bias = 0x1p23f;
  uint32_t codes = 0, signs = 0;
  FQ_EACH(i, 8) {
    float v = values[7 - i], a = fabsf(v);
    float code = fminf(fminf(__fmaf_rn(a, 2.f, bias), __fadd_rn(a, bias + 2)),
                       fminf(__fmaf_rn(a, .5f, bias + 4), bias + 7));
    codes = codes * 16 + __float_as_uint(code);
    signs = __funnelshift_l(__float_as_uint(v), signs, 4);
  }
  return (codes - 0x4b000000u * 0x11111111u) | (signs & 0x88888888u);
}

template <Kind K, int N> FQ_DEVICE void pack(uint32_t *words, const float *values) {
  if constexpr (K == f32) {
    FQ_EACH(i, N) words[i] = __float_as_uint(values[i]);
  } else if constexpr (K == bf16) {
    FQ_EACH(i, N / 2) {
      __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
      memcpy(words + i, &pair, 4);
    }
  } else if constexpr (K == f16) {
    FQ_EACH(i, N / 2) {
      __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
      memcpy(words + i, &pair, 4);
    }
  } else if constexpr (K == e4m3) {
    FQ_EACH(i, N / 4) {
      const float *v = values + 4 * i;
      words[i] = __nv_cvt_float2_to_fp8x2(make_float2(v[0], v[1]), __NV_SATFINITE, __NV_E4M3) |
                 uint32_t(__nv_cvt_float2_to_fp8x2(make_float2(v[2], v[3]), __NV_SATFINITE, __NV_E4M3)) << 16;
    }
  } else {
    FQ_EACH(i, N / 8) words[i] = pack_e2m1(values + 8 * i);
  }
}
} // namespace fq
