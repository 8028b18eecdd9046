// Casts to block-scaled formats, bit for bit as in `reference.casts`.
#pragma once

#include <utility>

#include "rows.h"

enum Element : Int { E4M3, E2M1, INT8, INT4, UINT4, UNQUANTIZED };
enum ScaleKind : Int { FP32_SCALE, POW2_SCALE, E8M0_SCALE, E4M3_SCALE, BF16_SCALE, FP16_SCALE };

constexpr bool is_nibble(Element element) { return element == E2M1 || element == INT4 || element == UINT4; }

struct Format {
  Element element;
  Int block_rows, block;
  ScaleKind scale;

  bool is_per_row() const { return block > CHUNK; }
};

struct Limits {
  float largest, smallest_normal, amax_floor;
  int mantissa_bits;
};

constexpr Limits LIMITS[] = {{448, 0x1p-6f, 1e-4f, 3}, {6, 1, 6 * 0x1p-126f, 1}, {127, 0, 127 * 0x1p-126f, 0}};

// To the nearest code's value, with ties to even, and saturating.
INLINE float nearest(float value, const Limits limits) {
  float magnitude = std::min(std::fabs(value), limits.largest);
  uint32_t power = bits_as<uint32_t>(std::max(magnitude, limits.smallest_normal)) & 0x7F800000;
  float magic = bits_as<float>(power + ((23 - limits.mantissa_bits) << 23));
  return std::copysign(magnitude + magic - magic, value);
}

// Magnitudes order as their bits do, and NaN's are the largest.
INLINE float amax_of(const float* values, Int count) {
  int32_t most = 0;
  for (Int i = 0; i < count; i++) most = std::max(most, bits_as<int32_t>(values[i]) & 0x7FFFFFFF);
  return bits_as<float>(most);
}

struct BlockScale {
  float scale, multiplier;

  // A block without a finite multiplier gets zero codes.
  float scaled(float value) const { return std::fabs(multiplier) < INFINITY ? value * multiplier : 0.0f; }
};

INLINE BlockScale choose_scale(float amax, const Format& format, float floor, float tensor_scale) {
  float largest = LIMITS[format.element].largest;
  if (!std::isfinite(amax)) return {NAN, NAN};
  if (format.scale == E4M3_SCALE) {
    float scale = nearest(amax / largest / tensor_scale, LIMITS[E4M3]);
    return {scale, 1 / tensor_scale / scale};
  }
  amax = std::max(amax, floor);
  if (format.scale == FP32_SCALE) return {amax / largest, largest / amax};
  float scale = bits_as<float>((bits_as<uint32_t>(amax / largest) + 0x007FFFFF) & 0x7F800000);
  return {scale, 1 / scale};
}

template <int BLOCK>
void cast_blocks_and_back(float* row, Int width, const Format format, float tensor_scale, float* apart) {
  const Limits limits = LIMITS[format.element];
  for (float* x = row; x < row + width; x += BLOCK) {
    BlockScale block = choose_scale(amax_of(x, BLOCK), format, limits.amax_floor, tensor_scale);
    float outer = tensor_scale;
    if (apart) apart[(x - row) / CHUNK] = std::exchange(format.scale == FP32_SCALE ? block.scale : outer, 1);
#pragma omp simd
    for (int i = 0; i < BLOCK; i++) x[i] = nearest(block.scaled(x[i]), limits) * block.scale * outer;
  }
}

static void cast_row_and_back(float* row, Int width, const Format format, float given, float* apart) {
  BlockScale block = choose_scale(amax_of(row, width), format, LIMITS[format.element].amax_floor, 1);
  if (given > 0 && std::isfinite(block.scale)) block = {given, 1 / given};
  if (apart) std::fill_n(apart, ceil_div(width, CHUNK), std::exchange(block.scale, 1));
  if (format.element == INT8)
    for (Int i = 0; i < width; i++)
      row[i] = (std::clamp(block.scaled(row[i]), -128.0f, 127.0f) + 0x1.8p23f - 0x1.8p23f) * block.scale;
  else
    for (Int i = 0; i < width; i++) row[i] = nearest(block.scaled(row[i]), LIMITS[E4M3]) * block.scale;
}

// Calls body(std::integral_constant<int, block>).
template <class Body>
INLINE void with_block(Int block, const Body& body) {
  if (block == 16) body(std::integral_constant<int, 16>());
  if (block == 32) body(std::integral_constant<int, 32>());
  if (block == 64) body(std::integral_constant<int, 64>());
  if (block == 128) body(std::integral_constant<int, 128>());
}

// As `reference.layers.as_activations`, in place, for a padded row. A `given` input scale of 0 asks for the row's own.
// With `apart`, each chunk's FP32 scale goes there, and not into its values.
static void as_activations(float* row, Int width, const Format& format, DType dtype, float given,
                           float* apart = nullptr) {
  if (format.element == UNQUANTIZED) return round_to(dtype, row, width);
  if (format.is_per_row()) return cast_row_and_back(row, width, format, given, apart);
  float tensor_scale = 1;
  if (format.scale == E4M3_SCALE) tensor_scale = given > 0 ? given : std::max(amax_of(row, width) / 2688, 0x1p-117f);
  with_block(format.block, [&](auto size) { cast_blocks_and_back<size>(row, width, format, tensor_scale, apart); });
}

// As in `nearest`, the sum rounds. Its low bits then count steps, and each binade above the first adds its own.
INLINE int32_t code_of(float value, Element element) {
  const Limits limits = LIMITS[element];
  int shift = 23 - limits.mantissa_bits;
  float magnitude = std::min(std::fabs(value), limits.largest);
  int32_t power = bits_as<int32_t>(std::max(magnitude, limits.smallest_normal)) & 0x7F800000;
  int32_t steps = bits_as<int32_t>(magnitude + bits_as<float>(power + (shift << 23))) & 0xFF;
  int32_t sign = bits_as<uint32_t>(value) >> 31 << (element == E4M3 ? 7 : 3);
  return sign | (steps + ((power - bits_as<int32_t>(limits.smallest_normal)) >> shift));
}

// A matrix to codes and scales, all contiguous.
struct Cast {
  Values x;
  Int rows, width;
  Format format;
  double floor;
  const float* tensor_scale;
  uint8_t* codes;
  void* scales;

  void store_scale(Int at, float scale) const {
    uint8_t* bytes = static_cast<uint8_t*>(scales);
    if (format.scale == E4M3_SCALE) bytes[at] = scale != scale ? 0x7F : code_of(scale, E4M3);
    else if (format.scale == E8M0_SCALE) bytes[at] = bits_as<uint32_t>(scale) >> 23;
    else static_cast<float*>(scales)[at] = scale;
  }

  void block(Int down, Int across) const {
    Int top = down * format.block_rows, bottom = std::min(rows, top + format.block_rows);
    Int left = across * format.block, count = std::min(format.block, width - left);
    float values[CHUNK], amax[2] = {};
    for (Int row = top; row < bottom; row++) {
      (x + (row * width + left)).read(values, count);
      amax[1] = amax_of(values, count), amax[0] = amax_of(amax, 2);
    }
    BlockScale chosen = choose_scale(amax[0], format, floor, tensor_scale ? *tensor_scale : 1);
    store_scale(down * ceil_div(width, format.block) + across, chosen.scale);
    for (Int row = top; row < bottom; row++) {
      if (bottom - top > 1) (x + (row * width + left)).read(values, count);
      int32_t own[CHUNK + 1];
      if (format.element == E4M3) {
        for (Int i = 0; i < count; i++) own[i] = code_of(chosen.scaled(values[i]), E4M3);
        std::copy_n(own, count, codes + row * width + left);
        continue;
      }
      for (Int i = 0; i < count; i++) own[i] = code_of(chosen.scaled(values[i]), E2M1);
      own[count] = 0;
      uint8_t* out = codes + row * ceil_div(width, 2) + left / 2;
      for (Int i = 0; i < ceil_div(count, 2); i++) out[i] = own[2 * i] | own[2 * i + 1] << 4;
    }
  }

  void run(Int threads) const {
    parallel(ceil_div(rows, format.block_rows), threads_for(8 * rows * width, threads), [&](Int down, int) {
      for (Int across = 0; across < ceil_div(width, format.block); across++) block(down, across);
    });
  }
};
