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

// Below this byte, an E8M0 scale and the factor that `spread` leaves out make one finite BF16. Trained weights' do.
template <Weights W> constexpr uint32_t modest_below = W == mxfp4 ? 129 : 135;

// The scale of a thread's first or second 16 values, in both halves of a word. See `decode` for NVFP4's factor.
template <Weights W, Kind K, bool Modest> FQ_DEVICE uint32_t scale_pair(uint32_t bytes, int half, bool is_there) {
  if constexpr (W == nvfp4) {
    float2 scales = __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(uint16_t(bytes), __NV_E4M3)));
    float scale = (half ? scales.y : scales.x) * (!is_there ? 0 : K == bf16 ? 0x1p118f : 0x1p7f);
    float both[] = {scale, scale};
    uint32_t pair;
    pack<K, 2>(&pair, both);
    return pair;
  } else if constexpr (Modest) {
    return (bytes + 255 - modest_below<W>) * (is_there ? 0x00800080 : 0);
  } else {
    return is_there ? permute(e8m0_bits(bytes), 0, 0x3232) : 0;
  }
}

// Values i and i + 4 of a row's eight number j, with their bits in the sign and the low end of the exponent. So placed,
// E2M1 reads as its value times 2^-126 in BF16 or 2^-14 in FP16, and E4M3 as its value times 2^-120.
template <Weights W, Kind K> FQ_DEVICE uint32_t spread(const uint32_t *row, int j, int i) {
  if constexpr (W == mxfp8) {
    return permute(row[2 * j], row[2 * j + 1], 0xc480 + 0x1111 * i) << 4 & 0x87f087f0;
  } else if constexpr (K == bf16) {
    // The codes of one byte share their shifts.
    uint32_t signs = row[j] << (i < 2 ? 8 : 0), magnitudes = i < 2 ? row[j] << 2 : row[j] >> 6, both;
    asm("lop3.b32 %0, %1, %2, 0x88008800, 0xe4;" : "=r"(both) : "r"(signs), "r"(magnitudes));
    return both << (i % 2 ? 0 : 4) & 0x81c081c0;
  } else {
    uint32_t codes = row[j] << (12 - 4 * i);
    return codes & 0x80008000 | codes >> 3 & 0x0e000e00;
  }
}

// The operands of four products of 16 rows by 16 of K: half of what the thread holds of its two rows. All are exact.
// NVFP4 comes out 2^8 (BF16) or 2^7 (FP16) too small, since its scale can't take all of the factor without overflow.
template <Weights W, Kind K, bool Modest = false>
FQ_DEVICE void decode(uint32_t *a, const uint32_t *rows, const uint32_t *bytes, int half, bool is_there = true) {
  FQ_EACH(r, 2) {
    uint32_t scale = scale_pair<W, K, Modest>(bytes[r], half, is_there);
    FQ_EACH(j, 2) FQ_EACH(i, 4) {
      uint32_t pair = spread<W, K>(rows + r * row_words<W>, 2 * half + j, i);
      if constexpr (W != nvfp4 && !Modest) pair = times<K>(pair, W == mxfp4 ? 0x7e807e80 : 0x7b807b80);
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

// Hides an index from the compiler, which would otherwise keep a 64-bit pointer for each load of a loop, and spill.
FQ_DEVICE uint32_t opaque(uint32_t index) {
  asm volatile("" : "+r"(index));
  return index;
}

// `row_runs` counts the runs between the first of `all_codes` and each row's first.
template <Weights W, int Rows>
FQ_DEVICE void fetch_runs(uint32_t *codes, uint32_t *scales, const void *all_codes, const void *all_scales,
                          const int *row_runs, int run) {
  FQ_EACH(r, Rows) {
    uint64_t index = opaque(row_runs[r] + run);
    stream<W>(codes + r * row_words<W>, static_cast<const uint32_t *>(all_codes) + index * row_words<W>);
    scales[r] = scale_bytes<W>(static_cast<const char *>(all_scales) + index * (W == nvfp4 ? 2 : 1));
  }
}

template <Weights W, Kind K, int Slabs, int Eights, bool Modest = true>
FQ_DEVICE void multiply_runs(float *total, uint32_t *codes, const uint32_t *scales, const uint32_t *x, bool is_there) {
  if constexpr (W != nvfp4 && Modest) {
    uint32_t largest = 0;
    FQ_EACH(r, 2 * Slabs) largest = max(largest, scales[r]);
    if (__builtin_expect(__any_sync(0xffffffff, largest >= modest_below<W>), 0)) {
      // ptxas can't see through a shuffle. It would do what both ways share before the branch, and spill it.
      FQ_EACH(i, 2 * Slabs * row_words<W>) codes[i] = __shfl_sync(0xffffffff, codes[i], threadIdx.x);
      return multiply_runs<W, K, Slabs, Eights, false>(total, codes, scales, x, is_there);
    }
  }
  FQ_EACH(half, 2) FQ_EACH(slab, Slabs) {
    uint32_t a[16];
    decode<W, K, Modest>(a, codes + 2 * slab * row_words<W>, scales + 2 * slab, half, is_there);
    FQ_EACH(j, Eights) multiply_plain<K>(total + 4 * (slab * Eights + j), a, x + 16 * j, half);
  }
}
} // namespace fq
