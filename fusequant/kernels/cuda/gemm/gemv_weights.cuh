// 16 weight rows by 128 of K in a warp's registers, and their product with eight tokens. Needs gemv_tokens.cuh before it.
#include <type_traits>

namespace fq::gemv {
template <class S> constexpr uint32_t row_bytes = S::width / 8 * S::bits;
template <class S> constexpr uint32_t scale_row_bytes = (S::width + S::scale_width - 1) / S::scale_width * S::scale_bytes;
template <class S> constexpr bool is_mx = S::product == decoded && S::scale_bytes == 1;
template <class S> constexpr bool is_nvfp4 = S::scale_bytes == 2 && std::is_same_v<decltype(S::weights), const Weights>;
template <class S> constexpr bool is_plain_int4 = S::bits == 4 && S::operand == bf16 && std::is_same_v<decltype(S::weights), const FloatScaled> && int(S::weights) == int4_bf16;
template <class S> constexpr float nvfp4_gain = S::operand == bf16 ? 0x1p8f : 0x1p7f;  // see decoding.cuh

// For `add_by_columns`. Unscaled codes read 2^126 times too small in BF16, and the token makes up for half of that, which
// leaves its values a range of 2^-63 to 2^63.
template <class S> constexpr float token_gain = S::operand == bf16 ? 0x1p64f : 1;
template <class S> constexpr float column_gain = S::operand == bf16 ? 0x1p62f : 0x1p14f;

// Weights are read once. So they bypass L1, and are the first to leave L2, where the kernels' code should stay.
FQ_DEVICE void read_once(uint32_t *words, const void *from) {
  uint64_t policy = 0;
#ifdef __CUDA_ARCH__
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#endif
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from), "l"(policy));
}

// A thread has a run of each of two rows, eight apart.
template <class S> struct Slab {
  uint32_t codes[2 * S::bits], scales[2];

  // `rows` count from the stack's first, and so does the `scale_row` of weights in square blocks. Only `Ragged` blocks
  // may reach past a row's end, where they get zeros. `Staged` weights lie in shared memory.
  template <bool Ragged, bool Staged = false>
  FQ_DEVICE void fetch(const uint8_t *all_codes, const uint8_t *all_scales, const uint32_t *rows, uint32_t scale_row, uint32_t block) {
    uint32_t run = threadIdx.x % 4;
    FQ_EACH(r, 2) {
      FQ_EACH(i, S::bits / 4) {
        constexpr uint32_t run_values = S::product == decoded ? 32 : 16, gap = S::product == decoded ? 16 : 64;
        uint32_t column = block * 128 + run * run_values, *words = codes + r * S::bits + 4 * i;
        FQ_EACH(j, 4 * Ragged) words[j] = 0;
        const uint8_t *from = all_codes + column / 8 * S::bits + uint64_t(rows[r]) * row_bytes<S> + i * gap;
        if (!Ragged || column + i * gap < S::width) Staged ? load<16>(words, from) : read_once(words, from);
      }
      scales[r] = 0;
      if constexpr (S::product == decoded && S::scale_bytes > 0) {
        uint32_t column = block * 128 + run * 32;
        const uint8_t *at = all_scales + column / S::scale_width * S::scale_bytes + uint64_t(rows[r]) * scale_row_bytes<S>;
        if (!Ragged || column < S::width) scales[r] = scale_bytes<S::weights>(at);
      }
    }
    if constexpr (S::product != decoded && S::scale_bytes > 0) load<4>(scales, all_scales + (scale_row * S::blocks + min(block, S::blocks - 1u)) * 4);
  }

  // ptxas can't see through a shuffle. It would do what both ways share before the branch, and spill it.
  FQ_DEVICE void add_large(float *total, const uint32_t *x) {
    FQ_EACH(i, 2 * S::bits) codes[i] = __shfl_sync(all_lanes, codes[i], threadIdx.x);
    add_decoded<false>(total, x);
  }

  template <bool Modest> FQ_DEVICE void add_decoded(float *total, const uint32_t *x) {
    if constexpr (is_mx<S> && Modest) {
      if (__builtin_expect(__any_sync(all_lanes, max(scales[0], scales[1]) >= modest_below<S::weights>), 0)) return add_large(total, x);
    }
    FQ_EACH(half, 2) {
      uint32_t a[16];
      if constexpr (is_mx<S>) decode<S::weights, S::operand, Modest>(a, codes, scales, half);
      else decode<S::weights, S::operand>(a, codes, scales, half);
      FQ_EACH(step, 4) multiply<S::operand>(total, a + 4 * step, x[8 * half + 2 * step], x[8 * half + 2 * step + 1]);
    }
  }

  // A single token leaves the matrix unit's columns free. Column c has its 16 values number c, and else zeros, so NVFP4's
  // scales multiply four sums instead of 64 weights. `x` is this thread's part of its column. Four lanes share each total.
  FQ_DEVICE void add_by_columns(float *total, const uint32_t *x) const {
    float sums[2][4] = {}, factors[2];
    FQ_EACH(step, 4) FQ_EACH(half, 2) {
      uint32_t a[4];
      FQ_EACH(i, 4) a[i] = spread<nvfp4, S::operand>(codes + i % 2 * 4, 2 * half + step / 2, step % 2 * 2 + i / 2);
      multiply<S::operand>(sums[half], a, x[2 * step], x[2 * step + 1]);
    }
    FQ_EACH(r, 2) {
      unpack<e4m3, 2>(factors, scales + r);
      FQ_EACH(half, 2) total[2 * r] += sums[half][2 * r + half] * factors[half];
    }
  }

  // In bits 4 to 7 of a BF16, a code reads as itself times 2^-129. A scale below a half can make up for that, and then
  // one instruction gives (code - 8) * scale.
  FQ_DEVICE void add_int4(float *total, const uint32_t *x) {
    if (__builtin_expect(__any_sync(all_lanes, max(scales[0] & 0x7fff, scales[1] & 0x7fff) >= 0x3f00), 0)) return add_large(total, x);
    uint32_t factors[2], offsets[2];
    FQ_EACH(r, 2) {
      uint32_t scale = permute(scales[r], 0, 0x1010);
      factors[r] = times<bf16>(times<bf16>(scale, 0x7f007f00), 0x40804080), offsets[r] = times<bf16>(scale, 0xc100c100);
    }
    FQ_EACH(step, 8) {
      uint32_t a[4];
      FQ_EACH(i, 4) {
        uint32_t word = codes[i % 2 * 4 + step / 2], place = step % 2 * 2 + i / 2;
        a[i] = times_plus<bf16>((place ? word >> 4 * place - 4 : word << 4) & 0x00f000f0, factors[i % 2], offsets[i % 2]);
      }
      multiply<bf16>(total, a, x[2 * step], x[2 * step + 1]);
    }
  }

  FQ_DEVICE void add_e4m3(float *total, const uint32_t *x, const float *x_scales) const {
    float partial[2][4] = {};  // two chains, since each product waits for the one before
    FQ_EACH(step, 8) {
      uint32_t a[4];
      FQ_EACH(i, 4) a[i] = halves_of(codes[i % 2 * 8 + step] >> i / 2 * 16);
      multiply<f16>(partial[step % 2], a, x[2 * step], x[2 * step + 1]);
    }
    FQ_EACH(i, 4) {
      float scale = S::scale_bytes > 0 ? x_scales[i % 2] * __uint_as_float(scales[0]) : 1;
      total[i] += (partial[0][i] + partial[1][i]) * scale;
    }
  }

  FQ_DEVICE void add_int8(float *total, const uint32_t *x) const {
    float partial[] = {int8_origin, int8_origin, int8_origin, int8_origin};
    FQ_EACH(step, 4) {
      uint32_t a[] = {codes[2 * step], codes[8 + 2 * step], codes[2 * step + 1], codes[9 + 2 * step]};
      multiply_int8(partial, a, x[4 * step], x[4 * step + 1]);
    }
    FQ_EACH(i, 4) total[i] += partial[i] - int8_origin;
  }

  // `x` is this thread's run of its token, and `x_scales` are those of its two tokens' totals.
  FQ_DEVICE void add(float *total, const uint32_t *x, const float *x_scales) {
    if constexpr (is_plain_int4<S>) add_int4(total, x);
    else if constexpr (S::product == decoded) add_decoded<true>(total, x);
    else if constexpr (S::product == in_e4m3) add_e4m3(total, x, x_scales);
    else add_int8(total, x);
  }
};
} // namespace fq::gemv
