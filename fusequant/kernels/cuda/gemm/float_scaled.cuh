// decoding.cuh, which must come before it, for weights under floating-point scales.
//
// A row of E4M3 or INT8 decodes to its bare codes, and its scale is left to the result. INT4 is named for the kind of
// its scales; with zero points ("uint4"), each of those follows its scale.
namespace fq {
enum FloatScaled { e4m3_rows, int8_rows, int4_bf16, int4_f16, uint4_bf16, uint4_f16 };
template <FloatScaled W> constexpr bool in_groups = W >= int4_bf16;
template <FloatScaled W> constexpr int group_bytes = W >= uint4_bf16 ? 4 : 2;
template <FloatScaled W> constexpr Kind scale_kind = W == int4_bf16 || W == uint4_bf16 ? bf16 : f16;
template <FloatScaled W> constexpr Weights as_wide = in_groups<W> ? mxfp4 : mxfp8;

template <Kind K> FQ_DEVICE uint32_t times_plus(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (K == bf16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

template <Kind K> FQ_DEVICE uint32_t twice(float value) {
  float both[] = {value, value};
  uint32_t pair;
  pack<K, 2>(&pair, both);
  return pair;
}

// The number whose last mantissa bit is worth 1, so that an integer put below it is added to it.
template <Kind K> constexpr float whole = K == bf16 ? 128 : 1024;
template <Kind K> constexpr uint32_t whole_pair = K == bf16 ? 0x43004300 : 0x64006400;
template <Kind K> constexpr uint32_t one_pair = K == bf16 ? 0x3f803f80 : 0x3c003c00;

template <FloatScaled W> FQ_DEVICE uint32_t scale_bytes(const void *at) {
  return group_bytes<W> == 4 ? *static_cast<const uint32_t *>(at) : *static_cast<const uint16_t *>(at);
}

// Byte i of two words, exactly. E4M3's NaN reads as 480, as it does in MXFP8.
template <FloatScaled W, Kind K> FQ_DEVICE uint32_t byte_pair(uint32_t first, uint32_t second, int i) {
  uint32_t extended = permute(first, second, 0xc480 + 0x1111 * i);
  if constexpr (W == e4m3_rows && K == bf16) return times<K>(extended << 4 & 0x87f087f0, 0x7b807b80);
  else if constexpr (W == e4m3_rows) return times<K>(extended << 7 & 0xbf80bf80, 0x5c005c00);
  // The low seven bits, less 128 if the sign is set: that bit doubles a BF16 128, and adds 128 to an FP16 1024.
  else return times_plus<K>(extended & 0x00800080 | whole_pair<K>, one_pair<K> | 0x80008000, extended & 0x007f007f | whole_pair<K>);
}

// (code - zero) * scale is rounded once, to K. An FP16 scale takes two BF16s, whose smaller product is exact.
template <FloatScaled W, Kind K> FQ_DEVICE void decode_group(uint32_t *a, const uint32_t *words, uint32_t bytes) {
  float stored[2], high[2];
  unpack<scale_kind<W>, 2>(stored, &bytes);
  uint32_t scale = scale_kind<W> == K ? permute(bytes, 0, 0x1010) : twice<K>(stored[0]);
  unpack<K, 2>(high, &scale);
  uint32_t rest = twice<K>(stored[0] - high[0]), offset = twice<K>(-whole<K> - (group_bytes<W> == 4 ? stored[1] : 8));
  FQ_EACH(j, 2) FQ_EACH(i, 4) {
    uint32_t pair; // one instruction can hold only one of the two constants, and the compiler would take two
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(words[j] >> 4 * i), "r"(whole_pair<K>));
    pair = times_plus<K>(pair, one_pair<K>, offset);
    if constexpr (scale_kind<W> == f16 && K == bf16) a[8 * j + 2 * i] = times_plus<K>(pair, scale, times<K>(pair, rest));
    else a[8 * j + 2 * i] = times<K>(pair, scale);
  }
}

template <FloatScaled W, Kind K> FQ_DEVICE void decode(uint32_t *a, const uint32_t *rows, const uint32_t *bytes, int half) {
  FQ_EACH(r, 2) {
    if constexpr (in_groups<W>) {
      decode_group<W, K>(a + r, rows + 4 * r + 2 * half, bytes[r]);
    } else {
      const uint32_t *words = rows + 8 * r + 4 * half;
      FQ_EACH(j, 2) FQ_EACH(i, 4) a[8 * j + 2 * i + r] = byte_pair<W, K>(words[2 * j], words[2 * j + 1], i);
    }
  }
}

// A group has `Runs` runs, and a row whole groups.
template <FloatScaled W, int Rows, int Runs>
FQ_DEVICE void fetch_runs(uint32_t *codes, uint32_t *scales, const void *all_codes, const void *all_scales,
                          const int *row_runs, int run) {
  constexpr int words = row_words<as_wide<W>>;
  FQ_EACH(r, Rows) {
    uint64_t index = opaque(row_runs[r] + run);
    stream<as_wide<W>>(codes + r * words, static_cast<const uint32_t *>(all_codes) + index * words);
    scales[r] = in_groups<W> ? scale_bytes<W>(static_cast<const char *>(all_scales) + index / Runs * group_bytes<W>) : 0;
  }
}

template <FloatScaled W, Kind K, int Slabs, int Eights>
FQ_DEVICE void multiply_runs(float *total, uint32_t *codes, uint32_t *scales, const uint32_t *x, bool is_there) {
  constexpr int words = row_words<as_wide<W>>;
  if constexpr (in_groups<W>) FQ_EACH(r, 2 * Slabs) scales[r] = is_there ? scales[r] : 0;
  else FQ_EACH(i, 2 * Slabs * words) codes[i] = is_there ? codes[i] : 0;
  FQ_EACH(half, 2) FQ_EACH(slab, Slabs) {
    uint32_t a[16];
    decode<W, K>(a, codes + 2 * slab * words, scales + 2 * slab, half);
    FQ_EACH(j, Eights) multiply_plain<K>(total + 4 * (slab * Eights + j), a, x + 16 * j, half);
  }
}

// `multiply` for INT8 on both sides. The integer sum of a stage, at most 2^21, is kept in the low bits of an FP32 that
// starts as this, and so needs no conversion, which some chips do slowly.
constexpr float int8_origin = 0x1.8p23f;

FQ_DEVICE void multiply_int8(float *total, const uint32_t *a, uint32_t b0, uint32_t b1) {
  uint32_t sums[4];
  pack<f32, 4>(sums, total);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  unpack<f32, 4>(total, sums);
}

// Two slabs of a GEMV, each two rows of 32 a thread, against a token's 128 codes, of which each lane has four.
FQ_DEVICE void add_int8_slabs(float *total, const uint32_t *codes, uint32_t own) {
  uint32_t b[8];
  FQ_EACH(i, 8) b[i] = __shfl_sync(0xffffffff, own, threadIdx.x % 4 * 8 + i);
  FQ_EACH(slab, 2) {
    const uint32_t *rows = codes + 16 * slab;
    float partial[] = {int8_origin, int8_origin, int8_origin, int8_origin};
    FQ_EACH(step, 4) {
      uint32_t a[] = {rows[2 * step], rows[8 + 2 * step], rows[2 * step + 1], rows[9 + 2 * step]};
      multiply_int8(partial, a, b[2 * step], b[2 * step + 1]);
    }
    FQ_EACH(r, 2) total[4 * slab + 2 * r] += partial[2 * r] - int8_origin;
  }
}

// `multiply_panel` from zero.
template <int Tokens> FQ_DEVICE void multiply_int8_panel(float *total, const uint32_t *a, const void *panel) {
  FQ_EACH(i, Tokens / 2) total[i] = int8_origin;
  FQ_EACH(half, 2) FQ_EACH(j, Tokens / 8) {
    uint32_t b[4];
    load_blocks(b, panel, 8 * j + threadIdx.x % 8, 4 * half + threadIdx.x % 32 / 8);
    FQ_EACH(i, 2) multiply_int8(total + 4 * j, a + 8 * half + 4 * i, b[2 * i], b[2 * i + 1]);
  }
  FQ_EACH(i, Tokens / 2) total[i] -= int8_origin;
}
} // namespace fq
