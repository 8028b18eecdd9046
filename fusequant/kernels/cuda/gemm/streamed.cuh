// The body of `streamed.py`'s kernels. Needs cpp_bodies.cuh, swiglu.cuh and the weights' decoding before it.
#include <tl_templates/cuda/instruction/wgmma.h>
#include <tl_templates/cuda/intrin.h>

namespace fq {
// `outputs` counts the rows of one matrix of weights. Any of `row_tokens` and the scales may be null.
template <class Value> struct StreamedArguments {
  const CUtensorMap &x_map, &x_sf_map, &w_map, &w_sf_map;
  const int *tiles, *row_tokens;
  const float *row_scales, *tensor_scales;
  Value *out;
  int out_stride, width, outputs, parts;
  float gain, limit;
};

// A group of weights has `Runs` runs of 32, and `GroupBytes` of scales. Tokens are of kind K, and multiply in octets.
template <auto W, Kind K, int Runs, int GroupBytes, int Stages, int Rows, bool Gated> struct StreamedGemm {
  static constexpr bool in_fp8 = K == e4m3;
  static constexpr int depth = 65536 / Rows, panels = depth / 256, half = Rows / 2, tile_rows = Gated ? half : Rows;
  static constexpr int warps = 16, scale_columns = depth / 32 / Runs * GroupBytes;
  static constexpr int splits = in_fp8 ? panels : 2 * panels; // so many warps have the same rows, and split K
  static constexpr int pairs = in_fp8 ? 2 : 4;                // of a thread's totals, for an octet

  // A stage has two halves of weight rows, which when `Gated` are of gate and of up.
  struct Shared {
    uint8_t w[Stages][panels][2][half * 128];           // by 256 of K
    uint8_t x[Stages][2][8 * depth * (in_fp8 ? 1 : 2)]; // an octet's values by token, or its codes by 128 of K
    uint8_t scales[Stages][2][half * scale_columns];
    float x_scales[Stages][2][8][depth / 128];
    float2 partials[warps][pairs][32];
    int4 tile[Stages]; // in a tile's first stage
    Barrier full[Stages], empty[Stages];
  };

  // `count` tokens from row `first` on, against a matrix's weight rows from `row` on.
  struct Tile {
    int matrix, row, first, count;
  };

  template <int Bytes> static FQ_DEVICE void prepare(void *memory) {
    static_assert(sizeof(Shared) == Bytes);
    Shared &shared = *static_cast<Shared *>(memory);
    if (threadIdx.x < Stages) {
      shared.full[threadIdx.x].init(2), shared.empty[threadIdx.x].init(warps);
      tl::fence_barrier_init();
    }
    __syncthreads();
  }

  template <class Arguments> static FQ_DEVICE uint32_t per_part(const Arguments &p) { return (p.outputs - 1) / tile_rows + 1; }
  template <class Arguments> static FQ_DEVICE uint32_t per_entry(const Arguments &p) { return per_part(p) * (Gated ? 1 : p.parts); }

  template <class Arguments, class Role> static FQ_DEVICE void for_each_tile(const Arguments &p, Role role) {
    for (uint32_t index = blockIdx.x, all = p.tiles[0] * per_entry(p); index < all; index += gridDim.x) {
      const int *entry = p.tiles + 3 * (1 + index / per_entry(p));
      int part = index % per_entry(p) >= per_part(p), row = (index % per_entry(p) - part * per_part(p)) * tile_rows;
      role(Tile{entry[0] * p.parts + part, row, entry[1], entry[2]});
    }
  }

  template <class Arguments> static FQ_DEVICE void produce_weights(const Arguments &p, Shared &shared) {
    Place<Stages> place;
    for_each_tile(p, [&](const Tile &tile) {
      for (int k = 0; k * depth < p.width; ++k, place.advance()) {
        Barrier &full = shared.full[place.stage];
        shared.empty[place.stage].wait(place.phase ^ 1);
        if (k == 0) shared.tile[place.stage] = make_int4(tile.matrix, tile.row, tile.first, tile.count);
        full.arrive_and_expect_tx(sizeof(shared.w[0]) + sizeof(shared.scales[0]));
        FQ_EACH(h, 2) {
          int row = tile.row + (Gated ? 0 : half * h), matrix = tile.matrix + (Gated ? h : 0);
          FQ_EACH(i, panels) tl::tma_load(p.w_map, full, shared.w[place.stage][i][h], (panels * k + i) * 128, row, matrix);
          tl::tma_load(p.w_sf_map, full, shared.scales[place.stage][h], k * scale_columns, row, matrix);
        }
      }
    });
  }

  // A lane copies a token's values, or an octet's codes. Rows that are of other tiles reach no result that is kept.
  template <class Arguments> static FQ_DEVICE void produce_tokens(const Arguments &p, Shared &shared) {
    constexpr int bytes = in_fp8 ? sizeof(shared.x[0][0]) + sizeof(shared.x_scales[0][0]) : 2 * depth;
    Place<Stages> place;
    for_each_tile(p, [&](const Tile &tile) {
      int lane = threadIdx.x % 32, copies = in_fp8 ? (tile.count + 7) / 8 : tile.count;
      int token = tile.first + min(lane, copies - 1) * (in_fp8 ? 8 : 1);
      token = p.row_tokens ? p.row_tokens[token] : token;
      for (int k = 0; k < p.width; k += depth, place.advance()) {
        Barrier &full = shared.full[place.stage];
        shared.empty[place.stage].wait(place.phase ^ 1);
        if (lane == 0) full.arrive_and_expect_tx(copies * bytes);
        __syncwarp();
        if (lane < copies) {
          if constexpr (in_fp8) {
            tl::tma_load(p.x_map, full, shared.x[place.stage][lane], 0, token, k / 128);
            tl::tma_load(p.x_sf_map, full, shared.x_scales[place.stage][lane], k / 32, token);
          } else {
            tl::tma_load(p.x_map, full, shared.x[place.stage][0] + lane * bytes, 0, k / 64, token);
          }
        }
        __syncwarp();
      }
    });
  }

  static FQ_DEVICE void release(Shared &shared, int stage) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
  }

  static FQ_DEVICE int group_of(int warp) { return in_fp8 ? warp % (warps / splits) : warp / splits; }
  static FQ_DEVICE int split_of(int warp) { return in_fp8 ? warp / (warps / splits) : warp % splits; }

  // A warp has 16 rows of each half, and every other run of a panel, which keeps its threads to different banks.
  template <int Octets> static FQ_DEVICE void add_decoded(Shared &shared, int stage, int warp, int count, float *total) {
    int lane = threadIdx.x % 32, panel = split_of(warp) / 2, run = lane % 4 * 2 + warp % 2;
    uint32_t codes[16], scales[4], x[16 * Octets];
    FQ_EACH(i, 4) {
      int row = group_of(warp) * 16 + lane / 4, lower = i % 2 * 8;
      load<16>(codes + 4 * i, shared.w[stage][panel][i / 2] + swizzled_byte<128>(row, run) + lower * 128);
      scales[i] = scale_bytes<W>(shared.scales[stage][i / 2] + (row + lower) * scale_columns +
                                 (8 * panel + run) / Runs * GroupBytes);
      FQ_EACH(octet, Octets) {
        const uint8_t *token = shared.x[stage][0] + min(8 * octet + lane / 4, count - 1) * 2 * depth;
        load<16>(x + 16 * octet + 4 * i, token + swizzled_byte<128>(4 * panel + lane % 4, warp % 2 * 4 + i));
      }
    }
    release(shared, stage);
    multiply_runs<W, K, 2, Octets>(total, codes, scales, x, true);
  }

  // Four E8M0 bytes as floats. The lowest bit turns what would be infinity into NaN, and 2^-127 is a subnormal.
  static FQ_DEVICE void block_scales(float *scales, uint32_t bytes) {
    FQ_EACH(i, 2) {
      uint32_t pair = __vmaxu2((i ? bytes >> 1 : bytes << 7) & 0x7f807f80, 0x00400040);
      scales[i] = __uint_as_float(pair * 65536 + 1), scales[2 + i] = __uint_as_float(permute(pair, 1, 0x3254));
    }
  }

  // A warpgroup has 64 rows of a panel. With its bits in the sign and the low end of the exponent, E2M1 reads as E4M3 of
  // 2^-6 times its value. Each block's product is scaled by itself. See `cast_for_streaming` for the tokens' order.
  template <int Octets> static FQ_DEVICE void add_in_fp8(Shared &shared, int stage, int warp, float *total) {
    constexpr auto code = tl::DataType::kFloat8_e4m3;
    int lane = threadIdx.x % 32, panel = split_of(warp), top = group_of(warp) * 16;
    uint32_t words[16], exponents[2][2], address = __cvta_generic_to_shared(shared.x[stage]) + panel * 2048;
    float x_scales[Octets][2][2];
    load_fragments(words, shared.w[stage][panel], top);
    FQ_EACH(i, 2) {
      load<8>(exponents[i], shared.scales[stage][0] + (top + 8 * i + lane / 4) * scale_columns + 8 * panel);
      FQ_EACH(octet, Octets)
      load<8>(reinterpret_cast<uint32_t *>(x_scales[octet][i]), shared.x_scales[stage][octet][lane % 4 * 2 + i] + 2 * panel);
    }
    FQ_EACH(h, 2) {
      uint32_t a[16];
      float partial[16 * Octets], scales[2][4];
      FQ_EACH(i, 8) FQ_EACH(odd, 2) {
        uint32_t word = words[8 * h + i], signs = odd ? word : word << 4, rest = (odd ? word >> 2 : word << 2) & 0x1c1c1c1c;
        asm("lop3.b32 %0, %1, 0x80808080, %2, 0xea;" : "=r"(a[i / 2 * 4 + 2 * odd + i % 2]) : "r"(signs), "r"(rest));
      }
      tl::warpgroup_fence_operand(a, 16), tl::warpgroup_fence_operand(partial, 16 * Octets);
      tl::warpgroup_arrive();
      FQ_EACH(block, 4) {
        // Its groups of eight rows are the octets.
        uint64_t x = uint64_t(1) << 62 | uint64_t(depth / 2) << 32 | ((address & 0x3ffff) / 16 + 64 * h + 2 * block);
        tl::wgmma_rs<code, code, tl::DataType::kFloat32, 64, 8 * Octets, 32, false, false>(
            a + 4 * block, x, reinterpret_cast<uint32_t *>(partial + 4 * Octets * block), false);
      }
      tl::warpgroup_commit_batch();
      FQ_EACH(r, 2) block_scales(scales[r], exponents[r][h]);
      tl::warpgroup_wait<0>();
      tl::warpgroup_fence_operand(partial, 16 * Octets);
      if (h == 1) release(shared, stage);
      FQ_EACH(i, 4 * Octets) {
        float sum = partial[i] * scales[i / 2 % 2][0];
        FQ_EACH(block, 3) sum += partial[4 * Octets * (block + 1) + i] * scales[i / 2 % 2][block + 1];
        total[i] += sum * x_scales[i / 4][i % 2][h];
      }
    }
  }

  // The warps that split K add up in a fixed order, and the first few each finish a pair of a thread's totals.
  template <int Octets, class Value>
  static FQ_DEVICE void multiply_tile(const StreamedArguments<Value> &p, Shared &shared, Place<Stages> &place, int warp,
                                      const Tile &tile) {
    constexpr int apart = in_fp8 ? 8 : half; // a pair's rows
    int lane = threadIdx.x % 32, group = group_of(warp), split = split_of(warp);
    int row = tile.row + group * 16 + split / 2 * 8 + lane / 4, first_token = lane % 4 * 2 + split % 2;
    float total[2 * pairs * Octets] = {}, factors[2], row_scales[Octets];
    FQ_EACH(h, 2) factors[h] = p.tensor_scales ? p.tensor_scales[tile.matrix + (Gated ? h : 0)] : 1;
    FQ_EACH(octet, Octets)
    row_scales[octet] = p.row_scales ? p.row_scales[tile.first + min(first_token + 8 * octet, tile.count - 1)] : 1;
#pragma unroll 1
    for (int k = 0; k < p.width; k += depth, place.advance()) {
      shared.full[place.stage].wait(place.phase);
      if constexpr (in_fp8) add_in_fp8<Octets>(shared, place.stage, warp, total);
      else add_decoded<Octets>(shared, place.stage, warp, tile.count, total);
    }
    auto meet = [&] { asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(32 * splits) : "memory"); };
    FQ_EACH(octet, Octets) {
      const float *own = total + 4 * octet;
      float sums[2] = {};
      meet();
      FQ_EACH(i, pairs) shared.partials[group * splits + split][i][lane] = {own[i], own[i + (in_fp8 ? 2 : 4 * Octets)]};
      meet();
      if (split >= pairs) continue;
      FQ_EACH(i, splits) {
        float2 partial = shared.partials[group * splits + i][split][lane];
        sums[0] += partial.x, sums[1] += partial.y;
      }
      FQ_EACH(h, 2) sums[h] *= factors[h] * p.gain * row_scales[octet];
      if constexpr (Gated) swiglu<K, 1>(sums, 1, 1, p.limit);
      int token = first_token + 8 * octet, part = tile.matrix & p.parts - 1;
      Value *out = p.out + int64_t(tile.first + token) * p.out_stride + part * p.outputs + row;
      FQ_EACH(h, Gated ? 1 : 2) if (token < tile.count && row + apart * h < p.outputs) out[apart * h] = Value(sums[h]);
    }
  }

  template <class Arguments> static FQ_DEVICE void consume(const Arguments &p, Shared &shared, int warp) {
    Place<Stages> place;
    for (int index = blockIdx.x, all = uniform(p.tiles[0] * per_entry(p)); index < all; index += gridDim.x) {
      shared.full[place.stage].wait(place.phase);
      auto [matrix, row, first, count] = shared.tile[place.stage];
      if (uniform(count) <= 8) multiply_tile<1>(p, shared, place, warp, {matrix, row, first, count});
      else multiply_tile<2>(p, shared, place, warp, {matrix, row, first, count});
    }
  }

  template <class Value, class... Rest>
  static FQ_DEVICE void run(void *memory, const CUtensorMap &x_map, const CUtensorMap &x_sf_map, const CUtensorMap &w_map,
                            const CUtensorMap &w_sf_map, const int *tiles, const int *row_tokens, const float *row_scales,
                            const float *tensor_scales, Value *out, Rest... rest) {
    const StreamedArguments<Value> p{x_map, x_sf_map, w_map, w_sf_map, tiles, row_tokens, row_scales, tensor_scales, out, rest...};
    Shared &shared = *static_cast<Shared *>(memory);
    if (int warp = uniform(threadIdx.x / 32); warp < warps) consume(p, shared, warp);
    else if (warp > warps) produce_tokens(p, shared);
    else if (tl::tl_shuffle_elect<32>()) produce_weights(p, shared);
  }
};
} // namespace fq
