// One token against packed weights, which go from memory straight into its sums.
#pragma once

#include "gemm.h"
#if defined(FQ_AVX2)
#include "limbs.h"
#elif defined(FQ_VNNI)
#include "vnni_limbs.h"
#endif

// A padded, interleaved token in the form that its weights take. It lies over a power of two, so that the products
// with shifted codes neither overflow nor vanish.
class GemvInput {
  float* const data;
  const Int width;  // padded

  float& factor() const { return data[width]; }

  // A group is the steps whose lanes keep their scales.
  template <class Row> METHOD Floats dot(Row row, Int first, Int count, Floats total) const {
#if defined(FQ_AVX2) || defined(FQ_VNNI)
    if constexpr (is_nibble(Row::ELEMENT)) return Limbs::dot(data + first, data + first + padded(count), row, total);
#endif
    constexpr int GROUP = std::max(Row::VALUES, Row::BLOCK), CHAINS = std::clamp(GROUP / LANES / 4, 1, 4);
    for (const float *x = data + first, *end = x + count; x < end; x += CHUNK, row.next_chunk())
      UNROLL for (int group = 0; group < CHUNK; group += GROUP) {
        Floats sums[CHAINS] = {}, values[Row::VECTORS];
        UNROLL for (int v = 0; v < GROUP / LANES; v++) {
          if (v % Row::VECTORS == 0) row.step(group + v * LANES, values);
          Floats own = load<Floats>(x + group + v * LANES);
          sums[v % CHAINS] = multiply_add(values[v % Row::VECTORS], own, sums[v % CHAINS]);
        }
        UNROLL for (int half = CHAINS / 2; half; half /= 2)
          UNROLL for (int i = 0; i < half; i++) sums[i] += sums[i + half];
        total = multiply_add(sums[0], row.scale(group), total);
      }
    return total;
  }

  Floats dot(const uint16_t* bf16) const {
    Floats sums[4] = {};
    for (Int at = 0; at < width; at += 4 * LANES) {
      __builtin_prefetch(bf16 + at + PREFETCH / 2);
      if (FAR_PREFETCH) __builtin_prefetch(bf16 + at + FAR_PREFETCH / 2, 0, 2);
      UNROLL for (int v = 0; v < 4; v++) {
        Floats weight = Floats(widened(bf16 + at + v * LANES) << 16);
        sums[v] = multiply_add(weight, load<Floats>(data + at + v * LANES), sums[v]);
      }
    }
    return sums[0] + sums[1] + (sums[2] + sums[3]);
  }

  template <class Row>
  __attribute__((noinline)) void add_rows(const Weights& weights, Int top, Int rows, float* totals) const {
    Floats partials[TASK_ROWS];
    std::fill_n(partials, padded(rows, 4), Floats{});
    for (Int first = 0; first < weights.width; first += GEMV_SEGMENT) {
      Int count = std::min(GEMV_SEGMENT, weights.width - first);
      Segments segments(weights, first, count);
      for (Int row = 0; row < rows; row++) {
        segments.go_to<Row::ELEMENT>(top + row);
        if (FAR_PREFETCH) segments.prefetch_scales(top + row + 8);
        partials[row] = dot(Row{segments.codes, segments.scales}, first, count, partials[row]);
      }
    }
    for (Int row = 0; row < rows; row += 4)
      store(totals + row, sums_of(partials[row], partials[row + 1], partials[row + 2], partials[row + 3]));
  }

 public:
  static Int room(Int width) { return padded(width) + 1; }

  static bool serves(const Weights& weights) {
    return weights.format.element != UNQUANTIZED || (weights.dtype == BF16 && weights.width % CHUNK == 0);
  }

  GemvInput(float* data, const Weights& weights) : data(data), width(padded(weights.width)) {}

  void fill(const float* x, const Weights& weights) const {
    factor() = std::max(bits_as<float>(bits_as<uint32_t>(amax_of(x, width)) & 0x7F800000), 0x1p-126f);
    float inverse = 1 / factor(), shift = weights.format.element == E4M3 ? E4M3_SHIFT : 1;
    for (Int i = 0; i < width; i++) data[i] = x[i] * inverse * shift;
#if defined(FQ_AVX2) || defined(FQ_VNNI)
    if (Element element = weights.format.element; is_nibble(element))
      for (float* chunk = data; chunk < data + width; chunk += CHUNK) store(chunk, Limbs::of(chunk, element));
#endif
  }

  // totals[row] = this · weights[top + row], for up to TASK_ROWS rows. It may write the rest of those too.
  void multiply(const Weights& weights, Int top, Int rows, float* totals) const {
    if (weights.format.element == UNQUANTIZED) {
      const uint16_t* values = reinterpret_cast<const uint16_t*>(weights.codes);
      for (Int row = 0; row < rows; row++) totals[row] = sum_of(dot(values + (top + row) * width));
    } else {
      with_decoding(weights, [&](auto decoding) { add_rows<decltype(decoding)>(weights, top, rows, totals); });
    }
    for (Int row = 0; row < rows; row++) totals[row] = totals[row] * factor() * weights.factor();
  }
};
