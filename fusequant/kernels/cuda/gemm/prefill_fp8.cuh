// The body of `prefill_fp8.py`'s kernel. Needs cpp_bodies.cuh, casting.cuh and swiglu.cuh before it.
#include <tl_templates/cuda/instruction/wgmma.h>
#include <tl_templates/cuda/intrin.h>

namespace fq {
// How the weights are scaled, and what is made of their product.
enum Flavor { in_blocks, in_rows, in_int8_rows, to_swiglu_codes, to_swiglu_pow2_codes };

// `count` tokens from row `first` on, against an expert's weight rows from `column` on.
struct Tile {
  int first, count, column, expert;
  bool shares_weights;
};

// `rows` counts the result's, and `outputs` those of one matrix of weights.
struct PrefillArguments {
  const CUtensorMap &x_map, &w_map, &out_map;
  const float *x_sf, *w_sf;
  const int *tiles;
  uint8_t *out;
  float *out_sf;
  int rows, width, outputs, x_sf_down, x_sf_across, out_sf_down, out_sf_across;
  float limit, floor;
};

template <int Consumers, int Columns, int Stages, int Depth, int Cluster, int Laps, Kind K, bool Grouped, Flavor F>
struct PrefillGemm {
  static constexpr bool gated = F >= to_swiglu_codes, by_row = F == in_rows || F == in_int8_rows;
  static constexpr int tokens = 64 * Consumers, warps = 4 * Consumers, half = Columns / 2;
  static constexpr int piece = Columns < 128 ? Columns : 128, pieces = Columns / piece; // a WGMMA's weight rows
  static constexpr int box_count = gated || Columns < 256 ? 1 : 2;
  // Clusters' token tiles that run together, and so share weights through L2.
  static constexpr int band = (Grouped ? 8 : 16) / Cluster;

  struct Shared {
    uint8_t x[Stages][tokens * 128], w[Stages][Columns * 128];
    uint8_t boxes[warps][box_count][16 * 128]; // of a warp's results, on their way out
    float scales[Stages][tokens + 4];      // each token's, then each half's of the weights
    int4 tile[Stages];                     // in a tile's first stage
    Barrier full[Stages], empty[Stages];
  };

  static FQ_DEVICE void meet() {
    if constexpr (Cluster > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    else __syncthreads();
  }

  template <int Bytes> static FQ_DEVICE void prepare(void *memory) {
    static_assert(sizeof(Shared) == Bytes);
    Shared &shared = *static_cast<Shared *>(memory);
    if (threadIdx.x < Stages) {
      shared.full[threadIdx.x].init(1 + 32), shared.empty[threadIdx.x].init(warps * Cluster);
      tl::fence_barrier_init();
    }
    meet();
  }

  static FQ_DEVICE int token_tiles(const PrefillArguments &p) { return Grouped ? p.tiles[0] : (p.rows +
      tokens - 1) / tokens; }
  static FQ_DEVICE int column_tiles(const PrefillArguments &p) { return (p.outputs - 1) / (gated ? half : Columns) + 1; }
  static FQ_DEVICE int rounds(const PrefillArguments &p) {
    uint32_t all = (token_tiles(p) + Cluster - 1) / Cluster * column_tiles(p), clusters = gridDim.x / Cluster;
    return (all + clusters - 1 - blockIdx.x / Cluster) / clusters;
  }

  // A cluster takes neighbouring token tiles. One past the last has no tokens, but still loads its share of weights.
  static FQ_DEVICE Tile tile_of(const PrefillArguments &p, int round) {
    uint32_t index = round * (gridDim.x / Cluster) + blockIdx.x / Cluster, count = token_tiles(p);
    uint32_t per_band = band * column_tiles(p), top = index / per_band * band, within = index % per_band;
    uint32_t height = min((count + Cluster - 1) / Cluster - top, uint32_t(band));
    uint32_t own = (top + within % height) * Cluster + blockIdx.x % Cluster, real = min(own, count - 1);
    int column = within / height * (gated ? half : Columns);
    if constexpr (!Grouped) return {int(real) * tokens, min(p.rows - int(own) * tokens, tokens), column, 0, Cluster > 1};
    const int *entry = p.tiles + 3 * (1 + real);
    bool same = Cluster > 1 && entry[0] == p.tiles[3 * (1 + min(own ^ 1, count - 1))];
    return {entry[1], own < count ? entry[2] : 0, column, entry[0], same};
  }

  static FQ_DEVICE int matrix_of(const Tile &tile, int h) { return gated ? 2 * tile.expert + h : tile.expert; }
  static FQ_DEVICE int row_of(const Tile &tile, int h) { return tile.column + (gated ? 0 : h * half); }
  static FQ_DEVICE int token_of(const Tile &tile, int i) { return tile.first + max(min(i, tile.count - 1), 0); }

  // Asks L2 for a dense product's first weights while the kernel ahead still runs, which is safe even if that one writes
  // them. Thread blocks with the same weights take turns. Asking for more, or with wider tiles, holds up the first loads.
  static FQ_DEVICE void prefetch(const CUtensorMap &w_map, int rows, int width, int outputs) {
    if (Grouped || Consumers > 1 || threadIdx.x != 32 * warps) return;
    const PrefillArguments p{w_map, w_map, w_map, nullptr, nullptr, nullptr, nullptr, nullptr, rows, width, outputs};
    Tile tile = tile_of(p, 0);
    for (int i = tile.first / tokens; i < Stages / 3 * 2 && i / 2 * 128 < width; i += min(token_tiles(p), band * Cluster))
      asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&w_map), "r"(i / 2 * 128),
                   "r"(row_of(tile, i % 2)), "r"(matrix_of(tile, i % 2)));
  }

  static FQ_DEVICE void produce_codes(const PrefillArguments &p, Shared &shared) {
    Place<Stages> place;
    for (int round = 0, count = rounds(p); round < count; ++round) {
      Tile tile = tile_of(p, round);
#pragma unroll 1
      for (int byte = 0; byte < p.width; byte += 128, place.advance()) {
        Barrier &full = shared.full[place.stage];
        uint8_t *w = shared.w[place.stage];
        shared.empty[place.stage].wait(place.phase ^ 1);
        if (int h = blockIdx.x % Cluster; Cluster > 1 && tile.shares_weights)
          tl::tma_load_multicast(p.w_map, full, w + h * half * 128, 3, byte, row_of(tile, h), matrix_of(tile, h));
        else FQ_EACH(h, 2) tl::tma_load(p.w_map, full, w + h * half * 128, byte, row_of(tile, h), matrix_of(tile, h));
        tl::tma_load(p.x_map, full, shared.x[place.stage], byte, tile.first);
        if (byte == 0) shared.tile[place.stage] = make_int4(tile.first, tile.count, tile.column, tile.expert);
        full.arrive_and_expect_tx((Columns + tokens) * 128);
      }
    }
  }

  // By cp.async, which unlike TMA needs no padding between experts.
  static FQ_DEVICE void produce_scales(const PrefillArguments &p, Shared &shared) {
    int lane = threadIdx.x % 32, k_blocks = (p.width + 127) / 128, scale_rows = (p.outputs + 127) / 128;
    Place<Stages> place;
    for (int round = 0, count = rounds(p); round < count; ++round) {
      Tile tile = tile_of(p, round);
      const float *x_sf[tokens / 32];
      FQ_EACH(i, tokens / 32) x_sf[i] = p.x_sf + int64_t(token_of(tile, 32 * i + lane)) * p.x_sf_down;
      int scale_row = matrix_of(tile, lane % 2) * scale_rows + min(row_of(tile, lane % 2) / 128, scale_rows - 1);
      const float *w_sf = p.w_sf + scale_row * k_blocks;
#pragma unroll 1
      for (int k = 0; k < k_blocks; ++k, place.advance()) {
        float *to = shared.scales[place.stage] + lane;
        shared.empty[place.stage].wait(place.phase ^ 1);
        FQ_EACH(i, tokens / 32) tl::cp_async_gs<4>(to + 32 * i, x_sf[i]), x_sf[i] += p.x_sf_across;
        if (!by_row && lane < 2) tl::cp_async_gs<4>(to + tokens, w_sf++);
        tl::mbarrier_cp_async_arrive_noinc(shared.full[place.stage]);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Of a panel with the 128-byte swizzle, whose groups of eight rows lie 1,024 bytes apart.
  static FQ_DEVICE uint64_t descriptor(const uint8_t *panel) {
    return uint64_t(0x40000040) << 32 | (uint32_t(__cvta_generic_to_shared(panel)) & 0x3ffff) / 16;
  }

  static FQ_DEVICE void start_piece(float *sums, Shared &shared, int stage, int warp, int i) {
    constexpr bool in_int8 = F == in_int8_rows;
    constexpr auto code = in_int8 ? tl::DataType::kInt8 : tl::DataType::kFloat8_e4m3;
    constexpr auto sum = in_int8 ? tl::DataType::kInt32 : tl::DataType::kFloat32;
    uint64_t x = descriptor(shared.x[0] + warp / 4 * 64 * 128) + stage * tokens * 8;
    uint64_t w = descriptor(shared.w[0]) + (stage * Columns + i * piece) * 8;
    tl::warpgroup_fence_operand(sums, piece / 2);
    tl::warpgroup_arrive();
    FQ_EACH(j, 4)
    tl::wgmma_ss<code, code, sum, 64, piece, 32, false, false>(x + 2 * j, w + 2 * j,
        reinterpret_cast<uint32_t *>(sums), in_int8 || j > 0);
    tl::warpgroup_commit_batch();
  }

  static FQ_DEVICE void release(Shared &shared, int stage) {
    __syncwarp();
    if constexpr (Cluster > 1) shared.empty[stage].arrive(threadIdx.x % 32, threadIdx.x % 32 < Cluster);
    else if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
  }

  template <int Most> static FQ_DEVICE void await_all_but(int later) {
    if (later == Most) tl::warpgroup_wait<Most>();
    else if constexpr (Most > 0) await_all_but<Most - 1>(later);
  }

  // The WGMMAs of `Count` stages start together, so that scaling one hides behind the next.
  template <int Count> static FQ_DEVICE void add_stages(Shared &shared, Place<Stages> &place, int warp, float *total) {
    float partial[Count][piece / 2], both[Count][pieces][2];
    int stages[Count];
    FQ_EACH(d, Count) {
      shared.full[stages[d] = place.stage].wait(place.phase);
      place.advance();
      const float *scales = shared.scales[stages[d]], *own = scales + 16 * warp + threadIdx.x % 32 / 4;
      float x_scales[] = {own[0], own[8]}, w_scales[] = {scales[tokens], scales[tokens + pieces - 1]};
      start_piece(partial[d], shared, stages[d], warp, 0);
      FQ_EACH(i, pieces) FQ_EACH(r, 2) both[d][i][r] = by_row ? x_scales[r] : x_scales[r] * w_scales[i];
    }
    FQ_EACH(d, Count) FQ_EACH(i, pieces) {
      if (i > 0) start_piece(partial[d], shared, stages[d], warp, i);
      await_all_but<Count - 1>(Count - 1 - d);
      tl::warpgroup_fence_operand(partial[d], piece / 2);
      if (i == pieces - 1) release(shared, stages[d]);
      FQ_EACH(j, piece / 2) total[i * piece / 2 + j] += partial[d][j] * both[d][i][j / 2 % 2];
      tl::warpgroup_fence_operand(total + i * piece / 2, piece / 2);
    }
  }

  // In a whole lap of the ring each stage's addresses are constants, so nothing stands between its barrier and its WGMMA.
  static FQ_DEVICE void add_fp8_stages(Shared &shared, Place<Stages> &place, int warp, int left, float *total) {
    static_assert(Stages % Depth == 0);
#pragma unroll 1
    for (; place.stage != 0 && left > 0; --left) add_stages<1>(shared, place, warp, total);
#pragma unroll 1
    for (; left >= Laps * Stages; left -= Laps * Stages) {
      place.stage = 0; // as it is, but the compiler can't tell
      FQ_EACH(i, Laps * Stages / Depth) add_stages<Depth>(shared, place, warp, total);
    }
#pragma unroll 1
    for (; left >= Depth; left -= Depth) add_stages<Depth>(shared, place, warp, total);
#pragma unroll 1
    for (; Depth > 1 && left > 0; --left) add_stages<1>(shared, place, warp, total);
  }

  // An integer sum is exact, so it stays in the matrix unit's registers over all of K.
  static FQ_DEVICE void add_int8_stages(Shared &shared, Place<Stages> &place, int warp, int k_blocks, float *total) {
    const float *own = shared.scales[place.stage] + 16 * warp + threadIdx.x % 32 / 4;
    float x_scales[] = {own[0], own[8]};
    for (int k = 0; k < k_blocks; ++k, place.advance()) {
      shared.full[place.stage].wait(place.phase);
      FQ_EACH(i, pieces) start_piece(total + i * piece / 2, shared, place.stage, warp, i);
      tl::warpgroup_wait<0>();
      tl::warpgroup_fence_operand(total, Columns / 2);
      release(shared, place.stage);
    }
    FQ_EACH(j, Columns / 2) total[j] = __float_as_int(total[j]) * x_scales[j / 2 % 2];
  }

  static FQ_DEVICE void apply_row_scales(const PrefillArguments &p, int expert, int column, float *total) {
    const float *own = p.w_sf + expert * p.outputs + threadIdx.x % 4 * 2;
    FQ_EACH(j, Columns / 8) {
      float2 scales = *reinterpret_cast<const float2 *>(own + min(column + 8 * j, p.outputs - 8));
      FQ_EACH(i, 4) total[4 * j + i] *= i % 2 ? scales.y : scales.x;
    }
  }

  static FQ_DEVICE void await_box() {
    if (threadIdx.x % 32 == 0) tl::tma_store_wait<box_count - 1, true>();
    __syncwarp();
  }

  // Sends a box to `count` rows of the result. TMA can only stop at the result's edge, and not at an expert's.
  static FQ_DEVICE void send_box(const PrefillArguments &p, const uint8_t *box, int row, int count, int byte) {
    int lane = threadIdx.x % 32, row_bytes = gated ? p.outputs : 2 * p.outputs;
    publish_to_async_units();
    __syncwarp();
    if (Grouped && count < 16) {
      for (int r = lane / 8; r < count && byte + lane % 8 * 16 < row_bytes; r += 4)
        *reinterpret_cast<uint4 *>(p.out + int64_t(row + r) * row_bytes + byte + lane % 8 * 16) =
            *reinterpret_cast<const uint4 *>(box + swizzled_byte<128>(r, lane % 8));
    } else if (lane == 0) {
      tl::tma_store(p.out_map, box, byte, row);
    }
    if (lane == 0) tl::tma_store_arrive();
  }

  static FQ_DEVICE void store_values(const PrefillArguments &p, uint8_t *boxes, int row, int count, int column,
                                     const float *total) {
    FQ_EACH(b, Columns / 64) {
      uint8_t *box = boxes + b % box_count * 16 * 128;
      await_box();
      FQ_EACH(j, 4) {
        uint32_t words[4], block = 2 * j + threadIdx.x / 16 % 2;
        uint32_t to = __cvta_generic_to_shared(box) + swizzled_byte<128>(threadIdx.x % 16, block);
        pack<K, 8>(words, total + 32 * b + 8 * j);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(words[0]),
                     "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
      }
      send_box(p, box, row, count, 2 * column + 128 * b);
    }
  }

  // A token's 128 values lie in four neighbouring threads.
  static FQ_DEVICE void store_codes(const PrefillArguments &p, uint8_t *box, int row, int count, int column, float *total) {
    swiglu<K, 64>(total, 1, 1, p.limit);
    await_box();
    FQ_EACH(r, 2) {
      int own = 8 * r + threadIdx.x % 32 / 4;
      float values[32];
      uint32_t codes[8];
      FQ_EACH(j, 32) values[j] = total[j / 2 * 4 + 2 * r + j % 2];
      float scale = cast_run<F == to_swiglu_pow2_codes>(codes, values, p.floor);
      FQ_EACH(j, 16)
      *reinterpret_cast<uint16_t *>(box + swizzled_byte<128>(own, j / 2) + j % 2 * 8 + threadIdx.x % 4 * 2) =
          codes[j / 2] >> j % 2 * 16;
      if (own < count && threadIdx.x % 4 == 0)
        p.out_sf[int64_t(row + own) * p.out_sf_down + int64_t(column / 128) * p.out_sf_across] = scale;
    }
    send_box(p, box, row, count, column);
  }

  static FQ_DEVICE void consume(const PrefillArguments &p, Shared &shared, int warp) {
    int k_blocks = (p.width + 127) / 128;
    Place<Stages> place;
    for (int round = uniform(rounds(p)); round > 0; --round) {
      shared.full[place.stage].wait(place.phase);
      int4 tile = shared.tile[place.stage];
      int row = uniform(tile.x) + 16 * warp, count = uniform(tile.y), column = uniform(tile.z);
      if (count <= warp / 4 * 64) {
        for (int k = 0; k < k_blocks; ++k, place.advance())
          shared.full[place.stage].wait(place.phase), release(shared, place.stage);
        continue;
      }
      float total[Columns / 2] = {};
      if constexpr (F == in_int8_rows) add_int8_stages(shared, place, warp, k_blocks, total);
      else add_fp8_stages(shared, place, warp, k_blocks, total);
      if constexpr (by_row) apply_row_scales(p, tile.w, column, total);
      if (count <= 16 * warp) continue;
      if constexpr (gated) store_codes(p, shared.boxes[warp][0], row, count - 16 * warp, column, total);
      else store_values(p, shared.boxes[warp][0], row, count - 16 * warp, column, total);
    }
    if (threadIdx.x % 32 == 0) tl::tma_store_wait<0, true>();
  }

  template <class... Rest>
  static FQ_DEVICE void run(void *memory, const CUtensorMap &x_map, const CUtensorMap &w_map, const CUtensorMap &out_map,
                            const float *x_sf, const float *w_sf, const int *tiles, void *out, Rest... rest) {
    const PrefillArguments p{x_map, w_map, out_map, x_sf, w_sf, tiles, static_cast<uint8_t *>(out), rest...};
    Shared &shared = *static_cast<Shared *>(memory);
    if (int warp = uniform(threadIdx.x / 32); warp >= warps) {
      if constexpr (Consumers == 2) tl::warpgroup_reg_dealloc<40>();
      if (warp == warps + 1) produce_scales(p, shared);
      else if (warp == warps && tl::tl_shuffle_elect<32>()) produce_codes(p, shared);
    } else {
      if constexpr (Consumers == 2) tl::warpgroup_reg_alloc<232>();
      // Without the shuffle, the compiler would find this block's place in its cluster again for each address.
      uint32_t address = uniform<uint32_t>(__cvta_generic_to_shared(memory));
      consume(p, *static_cast<Shared *>(__cvta_shared_to_generic(address)), warp);
    }
    // No block may end while the other can still arrive at its barriers.
    if constexpr (Cluster > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
  }
};
} // namespace fq
