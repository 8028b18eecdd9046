// csrc/amx.h in plain C++, after Intel's manual. It runs on any CPU, and AddressSanitizer sees what it touches.
#include "../../fusequant/kernels/cpu/csrc/simd.h"

struct TileRegisters {};

static thread_local float tile_registers[8][16][16];

template <int TILE> void zero_tile() { std::memset(tile_registers[TILE], 0, sizeof tile_registers[TILE]); }

template <int TILE> void load_tile(const float* from, Int stride) {
  for (int row = 0; row < 16; row++) std::memcpy(tile_registers[TILE][row], from + row * stride, 64);
}

template <int TILE> void store_tile(float* to, Int stride) {
  for (int row = 0; row < 16; row++) std::memcpy(to + row * stride, tile_registers[TILE][row], 64);
}

INLINE Floats half_of(Words pairs, int half) {
  Words bits = half ? pairs & 0xFFFF0000 : pairs << 16;
  return Floats(bits & Words((bits & 0x7F800000) != 0));
}

template <int SUMS, int WEIGHTS, int TOKENS> void multiply_tiles() {
  auto& tiles = tile_registers;
  for (int row = 0; row < 16; row++)
    for (int token = 0; token < 16; token += LANES) {
      Floats sums[2] = {};
      for (int pair = 0; pair < 16; pair++)
        for (int half = 0; half < 2; half++)
          sums[half] += half_of(load<uint32_t>(&tiles[WEIGHTS][row][pair]) + Words{}, half) *
                        half_of(load<Words>(&tiles[TOKENS][pair][token]), half);
      store(&tiles[SUMS][row][token], load<Floats>(&tiles[SUMS][row][token]) + (sums[0] + sums[1]));
    }
}

INLINE Floats zipped(Floats a, Floats b, int half) {
  Floats lanes = {};
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = (lane % 2 ? b : a)[lane / 2 + half * LANES / 2];
  return lanes;
}
