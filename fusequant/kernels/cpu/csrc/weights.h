// Reading packed weights, in their plain layout.
#pragma once

#include "casts.h"

constexpr Int SEGMENT = 1024;       // values of a row at a time, so that a panel of TILE_ROWS rows stays in L1
constexpr Int GEMV_SEGMENT = 4096;  // whole rows stream best, but the token must stay in L1
constexpr Int PANEL_STRIDE = SEGMENT + 16;
constexpr Int ZEROS = GEMV_SEGMENT / 32;  // from a decoded scale to its zero point

// Bytes ahead, to L1 and to L2. A Xeon's memory is far enough away to need both.
#ifdef FQ_AVX512
constexpr Int PREFETCH = 1024, FAR_PREFETCH = 8192;
#else
constexpr Int PREFETCH = 2048, FAR_PREFETCH = 0;
#endif

// A stack of matrices. Those that are UNQUANTIZED have `dtype`, and no scales.
struct Weights {
  const uint8_t* codes;
  const uint8_t* scales;
  const float* tensor_scale;
  Format format;
  DType dtype;
  Int rows, width;

  Int bytes(Int values) const {
    if (format.element == UNQUANTIZED) return values * size_of(dtype);
    return is_nibble(format.element) ? (values + 1) / 2 : values;
  }
  // With the zero point that follows it.
  Int scale_size() const {
    return (format.scale <= POW2_SCALE ? 4 : format.scale <= E4M3_SCALE ? 1 : 2) * (format.element == UINT4 ? 2 : 1);
  }
  // The values under a decoded scale. A row's only one is repeated for each chunk.
  Int block() const { return std::min(format.block, CHUNK); }
  Int scale_stride() const { return ceil_div(width, format.block) * scale_size(); }
  Int scale_bytes() const { return ceil_div(rows, format.block_rows) * scale_stride(); }

  Weights operator[](Int index) const {
    const uint8_t* own_scales = scales ? scales + index * scale_bytes() : nullptr;
    const float* own_scale = tensor_scale ? tensor_scale + index : nullptr;
    return {codes + index * rows * bytes(width), own_scales, own_scale, format, dtype, rows, width};
  }

  // What sums over decoded rows still lack.
  float factor() const { return tensor_scale ? *tensor_scale : 1; }
};

template <int VECTORS, bool BACK>
void transpose_steps(float* row, Int width) {
  for (float* x = row; x < row + width; x += VECTORS * LANES) {
    float given[VECTORS * LANES];
    std::memcpy(given, x, sizeof given);
    for (int lane = 0; lane < LANES; lane++)
      UNROLL for (int v = 0; v < VECTORS; v++) {
        if (BACK) x[VECTORS * lane + v] = given[v * LANES + lane];
        else x[v * LANES + lane] = given[VECTORS * lane + v];
      }
  }
}

// Put a padded row into the order in which these weights decode, or back.
template <bool BACK = false> void interleave(float* row, Int width, const Weights& weights) {
  if (is_nibble(weights.format.element)) transpose_steps<8, BACK>(row, width);
  else if (weights.format.element != UNQUANTIZED) transpose_steps<E4M3_VECTORS, BACK>(row, width);
}

// Values [first, first + count) of each row of a quantized matrix, as whole chunks of codes and FP32 scales.
class Segments {
  const Weights& weights;
  const Int stride, scale_stride, scale_count, scale_reach, count, row_shift;
  const uint8_t *first_codes, *first_scales, *scales_end;
  alignas(64) uint8_t padded_codes[GEMV_SEGMENT], padded_scales[4 * GEMV_SEGMENT / 16];
  alignas(64) float decoded_scales[GEMV_SEGMENT / 16];

 public:
  const uint8_t* codes;
  const float* scales;

  Segments(const Weights& w, Int first, Int count)
      : weights(w), stride(w.bytes(w.width)), scale_stride(w.scale_stride()),
        scale_count(padded(count) / w.block()),
        scale_reach(w.format.scale <= POW2_SCALE ? 0 : padded(scale_count, LANES) * w.scale_size()), count(count),
        row_shift(__builtin_ctzll(w.format.block_rows)),
        first_codes(w.codes + w.bytes(first)), first_scales(w.scales + first / w.format.block * w.scale_size()),
        scales_end(w.scales + w.scale_bytes()) {}

  template <Element ELEMENT> METHOD void go_to(Int row) {
    const uint8_t* stored = first_scales + (row >> row_shift) * scale_stride;
    codes = first_codes + row * stride;
    // Narrow scales are read a vector at a time, which may go into the next row, but not beyond the last.
    if (count % CHUNK || scales_end - stored < scale_reach) stored = pad(stored);
    scales = decoded_scales;
    if (ELEMENT == UINT4 || (ELEMENT == INT4 && weights.format.scale == FP16_SCALE)) {
      constexpr int PARTS = ELEMENT == UINT4 ? 2 : 1;
      if (weights.format.scale == BF16_SCALE) convert<PARTS, uint16_t>(stored, from_bf16);
      else if (weights.format.scale == FP16_SCALE) convert<PARTS, uint16_t>(stored, from_fp16);
      else convert<PARTS, float>(stored, [](float value) { return value; });
    } else if (ELEMENT == INT4 && weights.format.scale == BF16_SCALE) {
      for (Int i = 0; i < scale_count; i += LANES)
        store(decoded_scales + i, widened(reinterpret_cast<const uint16_t*>(stored) + i) << 16);
    } else if (!is_nibble(ELEMENT) && weights.format.is_per_row()) {
      for (Int i = 0; i < scale_count; i += LANES) store(decoded_scales + i, splat(load<float>(stored)));
    } else if (weights.format.scale == E4M3_SCALE) {
      for (Int i = 0; i < scale_count; i += LANES) {
        Floats values = e4m3_as_fp32(widened(stored + i) << 24) * 0x1p120f;
        store(decoded_scales + i, Ints(values) | (magnitude(values) > 448));
      }
    } else if (weights.format.scale == E8M0_SCALE) {
      for (Int i = 0; i < scale_count; i += LANES) {
        Words bytes = widened(stored + i);  // 2^-127 and NaN both need the top mantissa bit
        store(decoded_scales + i, bytes << 23 | (Words((bytes == 0) | (bytes == 255)) & 1 << 22));
      }
    } else {
      scales = reinterpret_cast<const float*>(stored);
    }
  }

  // To L2. The row may lie beyond the matrix.
  METHOD void prefetch_scales(Int row) const {
    const uint8_t* stored = first_scales + (row >> row_shift) * scale_stride;
    for (Int at = 0; at < scale_reach; at += 64) __builtin_prefetch(stored + at, 0, 2);
  }

 private:
  template <int PARTS, class Stored, class Function> METHOD void convert(const uint8_t* stored, Function to_float) {
    for (Int i = 0, end = scale_count; i < end; i++)
      UNROLL for (int part = 0; part < PARTS; part++)
        decoded_scales[part * ZEROS + i] = to_float(load<Stored>(stored + (PARTS * i + part) * sizeof(Stored)));
  }

  __attribute__((noinline)) const uint8_t* pad(const uint8_t* stored) {
    std::memset(padded_codes, 0, weights.bytes(padded(count)));
    std::memset(padded_scales, 0, weights.scale_size() * padded(scale_count, LANES));
    codes = static_cast<uint8_t*>(std::memcpy(padded_codes, codes, weights.bytes(count)));
    std::memcpy(padded_scales, stored, ceil_div(count, weights.format.block) * weights.scale_size());
    return padded_scales;
  }
};

// A step decodes VALUES codes.
template <Element ELEMENT_, int BLOCK_> struct Decoding {
  static constexpr Element ELEMENT = ELEMENT_;
  static constexpr int VECTORS = is_nibble(ELEMENT) ? 8 : E4M3_VECTORS, VALUES = VECTORS * LANES;
  static constexpr int BLOCK = BLOCK_, PER_BYTE = is_nibble(ELEMENT) ? 2 : 1;
  static constexpr float SHIFT = ELEMENT == E4M3 ? E4M3_SHIFT : 1;

  const uint8_t* codes;
  const float* scales;

  METHOD void step(int at, Floats* out) const {
    if constexpr (ELEMENT == E4M3) decode_e4m3(codes + at, out);
    if constexpr (ELEMENT == INT8) decode_int8(codes + at, out);
    if constexpr (ELEMENT == E2M1) decode_e2m1(codes + at / 2, out);
    if constexpr (ELEMENT == INT4) decode_int4<8>(codes + at / 2, out);
    if constexpr (ELEMENT == UINT4) {
      decode_int4<0>(codes + at / 2, out);
      UNROLL for (int v = 0; v < VECTORS; v++) out[v] -= zero_point(at);
    }
  }

  METHOD Floats scale(int at) const { return spread(scales + at / BLOCK); }
  METHOD Floats zero_point(int at) const { return spread(scales + ZEROS + at / BLOCK); }

  INLINE Floats spread(const float* own) {
    constexpr int COUNT = VALUES / BLOCK;
    if (COUNT <= 1) return splat(*own);
    if (COUNT == LANES) return load<Floats>(own);
#if defined(FQ_AVX512)
    Floats few = COUNT == 8   ? _mm512_castps256_ps512(load<__m256>(own))
                 : COUNT == 4 ? _mm512_castps128_ps512(load<__m128>(own))
                              : _mm512_castpd_ps(_mm512_set1_pd(load<double>(own)));
    return _mm512_permutexvar_ps(__m512i(lane_numbers() * VECTORS / BLOCK), few);
#elif defined(FQ_AVX2)
    Floats few = COUNT == 4 ? _mm256_broadcast_ps(reinterpret_cast<const __m128*>(own))
                            : Floats(_mm256_set1_pd(load<double>(own)));
    return _mm256_permutevar_ps(few, __m256i(lane_numbers() * VECTORS / BLOCK));
#else
    Floats lanes = {};
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = own[VECTORS * lane / BLOCK];
    return lanes;
#endif
  }

  METHOD void next_chunk() {
    UNROLL for (int line = 0; line < CHUNK / PER_BYTE; line += 64) {
      __builtin_prefetch(codes + line + PREFETCH);
      if (FAR_PREFETCH) __builtin_prefetch(codes + line + FAR_PREFETCH, 0, 2);
    }
    codes += CHUNK / PER_BYTE, scales += CHUNK / BLOCK;
  }
};

template <class Body> INLINE void with_decoding(const Weights& weights, const Body& body) {
  Element element = weights.format.element;
  if (element == INT8) return body(Decoding<INT8, CHUNK>());
  with_block(weights.block(), [&](auto block) {
    if (element == E4M3) body(Decoding<E4M3, block>());
    if (element == E2M1) body(Decoding<E2M1, block>());
    if constexpr (block >= 32) {
      if (element == INT4) body(Decoding<INT4, block>());
      if (element == UINT4) body(Decoding<UINT4, block>());
    }
  });
}

// Values [first, first + count) of up to TILE_ROWS rows, interleaved and padded, and over `factor`.
static void decode_panel(const Weights& weights, Int top, Int rows, Int first, Int count, float* panel) {
  std::fill(panel + rows * PANEL_STRIDE, panel + TILE_ROWS * PANEL_STRIDE, 0.0f);
  if (weights.format.element == UNQUANTIZED) {
    Values values = {const_cast<uint8_t*>(weights.codes), weights.dtype};
    for (Int row = 0; row < rows; row++)
      (values + ((top + row) * weights.width + first)).read(panel + row * PANEL_STRIDE, count, padded(count));
    return;
  }
  Segments segments(weights, first, count);
  with_decoding(weights, [&](auto decoding) {
    using Row = decltype(decoding);
    for (Int row = 0; row < rows; row++) {
      segments.go_to<Row::ELEMENT>(top + row);
      Row own{segments.codes, segments.scales};
      for (float *out = panel + row * PANEL_STRIDE, *end = out + count; out < end; out += CHUNK, own.next_chunk())
        UNROLL for (int at = 0; at < CHUNK; at += Row::VALUES) {
          Floats values[Row::VECTORS], scale = own.scale(at);
          own.step(at, values);
          UNROLL for (int v = 0; v < Row::VECTORS; v++) {
            // Zen multiplies a subnormal at full speed only in a fused product.
            if (Row::SHIFT != 1) values[v] = multiply_add(values[v], splat(Row::SHIFT), Floats{});
            store(out + at + v * LANES, values[v] * scale);
          }
        }
    }
  });
}
