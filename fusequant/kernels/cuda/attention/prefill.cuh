// The body of `prefill.py`'s kernel. Needs cpp_bodies.cuh before it.
#include <tl_templates/cuda/instruction/wgmma.h>
#include <tl_templates/cuda/intrin.h>

namespace fq {
// A row of `spans` is a request's first query, its queries, its first key, its keys, and its first query's last key.
struct PrefillAttentionArguments {
  const CUtensorMap &q_map, &k_map, &common_map, &v_map;
  const int *spans;
  uint16_t *out;
  float *log_sums;
  int requests, heads, key_heads, most_queries, window;
  float scale;
};

template <Kind K, int Own, int Common, int Width, int Stages> struct PrefillAttention {
  static constexpr int side = 128, warps = 8; // a tile has `side` queries, and a step as many keys
  static constexpr int panel = side * 128, key_panels = (Own + Common) / 64; // swizzled, and 64 values wide
  static constexpr int section = 8; // key heads whose tiles run together, and so share their keys through L2
  static constexpr auto type = K == bf16 ? tl::DataType::kBFloat16 : tl::DataType::kFloat16;
  // Finite, so that a query that sees nothing stays finite. A power of two, so that scaling it is exact.
  static constexpr float masked = -0x1p100f;
  using Arguments = PrefillAttentionArguments;

  struct Handover {
    Barrier full, empty;
  };

  struct Shared {
    uint8_t q[key_panels][panel], k[Stages][key_panels][panel], v[Stages][Width / 64][panel];
    Handover queries, keys[Stages], values[Stages];
  };

  // Keys count from the request's `first_key`. Query i sees those up to `diagonal` + i, and the steps begin at `start`.
  struct Tile {
    int head, first_query, queries, first_key, keys, diagonal, start, steps;
  };

  template <int Bytes> static FQ_DEVICE void prepare(void *memory) {
    static_assert(sizeof(Shared) == Bytes);
    if (threadIdx.x <= 2 * Stages) {
      Handover &own = (&static_cast<Shared *>(memory)->queries)[threadIdx.x];
      own.full.init(1), own.empty.init(warps), tl::fence_barrier_init();
    }
    __syncthreads();
  }

  // The tiles with the most keys go first, and are dealt back and forth, which evens out the blocks' work. Many heads'
  // keys would overflow L2, so they go a section at a time. A block then takes a long tile and a short one as a pair.
  template <class Role> static FQ_DEVICE void for_each_tile(const Arguments &p, Role role) {
    uint32_t tiles = (p.most_queries + side - 1) / side, heads = p.requests * p.heads, pairs = (tiles + 1) / 2 * heads;
    bool in_pairs = p.requests * p.key_heads > 2 * section && (gridDim.x - pairs % gridDim.x) % gridDim.x <= pairs / 7;
    uint32_t places = in_pairs ? (tiles + 1) / 2 : tiles, together = in_pairs ? p.heads / p.key_heads * section : heads;
    for (uint32_t turn = 0;; ++turn) {
      uint32_t round = turn >> in_pairs, is_short = turn & in_pairs;
      uint32_t index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (index >= places * heads) break;
      uint32_t first = index / places / together * together, count = min(heads - first, together);
      uint32_t within = index - first * places, head = first + within % count;
      const int *span = p.spans + head / p.heads * 5;
      int place = within / count, mirrored = (span[1] + side - 1) / side - 1 - place;
      if (mirrored < (in_pairs ? place + int(is_short) : 0)) continue;
      int top = (is_short ? place : mirrored) * side, queries = min(span[1] - top, side), diagonal = span[4] + top;
      int start = max(diagonal - p.window + 1, 0) / side * side, end = min(diagonal + queries, span[3]);
      int steps = max((end - start + side - 1) / side, 1);
      role(Tile{int(head % p.heads), span[0] + top, queries, span[2], span[3], diagonal, start, steps});
    }
  }

  template <int Panels>
  static FQ_DEVICE void fetch(const CUtensorMap &map, Barrier &full, uint8_t (*to)[panel], int head, int row) {
    FQ_EACH(i, Panels) tl::tma_load(map, full, to[i], 128 * i, head, row);
  }

  static FQ_DEVICE Barrier &claim(Handover &handover, int phase, int panels) {
    handover.empty.wait(phase ^ 1);
    handover.full.arrive_and_expect_tx(panels * panel);
    return handover.full;
  }

  // Values come a step behind their keys, as they are used.
  static FQ_DEVICE void produce(const Arguments &p, Shared &shared) {
    Place<1> q;
    Place<Stages> k, v;
    for_each_tile(p, [&](const Tile &tile) {
      int key_head = tile.head / (p.heads / p.key_heads);
#pragma unroll 1
      for (int step = 0, row = tile.first_key + tile.start; step <= tile.steps; ++step, row += side) {
        if (step < tile.steps) {
          Barrier &full = claim(shared.keys[k.stage], k.phase, key_panels);
          fetch<Own / 64>(p.k_map, full, shared.k[k.stage], key_head, row);
          fetch<Common / 64>(p.common_map, full, shared.k[k.stage] + Own / 64, 0, row);
          k.advance();
        }
        if (step == 0) {
          fetch<key_panels>(p.q_map, claim(shared.queries, q.phase, key_panels), shared.q, tile.head, tile.first_query);
          q.advance();
        } else {
          fetch<Width / 64>(p.v_map, claim(shared.values[v.stage], v.phase, Width / 64), shared.v[v.stage], key_head, row - side);
          v.advance();
        }
      }
    });
  }

  // It counts in 16 bytes. Only values, which are read transposed, span panels.
  static FQ_DEVICE uint64_t descriptor(const void *at) {
    return uint64_t(0x40000040) << 32 | panel / 16 << 16 | (uint32_t(__cvta_generic_to_shared(at)) & 0x3ffff) / 16;
  }

  static FQ_DEVICE void release(Handover &handover) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) handover.empty.arrive();
  }

  // The two warpgroups start their products in turn, so that one's softmax hides behind the other's products.
  static FQ_DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
  static FQ_DEVICE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); }

  static FQ_DEVICE float exp2_of(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  // A thread has two queries, eight apart. Number i of its scores or totals is of query i / 2 % 2.
  struct Rows {
    float scores[side / 2], total[Width / 2] = {}, row_max[2] = {masked, masked}, row_sum[2] = {}, rescale[2];
    uint32_t weights[side / 4], queries[16 * key_panels];

    FQ_DEVICE void start_scores(Shared &shared, Place<Stages> place, int group) {
      uint64_t k = descriptor(shared.k[place.stage]);
      shared.keys[place.stage].full.wait(place.phase);
      await_turn(group);
      tl::warpgroup_fence_operand(scores, side / 2);
      tl::warpgroup_arrive();
      FQ_EACH(j, 4 * key_panels)
      tl::wgmma_rs<type, type, tl::DataType::kFloat32, 64, side, 16, false, false>(
          queries + 4 * j, k + j / 4 * panel / 16 + j % 4 * 2, reinterpret_cast<uint32_t *>(scores), j > 0);
      tl::warpgroup_commit_batch();
    }

    FQ_DEVICE void start_values(Shared &shared, Place<Stages> place) {
      uint64_t v = descriptor(shared.v[place.stage]);
      shared.values[place.stage].full.wait(place.phase);
      tl::warpgroup_fence_operand(total, Width / 2), tl::warpgroup_fence_operand(weights, side / 4);
      tl::warpgroup_arrive();
      FQ_EACH(j, side / 16)
      tl::wgmma_rs<type, type, tl::DataType::kFloat32, 64, Width, 16, false, true>(
          weights + 4 * j, v + j * 128, reinterpret_cast<uint32_t *>(total), true);
      tl::warpgroup_commit_batch();
    }

    FQ_DEVICE void end_values(Shared &shared, Place<Stages> &place) {
      tl::warpgroup_wait<0>();
      tl::warpgroup_fence_operand(total, Width / 2), tl::warpgroup_fence_operand(weights, side / 4);
      release(shared.values[place.stage]), place.advance();
    }

    // Of the keys from `key` on. `last` is the last that the warp's first query may see.
    FQ_DEVICE void mask(int key, int last, int keys, int window) {
      if (key + side <= min(last + 1, keys) && key > last + 15 - window) return;
      int own = key + threadIdx.x % 4 * 2;
      FQ_EACH(r, 2) {
        int diagonal = last + threadIdx.x % 32 / 4 + 8 * r, most = min(diagonal, keys - 1) - own, gone = diagonal - window - own;
        FQ_EACH(j, side / 4)
        if (int column = j / 2 * 8 + j % 2; column > most || column <= gone) scores[j / 2 * 4 + 2 * r + j % 2] = masked;
      }
    }

    // A row's sum stays in four parts, one a thread, until the end.
    FQ_DEVICE void exponentiate(float gain) {
      FQ_EACH(r, 2) {
        float most[] = {row_max[r], masked}, sums[2] = {};
        FQ_EACH(j, side / 4) most[j % 2] = fmaxf(most[j % 2], scores[j / 2 * 4 + 2 * r + j % 2]);
        float peak = fmaxf(most[0], most[1]);
        FQ_EACH(bit, 2) peak = fmaxf(peak, __shfl_xor_sync(0xffffffff, peak, 1 << bit));
        rescale[r] = exp2_of((row_max[r] - peak) * gain), row_max[r] = peak;
        FQ_EACH(j, side / 4) {
          float &score = scores[j / 2 * 4 + 2 * r + j % 2];
          sums[j % 2] += score = exp2_of(fmaf(score, gain, -peak * gain));
        }
        row_sum[r] = row_sum[r] * rescale[r] + (sums[0] + sums[1]);
      }
    }

    // Neighbouring threads trade halves, so that four of them fill 32 bytes.
    FQ_DEVICE void store(const Arguments &p, const Tile &tile, int warp) {
      FQ_EACH(r, 2) {
        FQ_EACH(bit, 2) row_sum[r] += __shfl_xor_sync(0xffffffff, row_sum[r], 1 << bit);
        int query = 16 * warp + 8 * r + threadIdx.x % 32 / 4, odd = threadIdx.x % 2;
        int64_t row = int64_t(tile.first_query + query) * p.heads + tile.head;
        uint16_t *out = p.out + row * Width + odd * 8 + threadIdx.x % 4 / 2 * 4;
        float inverse = __fdividef(1, row_sum[r]);
        FQ_EACH(j, Width / 16) {
          float values[4];
          uint32_t words[2];
          FQ_EACH(i, 4) values[i] = total[8 * j + i / 2 * 4 + 2 * r + i % 2] * inverse;
          pack<K, 4>(words, values);
          uint32_t other = __shfl_xor_sync(0xffffffff, odd ? words[0] : words[1], 1);
          if (query < tile.queries) *reinterpret_cast<uint2 *>(out + 16 * j) = odd ? uint2{other, words[1]} : uint2{words[0], other};
        }
        if (query < tile.queries && threadIdx.x % 4 == 0) p.log_sums[row] = row_max[r] * p.scale + __logf(row_sum[r]);
      }
    }
  };

  // A step's scores start together with the product of the previous step's values.
  static FQ_DEVICE void consume(const Arguments &p, Shared &shared, int warp) {
    Place<1> q;
    Place<Stages> k, v;
    int group = warp / 4;
    if (group == 1) pass_turn(group);
    for_each_tile(p, [&](const Tile &tile) {
      Rows rows;
      int key = uniform(tile.start), last = uniform(tile.diagonal) + 16 * warp, keys = uniform(tile.keys);
      auto weigh = [&] {
        tl::warpgroup_fence_operand(rows.scores, side / 2);
        release(shared.keys[k.stage]), k.advance();
        rows.mask(key, last, keys, p.window), key += side;
        rows.exponentiate(p.scale * 1.4426950409f);
      };
      shared.queries.full.wait(q.phase), q.advance();
      FQ_EACH(i, key_panels) load_fragments(rows.queries + 16 * i, shared.q[i], 16 * warp);
      tl::warpgroup_fence_operand(rows.queries, 16 * key_panels);
      rows.start_scores(shared, k, group), pass_turn(group);
      tl::warpgroup_wait<0>();
      release(shared.queries);
      weigh();
      pack<K, side / 2>(rows.weights, rows.scores);
#pragma unroll 1
      for (int step = uniform(tile.steps); step > 1; --step) {
        rows.start_scores(shared, k, group), rows.start_values(shared, v), pass_turn(group);
        tl::warpgroup_wait<1>();
        weigh();
        tl::warpgroup_fence_operand(rows.scores, side / 2);
        rows.end_values(shared, v);
        pack<K, side / 2>(rows.weights, rows.scores);
        FQ_EACH(i, Width / 2) rows.total[i] *= rows.rescale[i / 2 % 2];
      }
      rows.start_values(shared, v), rows.end_values(shared, v);
      rows.store(p, tile, warp);
    });
    if (group == 0) await_turn(group);
  }

  template <class... Rest>
  static FQ_DEVICE void run(void *memory, const CUtensorMap &q_map, const CUtensorMap &k_map, const CUtensorMap &common_map,
                            const CUtensorMap &v_map, const int *spans, void *out, Rest... rest) {
    const Arguments p{q_map, k_map, common_map, v_map, spans, static_cast<uint16_t *>(out), rest...};
    Shared &shared = *static_cast<Shared *>(memory);
    if (int warp = uniform(threadIdx.x / 32); warp >= warps) {
      tl::warpgroup_reg_dealloc<24>();
      if (warp == warps && tl::tl_shuffle_elect<32>()) produce(p, shared);
    } else {
      tl::warpgroup_reg_alloc<240>();
      consume(p, shared, warp);
    }
  }
};
} // namespace fq
