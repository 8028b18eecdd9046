// One token against packed weights, which go from memory straight into its sums.
#pragma once

#include <cstddef>

#include "gemm.h"

// A padded, interleaved token in the form that its weights take. It lies over a power of two, so that the products
// with shifted codes neither overflow nor vanish.
class GemvInput {
  float* const data;
  const Int width;  // padded

  float& factor() const { return data[width]; }

#ifdef FQ_AVX2
  // Integer products are twice as fast here as decoding E2M1. A lane's 8 values become multiples of a unit that is
  // 2^-21 of their largest, which is as fine as an FP32 sum of them. That takes three bytes each, and mostly two.
  struct Limbs {
    Ints bytes[3][2];  // high to low, for the low nibbles and the high ones
    Ints offset;       // the table adds 12 to twice each code, since one side of the product must be unsigned
    Floats unit;
  };
  static_assert(sizeof(Limbs) == 64 * sizeof(float));

  uint8_t* has_third_limb() const { return reinterpret_cast<uint8_t*>(data + width + 1); }

  void to_limbs() const {
    for (Int step = 0; step < width / 64; step++) {
      Floats x[8], most = splat(0x1p-100f);
    UNROLL for (int v = 0; v < 8; v++)
        most = _mm256_max_ps(most, magnitude(x[v] = load<Floats>(data + 64 * step + 8 * v)));
      Limbs limbs = {{}, {}, Floats(Ints(most) & 0x7F800000) * 0x1p-21f};
      Floats inverse = 1 / limbs.unit;
      UNROLL for (int v = 0; v < 8; v++) {
        Words units = Words(_mm256_cvtps_epi32(x[v] * inverse)), bytes = (units + 0x8080) ^ 0x8080;  // each is signed
        UNROLL for (int i = 0; i < 3; i++) limbs.bytes[i][v % 2] |= Ints((bytes >> (16 - 8 * i) & 255) << 8 * (v / 2));
        limbs.offset = Ints(Words(limbs.offset) + 12 * units);
      }
      __m256i third = __m256i(limbs.bytes[2][0] | limbs.bytes[2][1]);
      has_third_limb()[step] = !_mm256_testz_si256(third, third);
      if (!has_third_limb()[step]) limbs.offset >>= 8, limbs.unit *= 256;
      limbs.unit /= 2;
      store(data + 64 * step, limbs);
    }
  }

  template <int BLOCK, int ROWS>
  METHOD void dot(Decoding<E2M1, BLOCK> (&rows)[ROWS], Int first, Int count, Floats* totals) const {
    const __m256i table = byte_table(0x181412100F0E0D0C, 0x00040608090A0B0C);
    const char* x = reinterpret_cast<const char*>(data + first);
    for (const uint8_t *third = has_third_limb() + first / 64, *end = third + ceil_div(count, 64); third < end;) {
      UNROLL for (int step = 0; step < 2; step++, x += sizeof(Limbs)) {
        __m256i low[ROWS], high[ROWS];
        Words sums[ROWS];
        auto limb = [&](int row, int i, int16_t weight) {
          __m256i pairs = _mm256_maddubs_epi16(low[row], load<__m256i>(x + 64 * i));
          pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(high[row], load<__m256i>(x + 64 * i + 32)));
          return Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(weight)));
        };
        UNROLL for (int row = 0; row < ROWS; row++) {
          Words words = load<Words>(rows[row].codes + 32 * step);
          low[row] = _mm256_shuffle_epi8(table, __m256i(words & 0x0F0F0F0F));
          high[row] = _mm256_shuffle_epi8(table, __m256i(words >> 4 & 0x0F0F0F0F));
          sums[row] = limb(row, 0, 256) + limb(row, 1, 1);
        }
        if (*third++) UNROLL for (int row = 0; row < ROWS; row++) sums[row] = (sums[row] << 8) + limb(row, 2, 1);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Floats units = _mm256_cvtepi32_ps(__m256i(sums[row] - load<Words>(x + offsetof(Limbs, offset))));
          Floats sum = units * load<Floats>(x + offsetof(Limbs, unit));
          totals[row] = multiply_add(sum, rows[row].scale(64 * step), totals[row]);
        }
      }
      UNROLL for (auto& row : rows) row.next_chunk();
    }
  }
#endif

  // A group is the steps whose lanes keep their scales.
  template <class Row, int ROWS> METHOD void dot(Row (&rows)[ROWS], Int first, Int count, Floats* totals) const {
    constexpr int GROUP = std::max(Row::VALUES, Row::BLOCK), CHAINS = std::clamp(GROUP / LANES / 4, 1, 4);
    for (const float *x = data + first, *end = x + count; x < end; x += CHUNK) {
      UNROLL for (int group = 0; group < CHUNK; group += GROUP) {
        Floats sums[ROWS][CHAINS] = {};
        UNROLL for (int at = group; at < group + GROUP; at += Row::VALUES)
          UNROLL for (int row = 0; row < ROWS; row++) {
            Floats values[Row::VECTORS];
            rows[row].step(at, values);
            UNROLL for (int v = 0; v < Row::VECTORS; v++) {
              Floats& sum = sums[row][(at / LANES + v) % CHAINS];
              sum = multiply_add(values[v], load<Floats>(x + at + v * LANES), sum);
            }
          }
        UNROLL for (int row = 0; row < ROWS; row++) {
          UNROLL for (int half = CHAINS / 2; half; half /= 2)
            UNROLL for (int i = 0; i < half; i++) sums[row][i] += sums[row][i + half];
          totals[row] = multiply_add(sums[row][0], rows[row].scale(group), totals[row]);
        }
      }
      UNROLL for (auto& row : rows) row.next_chunk();
    }
  }

  Floats dot(const uint16_t* bf16) const {
    Floats sums[4] = {};
    for (Int at = 0; at < width; at += 4 * LANES) {
      __builtin_prefetch(bf16 + at + PREFETCH / 2);
      UNROLL for (int v = 0; v < 4; v++) {
        Floats weight = Floats(widened(bf16 + at + v * LANES) << 16);
        sums[v] = multiply_add(weight, load<Floats>(data + at + v * LANES), sums[v]);
      }
    }
    return sums[0] + sums[1] + (sums[2] + sums[3]);
  }

  // Rows of E2M1 go in pairs, which share the loads of the token. E4M3 waits for memory, where one stream is faster.
  template <class Row>
  __attribute__((noinline)) void add_rows(const Weights& weights, Int top, Int rows, float* totals) const {
    constexpr int ROWS = Row::PER_BYTE;
    Floats partials[TASK_ROWS];
    std::fill_n(partials, padded(rows, 4), Floats{});
    for (Int first = 0; first < weights.width; first += GEMV_SEGMENT) {
      Int count = std::min(GEMV_SEGMENT, weights.width - first);
      Segments segments[] = {{weights, first, count}, {weights, first, count}};
      for (Int row = 0; row < rows; row += ROWS) {
        Row own[ROWS];
        UNROLL for (int i = 0; i < ROWS; i++) {
          segments[i].go_to(top + std::min(row + i, rows - 1));
          own[i] = {segments[i].codes, segments[i].scales};
        }
        Floats sums[ROWS];
        UNROLL for (int i = 0; i < ROWS; i++) sums[i] = partials[row + i];
        dot(own, first, count, sums);
        UNROLL for (int i = 0; i < ROWS; i++) partials[row + i] = sums[i];
      }
    }
    for (Int row = 0; row < rows; row += 4)
      store(totals + row, sums_of(partials[row], partials[row + 1], partials[row + 2], partials[row + 3]));
  }

 public:
  static Int room(Int width) { return padded(width) + 1 + ceil_div(padded(width), 256); }

  static bool serves(const Weights& weights) {
    return weights.format.element != UNQUANTIZED || (weights.dtype == BF16 && weights.width % CHUNK == 0);
  }

  GemvInput(float* data, const Weights& weights) : data(data), width(padded(weights.width)) {}

  void fill(const float* x, const Weights& weights) const {
    factor() = std::max(bits_as<float>(bits_as<uint32_t>(amax_of(x, width)) & 0x7F800000), 0x1p-126f);
    float inverse = 1 / factor(), shift = weights.format.element == E4M3 ? E4M3_SHIFT : 1;
    for (Int i = 0; i < width; i++) data[i] = x[i] * inverse * shift;
#ifdef FQ_AVX2
    if (weights.format.element == E2M1) to_limbs();
#endif
  }

  // totals[row] = this · weights[top + row], for up to TASK_ROWS rows. It may write the rest of those too.
  void multiply(const Weights& weights, Int top, Int rows, float* totals) const {
    if (weights.format.element == UNQUANTIZED) {
      const uint16_t* values = reinterpret_cast<const uint16_t*>(weights.codes);
      for (Int row = 0; row < rows; row++) totals[row] = sum_of(dot(values + (top + row) * width));
    } else {
      with_decoding(weights.format, [&](auto decoding) { add_rows<decltype(decoding)>(weights, top, rows, totals); });
    }
    for (Int row = 0; row < rows; row++) totals[row] = totals[row] * factor() * weights.factor();
  }
};
