// Packed weights to the matrix unit's register operand. Needs fragments.cuh before it.
//
// Weights stay in their plain layout. Of each 128 of K, a thread takes 32 consecutive values of two rows, which lie
// under one or two scales. A sum doesn't care for its order, so it is the tokens' values that are moved to match.
namespace fq {
enum Weights { nvfp4, mxfp4, mxfp8 };
template <Weights W> constexpr int row_words = W == mxfp8 ? 8 : 4;

FQ_DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selectors));
  return a;
}

template <Kind K> FQ_DEVICE uint32_t times(uint32_t a, uint32_t b) {
  if constexpr (K == bf16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Weights are read once, so they bypass the L1 cache, which the tokens and scales need.
template <Weights W> FQ_DEVICE void stream(uint32_t *w, const void *from) {
  FQ_EACH(i, row_words<W> / 4)
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(w[4 * i]), "=r"(w[4 * i + 1]), "=r"(w[4 * i + 2]), "=r"(w[4 * i + 3])
               : "l"(static_cast<const uint4 *>(from) + i));
}

template <Weights W> FQ_DEVICE uint32_t scale_bytes(const void *at) {
  return W == nvfp4 ? *static_cast<const uint16_t *>(at) : *static_cast<const uint8_t *>(at);
}

// 2^-127 is a subnormal, and it and NaN both need the top mantissa bit.
FQ_DEVICE uint32_t e8m0_bits(uint32_t byte) { return byte << 23 | uint32_t((byte + 1 & 254) == 0) << 22; }

// The scale of a thread's first or second 16 values, in both halves of a word. See `decode` for NVFP4's factor.
template <Weights W, Kind K> FQ_DEVICE uint32_t scale_pair(uint32_t bytes, int half) {
  if constexpr (W == nvfp4) {
    float2 scales = __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(uint16_t(bytes), __NV_E4M3)));
    float scale = (half ? scales.y : scales.x) * (K == bf16 ? 0x1p118f : 0x1p7f), both[] = {scale, scale};
    uint32_t pair;
    pack<K, 2>(&pair, both);
    return pair;
  } else {
    return permute(e8m0_bits(bytes), 0, 0x3232);
  }
}

// Values i and i + 4 of a row's eight number j, with their bits in the sign and the low end of the exponent. So placed,
// E2M1 reads as its value times 2^-126 in BF16 or 2^-14 in FP16, and E4M3 as its value times 2^-120.
template <Weights W, Kind K> FQ_DEVICE uint32_t spread(const uint32_t *row, int j, int i) {
  if constexpr (W == mxfp8) {
    return permute(row[2 * j], row[2 * j + 1], 0xc480 + 0x1111 * i) << 4 & 0x87f087f0;
  } else if constexpr (K == bf16) {
    // One product copies each code to where its magnitude belongs, and to where its sign does.
    uint32_t codes = row[j] >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
    return codes * (0x1040 >> i % 2 * 4) & 0x81c081c0;
  } else {
    uint32_t codes = row[j] << (12 - 4 * i);
    return codes & 0x80008000 | codes >> 3 & 0x0e000e00;
  }
}

// The operands of four products of 16 rows by 16 of K: half of what the thread holds of its two rows. All are exact.
// NVFP4 comes out 2^8 (BF16) or 2^7 (FP16) too small, since its scale can't take all of the factor without overflow.
template <Weights W, Kind K> FQ_DEVICE void decode(uint32_t *a, const uint32_t *rows, const uint32_t *bytes, int half) {
  FQ_EACH(r, 2) {
    uint32_t scale = scale_pair<W, K>(bytes[r], half);
    FQ_EACH(j, 2) FQ_EACH(i, 4) {
      uint32_t pair = spread<W, K>(rows + r * row_words<W>, 2 * half + j, i);
      if constexpr (W != nvfp4) pair = times<K>(pair, W == mxfp4 ? 0x7e807e80 : 0x7b807b80);
      a[8 * j + 2 * i + r] = times<K>(pair, scale);
    }
  }
}

// Multiplies `decode`'s result by eight tokens whose values are in their plain order, 32 of them a thread.
template <Kind K> FQ_DEVICE void multiply_plain(float *total, const uint32_t *a, const uint32_t *x, int half) {
  FQ_EACH(step, 4) {
    const uint32_t *low = x + 8 * half + step / 2 * 4 + step % 2;
    multiply<K>(total, a + 4 * step, permute(low[0], low[2], 0x5410), permute(low[0], low[2], 0x7632));
  }
}

// MXFP4 against FP8 tokens. Weights become E4M3 under their row's base exponent, which is exact for blocks from the
// base down to `widest_span` below it. A block above the base lifts it, with `headroom` so that this is rare.
constexpr int widest_span = 11, headroom = 2;

FQ_DEVICE uint32_t own_byte(uint32_t word) { return permute(word, 0, 0x4440 + threadIdx.x % 4); }

// Row r's share of four products of 16 rows by 32 of K: its codes times 2^(6 - below), or zeros unless `active`.
FQ_DEVICE void decode_to_e4m3(uint32_t *a, const uint32_t *rows, int r, uint32_t below, bool active) {
  // The codes of 0, 0.5, 1 and 1.5, and of 2, 3, 4 and 6.
  uint32_t small = active ? 0x6c686000 - below * 0x08080800 : 0, large = active ? 0x7c787470 - below * 0x08080808 : 0;
  FQ_EACH(j, 4) {
    uint32_t word = rows[4 * r + j], magnitudes = word & 0x77777777;
    FQ_EACH(i, 2) {
      uint32_t signs = permute(word << 4, word, 0x5140 + 0x2222 * i);
      a[4 * j + 2 * i + r] = permute(small, large, magnitudes >> 16 * i) | signs & 0x80808080;
    }
  }
}

// Takes each row's four exponents as a word. Returns whether a block of the warp's lies outside its row's span. Then
// the operands are of no use, unless `Careful`, which leaves that block out.
template <bool Careful>
FQ_DEVICE bool decode_near_base(uint32_t *a, const uint32_t *rows, const uint32_t *exponents, const int *bases) {
  uint32_t below[] = {bases[0] - own_byte(exponents[0]), bases[1] - own_byte(exponents[1])};
  FQ_EACH(r, 2) decode_to_e4m3(a, rows, r, below[r], !Careful || below[r] <= widest_span);
  return __any_sync(0xffffffff, max(below[0], below[1]) > widest_span);
}

FQ_DEVICE int lifted(int base, uint32_t exponents) {
  int largest = 0;
  FQ_EACH(i, 4) largest = max(largest, int(exponents >> 8 * i & 255));
  return largest > base ? max(min(largest + headroom, 254), largest) : base; // 255 is NaN
}

FQ_DEVICE float power_of_two(int exponent) { return exponent < -126 ? 0 : __int_as_float(exponent + 127 << 23); }

FQ_DEVICE float e8m0_value(int byte) { return __uint_as_float(e8m0_bits(byte)); }

// Adds what `decode_near_base` left out of one block. It goes eight tokens at a
// time, to take no registers from the usual path. `x_scales` are in the order of `_scale_slot`.
template <int Tokens>
FQ_DEVICE void add_far_block(float *total, uint32_t *a, const uint32_t *rows, const uint32_t *exponents,
                             const int *bases, int block, const void *panel, const float *x_scales) {
  uint32_t any = 0;
  FQ_EACH(r, 2) {
    bool left_out = bases[r] - int(own_byte(exponents[r])) > widest_span;
    decode_to_e4m3(a, rows, r, 0, left_out && threadIdx.x % 4 == block);
  }
  FQ_EACH(i, 16) any |= a[i] & 0x7f7f7f7f;
  if (!__any_sync(0xffffffff, any)) return;  // a block of zeros has the least exponent
  FQ_EACH(j, Tokens / 8) {
    float partial[4] = {};
    multiply_panel<e4m3, 8, false>(partial, a, static_cast<const char *>(panel) + j * 1024);
    FQ_EACH(i, 4) {
      float x_scale = x_scales[j / 2 * 16 + threadIdx.x % 4 * 4 + j % 2 * 2 + i % 2];
      total[4 * j + i] += partial[i] * (x_scale * power_of_two(int(exponents[i / 2] >> 8 * block & 255) - bases[i / 2]));
    }
    __syncwarp();
  }
}
} // namespace fq
