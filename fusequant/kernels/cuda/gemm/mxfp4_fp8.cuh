// MXFP4 to E4M3, under a base exponent for each row. Needs decoding.cuh before it.
namespace fq {
// Every E2M1 value is a normal E4M3 one while its block lies fewer than `span` exponents below the base.
constexpr int span = 12, headroom = 2;

// Starts copies of a word from each of `Rows` rows, eight rows at once across two warps. Rows from `count` on repeat
// the last. L2 fetches what follows too, which later stages need.
template <int Rows> FQ_DEVICE void copy_column(void *to, const void *from, uint32_t row_bytes, int count) {
  uint32_t first = threadIdx.x % 64 / 8, address = __cvta_generic_to_shared(to) + first * 4;
  uint32_t offset = opaque(first * row_bytes), last = (min(count, Rows) - 1) * row_bytes;
  asm volatile("" : "+l"(from)); // or each copy would work it out again
  FQ_EACH(i, Rows / 8) {
    asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 4;" ::"r"(address + 32 * i),
                 "l"(static_cast<const char *>(from) + min(offset, last)));
    offset += 8 * row_bytes;
  }
}

FQ_DEVICE float halved(int times) { return __int_as_float(max(127 - times, 0) << 23); }

// A base stays at or above the row's exponents so far, of which these are the next `four`. Headroom makes a rise rare.
FQ_DEVICE int raised(int base, uint32_t four) {
  int largest = 0;
  FQ_EACH(block, 4) largest = max(largest, int(four >> 8 * block & 255));
  return largest <= base ? base : max(largest, min(largest + headroom, 254));
}

// Row r of the four operands: a block's values times 2^(6 - below), or zeros if it lies outside the span.
FQ_DEVICE void decode_block(uint32_t *a, int r, const uint32_t *codes, int below) {
  // The codes of 0, 0.5, 1 and 1.5, and of 2, 3, 4 and 6.
  uint32_t small = below < span ? 0x6c686000 - below * 0x08080800 : 0;
  uint32_t large = below < span ? 0x7c787470 - below * 0x08080808 : 0;
  FQ_EACH(step, 4) FQ_EACH(i, 2) {
    uint32_t signs = permute(codes[step] << 4, codes[step], 0x5140 + 0x2222 * i);
    a[4 * step + 2 * i + r] = permute(small, large, (codes[step] & 0x77777777) >> 16 * i) | signs & 0x80808080;
  }
}

FQ_DEVICE uint32_t magnitudes(const uint32_t *codes) { return (codes[0] | codes[1] | codes[2] | codes[3]) & 0x77777777; }

// A thread's two rows, whose `exponents` lie eight words apart, and whose totals are kept in units of their bases.
// `left_out` turns nonzero if a block with values lies outside the span.
template <int Tokens>
FQ_DEVICE void decode_near_blocks(uint32_t *a, float *total, int *bases, uint32_t *left_out, const uint32_t *rows,
                                  const uint32_t *exponents) {
  int below[2];
  FQ_EACH(r, 2) below[r] = bases[r] - reinterpret_cast<const uint8_t *>(exponents + 8 * r)[threadIdx.x % 4];
  if (__builtin_expect(__any_sync(0xffffffff, max(uint32_t(below[0]), uint32_t(below[1])) >= span), 0)) {
    FQ_EACH(r, 2) {
      int rise = raised(bases[r], exponents[8 * r]) - bases[r];
      FQ_EACH(j, Tokens / 4) total[j / 2 * 4 + 2 * r + j % 2] *= halved(rise);
      bases[r] += rise, below[r] += rise;
      *left_out |= below[r] < span ? 0 : magnitudes(rows + 4 * r);
    }
  }
  FQ_EACH(r, 2) decode_block(a, r, rows + 4 * r, below[r]);
}

// Those of a thread's tokens. The loads are volatile, so that they start before the wait for the product.
template <int Tokens> FQ_DEVICE void load_token_scales(float *own, const float *token_scales) {
  FQ_EACH(j, Tokens / 8) {
    uint32_t address = __cvta_generic_to_shared(token_scales + 8 * j + threadIdx.x % 4 * 2);
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(own[2 * j]), "=f"(own[2 * j + 1]) : "r"(address) : "memory");
  }
}

template <int Tokens> FQ_DEVICE void add_scaled(float *total, const float *partial, const float *own) {
  FQ_EACH(i, Tokens / 2) total[i] += partial[i] * own[i / 4 * 2 + i % 2];
}

template <int Tokens> FQ_DEVICE void apply_bases(float *total, const int *bases) {
  FQ_EACH(i, Tokens / 2) total[i] = total[i] * 0x1p-6f * __uint_as_float(e8m0_bits(bases[i / 2 % 2]));
}

// Of a block's codes and a token's, whose words lie so far `Apart`.
template <int Apart> FQ_DEVICE float block_product(const uint32_t *codes, const uint32_t *x) {
  float sum = 0;
  FQ_EACH(step, 4) {
    float weights[8], values[8];
    unpack<e2m1, 8>(weights, codes + step);
    FQ_EACH(i, 2) unpack<e4m3, 4>(values + 4 * i, x + (2 * step + i) * Apart);
    FQ_EACH(i, 8) sum += weights[i] * values[i];
  }
  return sum;
}

// Adds what `decode_near_blocks` left out of one row, from global memory. Trained weights hardly ever need this, so it
// is made to spare the main loop's registers, not to be fast. `x` and `x_sf` start at the first of `count` tokens.
template <int Tokens>
FQ_DEVICE void add_far_blocks(float *total, const void *codes, const void *exponents, const void *x, const float *x_sf,
                              int x_sf_stride, int count, int stages) {
  float sums[Tokens / 4] = {};
  int base = -1;
#pragma unroll 1
  for (int block = 0; block < 4 * stages; ++block) {
    uint32_t four = static_cast<const uint32_t *>(exponents)[block / 4], own[4];
    int exponent = four >> block % 4 * 8 & 255;
    base = raised(base, four);
    if (base - exponent < span) continue;
    load<16>(own, static_cast<const uint4 *>(codes) + block);
#pragma unroll 1
    for (int j = 0; j < Tokens / 4 && magnitudes(own); ++j) {
      int token = min(j / 2 * 8 + int(threadIdx.x) % 4 * 2 + j % 2, count - 1);
      float product = block_product<4>(own, static_cast<const uint32_t *>(x) + (token * stages + block / 4) * 32 + block % 4);
      sums[j] += product * x_sf[token * x_sf_stride + block / 4] * __uint_as_float(e8m0_bits(exponent));
    }
  }
  FQ_EACH(j, Tokens / 4) total[j / 2 * 4 + j % 2] += sums[j];
}
} // namespace fq
