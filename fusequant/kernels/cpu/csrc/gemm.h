// Products of FP32 tokens and packed weights. Both lie along K, so nothing is transposed.
#pragma once

#include "weights.h"

// A task is this many rows against this many tokens, whose segments fill half of a small L2.
#ifdef FQ_TILES
constexpr Int TASK_ROWS = 64, TASK_TOKENS = 128, TOKEN_MULTIPLE = 16;
#else
constexpr Int TASK_ROWS = 64, TASK_TOKENS = 66, TOKEN_MULTIPLE = TILE_TOKENS;
#endif

// totals[token][row] += x[token] · panel[row], for TILE_ROWS rows. `count` is a multiple of LANES.
template <int TOKENS>
INLINE void tile(const float* panel, Int stride, const float* const* x, Int first, Int count, float* totals) {
  Floats sums[TOKENS][TILE_ROWS] = {};
  const float* rows[TOKENS];
  UNROLL for (int t = 0; t < TOKENS; t++) rows[t] = x[t] + first;
  for (Int k = 0; k < count; k += LANES) {
    Floats own[TOKENS];
    UNROLL for (int t = 0; t < TOKENS; t++) own[t] = load<Floats>(rows[t] + k);
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
      Floats weight = load<Floats>(panel + row * stride + k);
      UNROLL for (int t = 0; t < TOKENS; t++) sums[t][row] = multiply_add(weight, own[t], sums[t][row]);
    }
  }
  UNROLL for (int t = 0; t < TOKENS; t++) {
    float* out = totals + t * TASK_ROWS;
    store(out, load<Quad>(out) + sums_of(sums[t][0], sums[t][1], sums[t][2], sums[t][3]));
  }
}

template <int TOKENS = TILE_TOKENS>
void tiles(const float* panel, Int stride, const float* const* x, Int tokens, Int first, Int count, float* totals) {
  for (; tokens >= TOKENS; tokens -= TOKENS, x += TOKENS, totals += TOKENS * TASK_ROWS)
    tile<TOKENS>(panel, stride, x, first, count, totals);
  if constexpr (TOKENS > 1) tiles<TOKENS - 1>(panel, stride, x, tokens, first, count, totals);
}

// totals[token][TASK_ROWS] = x[token] · weights[top + row], for padded, interleaved tokens. It must start as zeros.
static void multiply(const Weights& weights, Int top, Int rows, const float* const* x, Int tokens, float* totals) {
  for (Int first = 0; first < weights.width; first += SEGMENT) {
    Int count = std::min(SEGMENT, weights.width - first);
    alignas(64) float panel[TILE_ROWS * PANEL_STRIDE];
    for (Int row = 0; row < rows; row += TILE_ROWS) {
      decode_panel(weights, top + row, std::min<Int>(TILE_ROWS, rows - row), first, count, panel);
      tiles(panel, PANEL_STRIDE, x, tokens, first, padded(count), totals + row);
    }
  }
  float factor = weights.factor();
  for (Int i = 0; i < tokens * TASK_ROWS; i++) totals[i] *= factor;
}
