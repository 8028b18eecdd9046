// Products on AMX's tiles, whose operands are BF16. Nothing is rounded for that: a code is exact in BF16, and so is its
// product with a narrow scale. FP32 scales stay apart, and multiply the sums. A float here often holds a pair of BF16s.
#pragma once

#include "gemm.h"

constexpr Int TILE = 16;  // rows, tokens or pairs
constexpr Int LEAST_TILED = 12;  // tokens. Fewer are faster in FP32.
constexpr Int PAIRS_SEGMENT = 512, PAIRS_STRIDE = PAIRS_SEGMENT / 2 + TILE;

INLINE Floats paired(Floats a, Floats b) { return Floats(Words(a) >> 16 | (Words(b) & 0xFFFF0000)); }

// to(j)[i] = from(i)[j], for a square of LANES.
template <class From, class To> INLINE void transpose(const From& from, const To& to) {
  Floats rows[LANES], next[LANES];
  UNROLL for (int i = 0; i < LANES; i++) rows[i] = load<Floats>(from(i));
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    UNROLL for (int i = 0; i < LANES; i++) next[i] = zipped(rows[i / 2], rows[i / 2 + LANES / 2], i % 2);
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
  UNROLL for (int j = 0; j < LANES; j++) store(to(j), rows[j]);
}

// Two tiles of rows by a segment. INT4 times a 16-bit scale has up to 15 bits, and so is the sum of two planes.
struct Bf16Panel {
  alignas(64) float pairs[2][2 * TILE][PAIRS_STRIDE];
  float scales[PAIRS_SEGMENT / CHUNK][2 * TILE];
  int planes;

  // The same chunk of the next two tiles' rows, to L2.
  INLINE void prefetch_next_panel(const Weights& weights, const uint8_t* chunk) {
    for (Int at = 0; at < weights.bytes(CHUNK); at += 64)
      __builtin_prefetch(chunk + 2 * TILE * weights.bytes(weights.width) + at, 0, 2);
  }

  template <int PLANES> METHOD void put(Int row, Int at, const Floats* chunk) {
    UNROLL for (int v = 0; v < CHUNK / LANES; v += 2) {
      auto rest = [&](int i) { return chunk[v + i] - Floats(Words(chunk[v + i]) & 0xFFFF0000); };
      store(&pairs[0][row][(at + v * LANES) / 2], paired(chunk[v], chunk[v + 1]));
      if (PLANES == 2) store(&pairs[1][row][(at + v * LANES) / 2], paired(rest(0), rest(1)));
    }
  }

  template <class Row, bool APART> void decode(const Weights& weights, Int top, Int rows, Int first, Int count) {
    constexpr int PLANES = !APART && (Row::ELEMENT == INT4 || Row::ELEMENT == UINT4) ? 2 : 1;
    Segments segments(weights, first, count);
    planes = PLANES;
    for (Int row = 0; row < rows; row++) {
      segments.go_to<Row::ELEMENT>(top + row);
      segments.prefetch_scales(top + row + 2 * TILE);
      Row own{segments.codes, segments.scales};
      for (Int left = 0; left < count; left += CHUNK, own.next_chunk()) {
        Floats chunk[CHUNK / LANES];
        UNROLL for (int at = 0; at < CHUNK; at += Row::VALUES) {
          Floats *values = chunk + at / LANES, scale = own.scale(at);
          own.step(at, values);
          UNROLL for (int v = 0; v < Row::VECTORS; v++) {
            if (Row::SHIFT != 1) values[v] *= Row::SHIFT;
            if (!APART) values[v] *= scale;
          }
        }
        prefetch_next_panel(weights, own.codes);
        put<PLANES>(row, left, chunk);
        scales[left / CHUNK][row] = APART ? *own.scales : 1;
      }
    }
  }

  void copy(const Weights& weights, Int top, Int rows, Int first, Int count) {
    Values values = {const_cast<uint8_t*>(weights.codes), BF16};
    planes = 1;
    for (Int row = 0; row < rows; row++)
      for (Int left = 0; left < count; left += CHUNK) {
        Floats chunk[CHUNK / LANES];
        Values own = values + ((top + row) * weights.width + first + left);
        own.read(reinterpret_cast<float*>(chunk), std::min(CHUNK, count - left), CHUNK);
        prefetch_next_panel(weights, static_cast<const uint8_t*>(own.data));
        put<1>(row, left, chunk);
        scales[left / CHUNK][row] = 1;
      }
  }

  void fill(const Weights& weights, Int top, Int rows, Int first, Int count) {
    if (weights.format.element == UNQUANTIZED) copy(weights, top, rows, first, count);
    else
      with_decoding(weights, [&](auto decoding) {
        using Row = decltype(decoding);
        if constexpr (Row::BLOCK == CHUNK)
          if (weights.format.scale == FP32_SCALE) return decode<Row, true>(weights, top, rows, first, count);
        decode<Row, false>(weights, top, rows, first, count);
      });
    for (int plane = 0; plane < planes; plane++)
      for (Int row = rows; row < 2 * TILE; row++) std::fill_n(pairs[plane][row], PAIRS_STRIDE, 0.0f);
  }
};

// A group's tokens as tiles take them: for each TILE of them, a row for each pair, and then one for each chunk's scale.
class Bf16Tokens {
  float* const data;
  const Int width, tokens;  // the width is padded

  static Int slab_rows(Int width) { return padded(width) / 2 + padded(ceil_div(width, CHUNK), TILE); }
  float* slab(Int token) const { return data + token * slab_rows(width); }

  // sums[row][token] += panel[row] · this[token], over `count` values of the same scales, from `at` in the panel.
  template <int SLABS>
  METHOD void add(const Bf16Panel& panel, Int rows, Int first, Int at, Int count, Int token, float* sums) const {
    alignas(64) float products[2 * TILE][2 * TILE];
    zero_tile<0>(), zero_tile<1>();
    if (SLABS == 2) zero_tile<2>(), zero_tile<3>();
    for (Int pair = at / 2; pair < (at + count) / 2; pair += TILE) {
      load_tile<6>(slab(token) + (first / 2 + pair) * TILE, TILE);
      for (int plane = 0; plane < panel.planes; plane++) {
        load_tile<4>(&panel.pairs[plane][0][pair], PAIRS_STRIDE), multiply_tiles<0, 4, 6>();
        load_tile<5>(&panel.pairs[plane][TILE][pair], PAIRS_STRIDE), multiply_tiles<1, 5, 6>();
        if (SLABS == 1) continue;
        if (!plane) load_tile<7>(slab(token + TILE) + (first / 2 + pair) * TILE, TILE);
        multiply_tiles<2, 4, 7>(), multiply_tiles<3, 5, 7>();
      }
    }
    store_tile<0>(products[0], 2 * TILE), store_tile<1>(products[TILE], 2 * TILE);
    if (SLABS == 2) store_tile<2>(products[0] + TILE, 2 * TILE), store_tile<3>(products[TILE] + TILE, 2 * TILE);
    Int scale_row = width / 2 + (first + at) / CHUNK;
    Floats scales[SLABS * TILE / LANES];
    UNROLL for (int i = 0; i < SLABS * TILE; i += LANES)
      scales[i / LANES] = load<Floats>(slab(token + i / TILE * TILE) + scale_row * TILE + i % TILE);
    for (Int row = 0; row < rows; row++) {
      Floats scale = splat(panel.scales[at / CHUNK][row]);
      UNROLL for (int i = 0; i < SLABS * TILE; i += LANES) {
        float* sum = sums + row * TASK_TOKENS + token + i;
        store(sum, multiply_add(load<Floats>(products[row] + i) * scale, scales[i / LANES], load<Floats>(sum)));
      }
    }
  }

 public:
  static bool serves(const Weights& weights, const Format& activations, bool is_bf16) {
    auto is_exact = [](const Format& format, bool if_plain) {
      return format.element == UNQUANTIZED ? if_plain : format.scale != FP32_SCALE || format.block >= CHUNK;
    };
    return weights.width >= CHUNK && is_exact(weights.format, weights.dtype == BF16) && is_exact(activations, is_bf16);
  }

  static Int room(Int width) { return TASK_TOKENS * slab_rows(width); }
  static Int token_room(Int width) { return width / CHUNK + TILE + padded(width); }

  // Casts a padded row in place, to its pairs and then its chunks' scales.
  static void cast(float* row, const Weights& weights, const Format& format, float given) {
    Int width = padded(weights.width), chunks = width / CHUNK;
    std::fill_n(row + width, padded(chunks, TILE), 1.0f);
    as_activations(row, weights.width, format, BF16, given, row + width);
    interleave(row, weights.width, weights);
    for (Int i = 0; i < width; i += 2 * LANES)
      store(row + i / 2, paired(load<Floats>(row + i), load<Floats>(row + i + LANES)));
    std::copy_n(row + width, padded(chunks, TILE), row + width / 2);
  }

  Bf16Tokens(float* data, Int width, Int tokens) : data(data), width(padded(width)), tokens(tokens) {}

  // The last token fills up its tile.
  void fill(const float* const* x) const {
    for (Int token = 0; token < padded(tokens, TILE); token += LANES)
      for (Int row = 0; row < slab_rows(width); row += LANES)
        transpose([&](int i) { return x[std::min(token + i, tokens - 1)] + row; },
                  [&](int j) { return slab(token / TILE * TILE) + (row + j) * TILE + token % TILE; });
  }

  // totals[token][TASK_ROWS] = this[token] · weights[top + row]. It may write the rest of TASK_TOKENS too.
  void multiply(const Weights& weights, const Format& activations, Int top, Int rows, float* totals) const {
    auto by_chunk = [](const Format& format) { return format.scale == FP32_SCALE && format.block == CHUNK; };
    Int span = by_chunk(weights.format) || by_chunk(activations) ? CHUNK : PAIRS_SEGMENT;
    TileRegisters registers;
    Bf16Panel panel;
    for (Int row = 0; row < TASK_ROWS; row += 2 * TILE) {
      alignas(64) float sums[2 * TILE * TASK_TOKENS];
      for (Int i = 0; i < 2 * TILE; i++) std::fill_n(sums + i * TASK_TOKENS, padded(tokens, TILE), 0.0f);
      Int own = std::min(2 * TILE, rows - row);
      for (Int first = 0; own > 0 && first < weights.width; first += PAIRS_SEGMENT) {
        Int count = std::min(PAIRS_SEGMENT, weights.width - first);
        panel.fill(weights, top + row, own, first, count);
        for (Int token = 0; token < tokens; token += 2 * TILE)
          for (Int at = 0; at < count; at += span) {
            Int values = std::min(span, padded(count) - at);
            if (tokens - token > TILE) add<2>(panel, own, first, at, values, token, sums);
            else add<1>(panel, own, first, at, values, token, sums);
          }
      }
      for (Int i = 0; i < 2 * TILE; i += LANES)
        for (Int token = 0; token < tokens; token += LANES)
          transpose([&](int j) { return sums + (i + j) * TASK_TOKENS + token; },
                    [&](int j) { return totals + (token + j) * TASK_ROWS + row + i; });
    }
    float factor = weights.factor();
    for (Int i = 0; i < tokens * TASK_ROWS; i++) totals[i] *= factor;
  }
};
