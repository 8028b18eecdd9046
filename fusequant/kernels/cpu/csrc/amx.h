// The instructions of `bf16_gemm.h`. GCC's AMX intrinsics don't tell it which memory they read, hence the assembly.
#pragma once

#include "simd.h"

// Sums are in tiles 0 to 3, weights in 4 and 5, and tokens in 6 and 7. Each is 16 rows of 64 bytes.
struct TileRegisters {
  TileRegisters() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~TileRegisters() { asm volatile("tilerelease"); }
};

template <int TILE> INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" : : "i"(TILE)); }

template <int TILE> INLINE void load_tile(const float* from, Int stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(TILE) : "memory");
}

template <int TILE> INLINE void store_tile(float* to, Int stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(TILE) : "memory");
}

// SUMS[row][token] += WEIGHTS[row][pair] · TOKENS[pair][token], in FP32. Subnormals count as zero.
template <int SUMS, int WEIGHTS, int TOKENS> INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(WEIGHTS), "i"(TOKENS));
}

// The lanes of one half of `a` and of `b`, in turns.
INLINE Floats zipped(Floats a, Floats b, int half) {
  Ints lanes = lane_numbers();
  return _mm512_permutex2var_ps(a, __m512i(lanes / 2 + lanes % 2 * LANES + half * LANES / 2), b);
}
