// The body of `streamed.py`'s kernel. Needs cpp_bodies.cuh, swiglu.cuh and the weights' decoding before it.
namespace fq {
// `outputs` counts the rows of one matrix of weights. Any of `row_tokens` and the scales may be null.
template <class Value> struct StreamedArguments {
  const CUtensorMap &x_map, &w_map, &w_sf_map;
  const int *tiles, *row_tokens;
  const float *row_scales, *tensor_scales;
  Value *out;
  int out_stride, width, outputs, parts;
  float gain, limit;
};

// A group of weights has `Runs` runs of 32, and `GroupBytes` of scales.
template <auto W, Kind K, int Runs, int GroupBytes, int Stages, bool Gated> struct StreamedGemm {
  static constexpr int depth = 512, tokens = 8, warps = 16, scale_columns = depth / 32 / Runs * GroupBytes;
  static constexpr int tile_rows = Gated ? 64 : 128;

  // A stage has two halves of 64 weight rows, which when `Gated` are of gate and of up.
  struct Shared {
    uint8_t w[Stages][2][2][64 * 128]; // by half, then by 256 of K
    uint8_t x[Stages][tokens][2 * depth];
    uint8_t scales[Stages][2][64 * scale_columns];
    float2 partials[2][warps][4][32]; // of even and of odd tiles, so that one barrier a tile is enough
    Barrier full[Stages], empty[Stages];
  };

  struct Tile {
    int matrix, row, column, first, count;
  };

  template <int Bytes> static FQ_DEVICE void prepare(void *memory) {
    static_assert(sizeof(Shared) == Bytes);
    Shared &shared = *static_cast<Shared *>(memory);
    if (threadIdx.x < Stages) shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(warps),
        tl::fence_barrier_init();
    __syncthreads();
  }

  template <class Arguments, class Role> static FQ_DEVICE void for_each_tile(const Arguments &p, Role role) {
    uint32_t per_part = (p.outputs + tile_rows - 1) / tile_rows, per_tile = per_part * (Gated ? 1 : p.parts);
    for (uint32_t index = blockIdx.x, all = p.tiles[0] * per_tile; index < all; index += gridDim.x) {
      const int *entry = p.tiles + 3 * (1 + index / per_tile);
      int part = index % per_tile >= per_part, row = (index % per_tile - part * per_part) * tile_rows;
      role(Tile{entry[0] * p.parts + part, row, part * p.outputs + row, entry[1], entry[2]});
    }
  }

  // Lane t copies token t. The tile's other tokens stay as they were, which reaches no result that is kept.
  template <class Arguments> static FQ_DEVICE void produce(const Arguments &p, Shared &shared) {
    Place<Stages> place;
    for_each_tile(p, [&](const Tile &tile) {
      int lane = threadIdx.x % 32, token = tile.first + min(lane, tile.count - 1);
      token = p.row_tokens ? p.row_tokens[token] : token;
      for (int k = 0; k * depth < p.width; ++k, place.advance()) {
        Barrier &full = shared.full[place.stage];
        shared.empty[place.stage].wait(place.phase ^ 1);
        if (lane == 0) {
          full.arrive_and_expect_tx(sizeof(shared.w[0]) + sizeof(shared.scales[0]) + tile.count * 2 * depth);
          FQ_EACH(h, 2) {
            int row = tile.row + (Gated ? 0 : 64 * h), matrix = tile.matrix + (Gated ? h : 0);
            FQ_EACH(i, 2) tl::tma_load(p.w_map, full, shared.w[place.stage][h][i], (2 * k + i) * 128, row, matrix);
            tl::tma_load(p.w_sf_map, full, shared.scales[place.stage][h], k * scale_columns, row, matrix);
          }
        }
        __syncwarp();
        if (lane < tile.count) tl::tma_load(p.x_map, full, shared.x[place.stage][lane], 0, k * depth / 64, token);
        __syncwarp();
      }
    });
  }

  // A warp has 16 rows of each half, and every other run of 256 of K, which keeps its threads to different banks.
  static FQ_DEVICE void add_stage(Shared &shared, int stage, int warp, float *total) {
    int lane = threadIdx.x % 32, panel = warp % 4 / 2, run = lane % 4 * 2 + warp % 2;
    uint32_t codes[16], scales[4], x[16];
    FQ_EACH(i, 4) {
      int row = warp / 4 * 16 + lane / 4, lower = i % 2 * 8;
      load<16>(codes + 4 * i, shared.w[stage][i / 2][panel] + swizzled_byte<128>(row, run) + lower * 128);
      scales[i] = scale_bytes<W>(shared.scales[stage][i / 2] + (row + lower) * scale_columns +
          (8 * panel + run) / Runs * GroupBytes);
      load<16>(x + 4 * i, shared.x[stage][lane / 4] + swizzled_byte<128>(4 * panel + lane % 4, warp % 2 * 4 + i));
    }
    __syncwarp();
    if (lane == 0) shared.empty[stage].arrive();
    multiply_runs<W, K, 2, 1>(total, codes, scales, x, true);
  }

  // The four warps that split K add up in a fixed order, and each finishes one of a thread's four places.
  template <class Value> static FQ_DEVICE void consume(const StreamedArguments<Value> &p, Shared &shared, int warp) {
    Place<Stages> place;
    int lane = threadIdx.x % 32, odd = 0;
    int row = warp / 4 * 16 + warp % 4 / 2 * 8 + lane / 4, token = lane % 4 * 2 + warp % 2;
    for_each_tile(p, [&](const Tile &tile) {
      float total[8] = {}, sums[2] = {}, factors[2];
      FQ_EACH(h, 2) factors[h] = p.tensor_scales ? p.tensor_scales[tile.matrix + (Gated ? h : 0)] : 1;
      float row_scale = p.row_scales && token < tile.count ? p.row_scales[tile.first + token] : 1;
#pragma unroll 1
      for (int k = 0; k < p.width; k += depth, place.advance()) {
        shared.full[place.stage].wait(place.phase);
        add_stage(shared, place.stage, warp, total);
      }
      auto &partials = shared.partials[odd ^= 1];
      FQ_EACH(i, 4) partials[warp][i][lane] = make_float2(total[i], total[4 + i]);
      asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
      FQ_EACH(i, 4) {
        float2 partial = partials[warp / 4 * 4 + i][warp % 4][lane];
        sums[0] += partial.x, sums[1] += partial.y;
      }
      FQ_EACH(h, 2) sums[h] *= factors[h] * p.gain * row_scale;
      if constexpr (Gated) swiglu<K, 1>(sums, 1, 1, p.limit);
      Value *out = p.out + int64_t(tile.first + token) * p.out_stride + tile.column + row;
      FQ_EACH(h, tile_rows / 64) if (token < tile.count && tile.row + 64 * h + row < p.outputs)
        out[64 * h] = Value(sums[h]);
    });
  }

  template <class Value, class... Rest>
  static FQ_DEVICE void run(void *memory, const CUtensorMap &x_map, const CUtensorMap &w_map, const CUtensorMap &w_sf_map,
                            const int *tiles, const int *row_tokens, const float *row_scales, const float *tensor_scales,
                            Value *out, Rest... rest) {
    const StreamedArguments<Value> p{x_map, w_map, w_sf_map, tiles, row_tokens, row_scales, tensor_scales, out, rest...};
    if (int warp = uniform(threadIdx.x / 32); warp == warps) produce(p, *static_cast<Shared *>(memory));
    else consume(p, *static_cast<Shared *>(memory), warp);
  }
};
} // namespace fq
