// Attention and the indexer's scores on Hopper's WGMMA, for three warpgroups. Needs sparse.cuh before it.
#include <tl_templates/cuda/barrier.h>
#include <tl_templates/cuda/instruction/wgmma.h>
#include <tl_templates/cuda/intrin.h>

namespace fq {
// An operand in shared memory is swizzled panels of 64 columns.
constexpr int panel_bytes = 64 * 128;

// Moves by 16 bytes. Only a transposed operand spans panels, which then have 64 rows.
FQ_DEVICE uint64_t descriptor_of(const void *at) {
  return __cvta_generic_to_shared(at) / 16 | uint64_t(panel_bytes / 16) << 16 | uint64_t(1024 / 16) << 32 | 1ull << 62;
}

template <Kind K> constexpr tl::DataType wgmma_type = K == bf16 ? tl::DataType::kBFloat16 : tl::DataType::kFloat16;

template <Kind K, int Columns, bool Transposed> FQ_DEVICE void start_product(float *sums, const uint32_t *a, uint64_t b, bool adds) {
  tl::wgmma_rs<wgmma_type<K>, wgmma_type<K>, tl::DataType::kFloat32, 64, Columns, 16, false, Transposed, 1, 1>(
      a, b, reinterpret_cast<uint32_t *>(sums), adds);
}

// Sixteen bytes into each of `Count` panels, from places `Step` bytes apart, or zeros.
template <int Count = 1, int Step = 128> FQ_DEVICE void copy_or_clear(uint8_t *to, const void *from, bool is_real) {
  uint32_t address = __cvta_generic_to_shared(to), bytes = is_real ? 16 : 0;
  keep_packed<1>(&address); // or each panel's is converted anew
  FQ_EACH(p, Count)
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address + p * panel_bytes),
               "l"(static_cast<const uint8_t *>(from) + p * Step), "r"(bytes));
}

// Loads that start where they are written. With plain ones, attention over FP8 rows takes 4% longer.
#ifdef __CUDA_ARCH__
FQ_DEVICE void load_now(uint32_t *w, const uint8_t *from) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
}
FQ_DEVICE void load_now(int &number, const int *from) { asm volatile("ld.global.s32 %0, [%1];" : "=r"(number) : "l"(from)); }
#else
FQ_DEVICE void load_now(uint32_t *words, const uint8_t *from) { load<16>(words, from); }
FQ_DEVICE void load_now(int &number, const int *from) { number = *from; }
#endif

// WGMMA sees a thread's stores and copies only after this.
FQ_DEVICE void publish_operands() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// `Keys` with its divisions done. Its keys are the query's from `begin` on.
struct KeySource {
  const uint8_t *rows;
  const int *pages;
  int stride, page_rows, reciprocal, visible, shift; // `reciprocal` divides a token's place in its page by the stride

  FQ_DEVICE KeySource(Keys keys, int begin)
      : rows(keys.rows), pages(keys.pages), stride(keys.stride), page_rows((63 + stride) / stride),
        reciprocal((65535 + stride) / stride), visible(keys.visible()), shift(visible - keys.count() - begin) {}
};

// A lane's row of each tile. That takes two dependent loads, which start one and two tiles ahead.
template <class R> struct RowFinder {
  const KeySource *sources;
  const int *chosen;
  int boundary, index, end, heads, head, number = -1, page = 0, place = -1;

  FQ_DEVICE const uint8_t *next() {
    const KeySource &ready = sources[index - 128 >= boundary], &paged = sources[index - 64 >= boundary];
    const uint8_t *row = ready.rows + int64_t((page * ready.page_rows + place) * heads + head) * R::bytes;
    row = place < 0 ? nullptr : row;

    unsigned token = (number + 1) * paged.stride - 1;
    place = unsigned(number) < unsigned(paged.visible) ? token % 64 * paged.reciprocal >> 16 : -1;
    if (place >= 0) load_now(page, paged.pages + token / 64);

    number = index < end ? index + sources[index >= boundary].shift : -1;
    if (index >= boundary && index < end && chosen) load_now(number, chosen + index - boundary);
    index += 64;
    return row;
  }
};

// A quarter of an FP8 row, in registers: 16 codes of each panel, and all scales.
template <class R> struct RowQuarter {
  static constexpr int panels = R::coded / 64;
  uint32_t codes[panels + 1][4], scales[4];

  FQ_DEVICE void fetch(const uint8_t *row) {
    *this = {};
    if (!row) return;
    load_now(scales, row + R::scales_at);
    FQ_EACH(p, panels) load_now(codes[p], row + R::codes_at + p * 64 + threadIdx.x % 4 * 16);
  }

  FQ_DEVICE void decode(uint8_t *tile, int row) const {
    FQ_EACH(p, panels) {
      int block = p * 64 / R::block, own = block % 4 + threadIdx.x % 4 * 16 / R::block;
      FQ_EACH(half, 2) {
        uint32_t words[4] = {codes[p][2 * half], codes[p][2 * half + 1], R::pow2 ? scales[block / 4] >> own * 8 & 255 : scales[block]};
        R::decode(words, 0);
        store<16>(tile + p * panel_bytes + swizzled_byte<128>(row, threadIdx.x % 4 * 2 + half), words);
      }
    }
  }
};

// Two stages of 64 keys. The warpgroup that scores them hands their weights on, thread to thread, as WGMMA's operands.
template <class R> struct AttentionStages {
  static constexpr int panels = R::width / 64;
  uint8_t queries[panels * panel_bytes], rows[2][panels * panel_bytes];
  uint32_t weights[4][128][4];
  float factors[128][2], masks[2][64];
  KeySource sources[2];
  Barrier has_queries, full[2], empty[2], given, taken;

  // A warp has 16 rows of each tile. FP8 codes are prefetched to L2, and then wait in registers for their stage.
  FQ_DEVICE void gather(int tiles, RowFinder<R> finder) {
    constexpr int coded_panels = R::coded / 64;
    int lane = threadIdx.x % 32, top = threadIdx.x % 128 / 32 * 16;
    auto of_lane = [](const uint8_t *row, int lane) { return reinterpret_cast<const uint8_t *>(__shfl_sync(0xffffffff, uint64_t(row), lane)); };
    const uint8_t *row;
#pragma unroll 1
    for (int i = 0; i < 3; ++i) row = finder.next();
    const uint8_t *after = finder.next();
    RowQuarter<R> quarters[2];
    if constexpr (R::coded > 0) FQ_EACH(r, 2) quarters[r].fetch(of_lane(row, r * 8 + lane / 4));
    for (int tile = 0; tile < tiles; ++tile) {
      int stage = tile % 2;
      const uint8_t *later = after;
      after = finder.next();
      if (R::coded > 0 && later) FQ_EACH(i, 3) prefetch(later + min((lane / 16 * 3 + i) * 128, R::bytes - 1));
      empty[stage].wait(tile / 2 % 2 ^ 1);
      if (lane < 16) masks[stage][top + lane] = row ? 0.f : -INFINITY;
      FQ_EACH(r, 4) {
        const uint8_t *own = of_lane(row, r * 4 + lane / 8);
        uint8_t *to = rows[stage] + coded_panels * panel_bytes + swizzled_byte<128>(top + r * 4 + lane / 8, lane % 8);
        copy_or_clear<panels - coded_panels>(to, (own ? own : sources[1].rows) + lane % 8 * 16, own);
      }
      if constexpr (R::coded > 0) FQ_EACH(r, 2) quarters[r].decode(rows[stage], top + r * 8 + lane / 4);
      publish_operands(); // which waits for loads too, so the next ones follow it
      full[stage].arrive();
      row = later;
      if constexpr (R::coded > 0) FQ_EACH(r, 2) quarters[r].fetch(of_lane(row, r * 8 + lane / 4));
    }
  }

  // A warpgroup sums one half of the 512 values, 16 keys at a time.
  FQ_DEVICE void start_values(float *totals, uint32_t *own_weights, int stage, int half, int k) {
    start_product<R::kind, 256, true>(totals, own_weights + 4 * k, descriptor_of(rows[stage] + half * 4 * panel_bytes) + k * (16 * 128 / 16), true);
  }

  FQ_DEVICE void finish_values(float *totals, int stage) {
    tl::warpgroup_commit_batch(), tl::warpgroup_wait<0>(), tl::warpgroup_fence_operand(totals, 128);
    empty[stage].arrive();
  }

  // 16-bit results pass through the warp's own rows of the queries, so that they leave as whole lines.
  FQ_DEVICE void write(const float *totals, const float *inverse, int half, int heads, void *out, float *results, int splits) {
    int lane = threadIdx.x % 32, top = threadIdx.x % 128 / 32 * 16;
    uint8_t *own = queries + half * 4 * panel_bytes;
    FQ_EACH(r, 2) FQ_EACH(j, 32) {
      int head = top + r * 8 + lane / 4;
      float pair[2] = {totals[4 * j + 2 * r] * inverse[r], totals[4 * j + 2 * r + 1] * inverse[r]};
      if (!splits) store_run<R::kind, 2>(own + j / 8 * panel_bytes + swizzled_byte<128>(head, j % 8), lane % 4 * 2, pair);
      else if (head < heads) store_run<f32, 2>(results, head * splits * 512 + half * 256 + j * 8 + lane % 4 * 2, pair);
    }
    if (splits) return;
    __syncwarp();
    FQ_EACH(r, 16) {
      uint32_t words[4];
      load<16>(words, own + lane / 8 * panel_bytes + swizzled_byte<128>(top + r, lane % 8));
      if (top + r < heads) store<16>(static_cast<uint16_t *>(out) + (top + r) * 512 + half * 256 + lane * 8, words);
    }
  }
};

// As `attend_to_keys`, for 64 heads whose keys are whole rows, and whose values are a row's first 512. The first
// warpgroup scores and sums, the second only sums, and the third gathers.
template <class R, Kind Sink>
FQ_DEVICE void attend_by_wgmma(void *shared, const void *queries, int heads, Keys first, Keys second, int key_heads,
                               int key_head, float scale, const void *sinks, bool with_sinks, void *out, float *results,
                               float *log_sums, int splits) {
  constexpr float lowest = -1e30f, log2_e = 1.4426950408889634f;
  constexpr int gathering_registers = R::coded ? 136 : 128;
  auto &stages = *static_cast<AttentionStages<R> *>(shared);
  int thread = threadIdx.x % 128, role = __shfl_sync(0xffffffff, threadIdx.x / 128, 0), split = blockIdx.y;
  int total = first.count() + second.count(), size = split_size(total, 64, splits);
  int begin = split * size, end = min(begin + size, total), tiles = (end - begin + 63) / 64;
  if (split > 0 && begin >= end) {
    if (threadIdx.x < heads) log_sums[threadIdx.x * splits] = -INFINITY;
    return;
  }
  if (threadIdx.x == 0) {
    stages.sources[0] = {first, 0}, stages.sources[1] = {second, first.count()};
    stages.has_queries.init(256), stages.given.init(128), stages.taken.init(128);
    FQ_EACH(stage, 2) stages.full[stage].init(128), stages.empty[stage].init(256);
  }
  if (role < 2) FQ_EACH(r, 2) {
    int head = r * 32 + threadIdx.x / 8;
    const uint16_t *from = static_cast<const uint16_t *>(queries) + min(head, heads - 1) * R::width + thread % 8 * 8;
    copy_or_clear<R::width / 64>(stages.queries + swizzled_byte<128>(head, thread % 8), from, head < heads);
  }
  __syncthreads();

  if (role == 2) {
    tl::warpgroup_reg_dealloc<gathering_registers>();
    const int *chosen = second.most_chosen ? second.chosen : nullptr;
    stages.gather(tiles, {stages.sources, chosen, first.count(), begin + thread / 32 * 16 + thread % 16, end, key_heads, key_head});
  } else if (role == 1) {
    tl::warpgroup_reg_alloc<176>();
    float totals[128] = {}, factors[2];
    uint32_t weights[16];
    publish_operands(), stages.has_queries.arrive();
    for (int tile = 0; tile < tiles; ++tile) {
      stages.given.wait(tile % 2);
      FQ_EACH(k, 4) load<16>(weights + 4 * k, stages.weights[k][thread]);
      load_run<f32, 2>(factors, stages.factors[thread], 0);
      stages.taken.arrive();
      if (__any_sync(0xffffffff, factors[0] != 1 || factors[1] != 1)) FQ_EACH(i, 128) totals[i] *= factors[i / 2 % 2];
      tl::warpgroup_fence_operand(totals, 128), tl::warpgroup_fence_operand(weights, 16), tl::warpgroup_arrive();
      FQ_EACH(k, 4) stages.start_values(totals, weights, tile % 2, 1, k);
      stages.finish_values(totals, tile % 2);
    }
    stages.given.wait(tiles % 2);
    load_run<f32, 2>(factors, stages.factors[thread], 0);
    stages.write(totals, factors, 1, heads, out, results, splits);
  } else {
    tl::warpgroup_reg_alloc<504 - 176 - gathering_registers>();
    float totals[128] = {}, factors[2], row_max[2], row_sum[2];
    int head = thread / 32 * 16 + thread % 32 / 4;
    FQ_EACH(r, 2) {
      bool has_sink = with_sinks && split == 0 && head + 8 * r < heads;
      row_max[r] = has_sink ? fmaxf(value_at<Sink>(sinks, head + 8 * r) * log2_e, lowest) : lowest, row_sum[r] = has_sink && thread % 4 == 0;
    }
    scale *= log2_e;
    publish_operands(), stages.has_queries.arrive(), stages.has_queries.wait(0);
    for (int tile = 0; tile < tiles; ++tile) {
      int stage = tile % 2;
      float scores[32];
      stages.full[stage].wait(tile / 2 % 2);
      FQ_EACH(j, 16) load_run<f32, 2>(scores + 2 * j, stages.masks[stage], j / 2 * 8 + thread % 4 * 2);
      uint64_t a = descriptor_of(stages.queries), b = descriptor_of(stages.rows[stage]);
      tl::warpgroup_fence_operand(scores, 32), tl::warpgroup_arrive();
      FQ_EACH(k, R::width / 16) {
        int offset = k / 4 * (panel_bytes / 16) + k % 4 * 2;
        tl::wgmma_ss<wgmma_type<R::kind>, wgmma_type<R::kind>, tl::DataType::kFloat32, 64, 64, 16, false, false, 1, 1>(
            a + offset, b + offset, reinterpret_cast<uint32_t *>(scores), true);
      }
      tl::warpgroup_commit_batch(), tl::warpgroup_wait<0>(), tl::warpgroup_fence_operand(scores, 32);

      // `row_max` lags by up to 2^8, so that lanes rarely compare their peaks, and the totals are rarely rescaled.
      float peak[2];
      FQ_EACH(r, 2) {
        float peaks[4];
        FQ_EACH(i, 4) peaks[i] = fmaxf(fmaxf(scores[8 * i + 2 * r], scores[8 * i + 2 * r + 1]), fmaxf(scores[8 * i + 2 * r + 4], scores[8 * i + 2 * r + 5]));
        peak[r] = fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])) * scale, factors[r] = 1;
      }
      if (__any_sync(0xffffffff, peak[0] > row_max[0] + 8 || peak[1] > row_max[1] + 8)) {
        FQ_EACH(r, 2) {
          FQ_EACH(bit, 2) peak[r] = fmaxf(peak[r], __shfl_xor_sync(0xffffffff, peak[r], 1 << bit));
          peak[r] = fmaxf(peak[r], row_max[r]);
          factors[r] = power_of_two(row_max[r] - peak[r]), row_max[r] = peak[r], row_sum[r] *= factors[r];
        }
        FQ_EACH(i, 128) totals[i] *= factors[i / 2 % 2];
      }

      // The first keys' values are summed while the later ones' weights are found.
      uint32_t weights[16];
      tl::warpgroup_fence_operand(totals, 128);
      FQ_EACH(k, 4) {
        FQ_EACH(i, 8) scores[8 * k + i] = power_of_two(scores[8 * k + i] * scale - row_max[i / 2 % 2]);
        pack<R::kind, 8>(weights + 4 * k, scores + 8 * k);
        if (k == 3) {
          stages.taken.wait(tile % 2 ^ 1);
          FQ_EACH(j, 4) store<16>(stages.weights[j][thread], weights + 4 * j);
          store_run<f32, 2>(stages.factors[thread], 0, factors);
          stages.given.arrive();
        }
        tl::warpgroup_fence_operand(weights + 4 * k, 4), tl::warpgroup_arrive();
        stages.start_values(totals, weights, stage, 0, k);
        if (k < 3) tl::warpgroup_fence_operand(scores + 8 * k + 8, 8);
        FQ_EACH(i, 8) row_sum[i / 2 % 2] += scores[8 * k + i];
      }
      stages.finish_values(totals, stage);
    }
    FQ_EACH(r, 2) {
      float sum = sum_of_lanes<2>(row_sum[r]);
      factors[r] = sum == 0 ? 0 : 1 / sum;
      if (splits && thread % 4 == 0 && head + 8 * r < heads) log_sums[(head + 8 * r) * splits] = sum == 0 ? lowest : row_max[r] + log2f(sum);
    }
    stages.taken.wait(tiles % 2 ^ 1);
    store_run<f32, 2>(stages.factors[thread], 0, factors);
    stages.given.arrive();
    stages.write(totals, factors, 0, heads, out, results, splits);
  }
}

// Two stages of four tokens' queries, the head weights of all 64 tokens, and room for each warp to transpose its keys.
template <int Heads> struct IndexStages {
  uint8_t queries[2][2][4 * Heads * 128];
  float weights[64 * Heads];
  int visible[64];
  uint16_t keys[12][16][padded_row<128>];
};

// As `score_keys`, for 384 keys of 128 values. They stay in registers, and a token's heads are one WGMMA's columns.
template <class R, Kind W, int Heads>
FQ_DEVICE void score_keys_by_wgmma(void *shared, const void *queries, const void *head_weights, const int *seq_lens, int tokens,
                                   Keys keys, float *scores, int columns) {
  auto &stages = *static_cast<IndexStages<Heads> *>(shared);
  int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, first = blockIdx.y * 384 + warp * 32, own = first + lane % 4 * 8 + lane / 4;
  keys.seq_len = __reduce_max_sync(0xffffffff, uint32_t(max(seq_lens[min(lane, tokens - 1)], seq_lens[min(lane + 32, tokens - 1)])));
  if (blockIdx.y * 384 >= keys.visible()) {
    for (int token = 0; token < tokens && own < columns; ++token) scores[int64_t(token) * columns + own] = -INFINITY;
    return;
  }
  auto copy_queries = [&](int at) {
    uint8_t *to = stages.queries[at / 4 % 2][thread % 16 / 8] + swizzled_byte<128>(thread / 16, thread % 8);
    const uint16_t *from = static_cast<const uint16_t *>(queries) + at * Heads * 128 + thread * 8;
    FQ_EACH(i, (4 * Heads + 23) / 24)
    if (i * 24 + thread / 16 < min(tokens - at, 4) * Heads) copy_or_clear(to + i * 24 * 128, from + i * 24 * 128, true);
  };
  copy_queries(0);
  uint32_t fetched[4][4][4], held[2][8][4];
  FQ_EACH(r, 4) {
    const uint8_t *row = keys.row<R>(first + r * 8 + lane / 4, 1, 0);
    FQ_EACH(d, 4) R::fetch(fetched[r][d], row, d * 32 + lane % 4 * 8);
  }
#pragma unroll 4
  for (int i = thread; i < tokens * Heads; i += 384) stages.weights[i] = value_at<W>(head_weights, i);
  if (thread < tokens) stages.visible[thread] = seq_lens[thread] / keys.stride;
  FQ_EACH(m, 2) {
    FQ_EACH(r, 2) FQ_EACH(d, 4) {
      R::decode(fetched[2 * m + r][d], d * 32 + lane % 4 * 8);
      store<16>(&stages.keys[warp][r * 8 + lane / 4][d * 32 + lane % 4 * 8], fetched[2 * m + r][d]);
    }
    __syncwarp();
    FQ_EACH(k, 8) load_matrices<false, 4>(held[m][k], &stages.keys[warp][lane % 16][k * 16 + lane / 16 * 8]);
    __syncwarp();
  }

  for (int token = 0; token < tokens; ++token) {
    if (token % 4 == 0) {
      publish_operands();
      __syncthreads();
      copy_queries(token + 4);
    }
    float products[2][Heads / 2], sums[4] = {};
    uint64_t b = descriptor_of(stages.queries[token / 4 % 2][0] + token % 4 * Heads * 128);
    tl::warpgroup_arrive();
    FQ_EACH(m, 2) {
      FQ_EACH(k, 8) start_product<R::kind, Heads, false>(products[m], held[m][k], b + k / 4 * (4 * Heads * 128 / 16) + k % 4 * 2, k > 0);
      tl::warpgroup_commit_batch();
    }
    float weights[Heads / 4];
    FQ_EACH(j, Heads / 8) load_run<f32, 2>(weights + 2 * j, stages.weights, token * Heads + j * 8 + lane % 4 * 2);
    FQ_EACH(m, 2) {
      if (m == 0) tl::warpgroup_wait<1>();
      else tl::warpgroup_wait<0>();
      tl::warpgroup_fence_operand(products[m], Heads / 2);
      FQ_EACH(i, Heads / 2) sums[2 * m + i / 2 % 2] += max_nan(products[m][i], 0.f) * weights[i / 4 * 2 + i % 2];
    }
    // Four lanes trade halves twice, and each ends with one key's sum.
    FQ_EACH(r, 2) sums[r] = (lane & 2 ? sums[r + 2] : sums[r]) + __shfl_xor_sync(0xffffffff, lane & 2 ? sums[r] : sums[r + 2], 2);
    float score = (lane & 1 ? sums[1] : sums[0]) + __shfl_xor_sync(0xffffffff, lane & 1 ? sums[0] : sums[1], 1);
    if (own < columns) scores[int64_t(token) * columns + own] = own < stages.visible[token] ? score : -INFINITY;
  }
}
} // namespace fq
