// A GEMV's thread block, which gemv.py describes. Needs router.cuh and gemv_weights.cuh before it.
namespace fq::gemv {
// Dense products have no routes. `settled` ones were written before the previous launch let this one start, `given`
// ones may come from that launch, and `scored` ones are chosen here from its logits.
enum Routing { dense, settled, given, scored };

// As `GemvTiling` and `Gemv` in specs.py. `Chooser` is a `Router`, or the type of the indices.
template <int Warps, int Slabs, int Depth, int Slots, Kind Source, Kind Dtype, bool Gated, bool WithNorm, bool ByEights, Routing How, class Chooser>
struct Shape {
  static constexpr int warps = Warps, slabs = Slabs, depth = Depth, slots = Slots;
  static constexpr Kind source = Source, dtype = Dtype;
  static constexpr bool gated = Gated, with_norm = WithNorm, by_eights = ByEights;
  static constexpr Routing routing = How;
  using chooser = Chooser;
};

// One product, whose thread blocks are those from `first_block` on. Only the last can have `experts`, and then a row of
// the grid for each route. `outer` holds NVFP4's tensor scales, or static input scales. `next` holds
// the codes and scales that the next launch multiplies the result by, if they are worth prefetching.
struct Part {
  const void *x, *codes, *scales;
  const float *outer;
  const void *bias;
  void *out;
  int x_rows, x_stride, experts, outputs, out_stride, first_block;
  const uint8_t *next[2];
  int next_bytes[2];
};

// Routes to one expert share a thread block if `are_grouped`. Each row of a routed x has 1 / `rows_a_route` routes.
struct Launch {
  float limit, e4m3_floor, int8_floor;
  void *indices;
  int tokens, top_k, token_stride, route_stride, first_route_row, are_grouped;
  float rows_a_route;
  const float *logits;
  int logits_stride;
  const float *bias;
  float *weights;
  float factor;
  int first_expert;  // of those that the logits score, the first that is here
};

FQ_DEVICE decltype(nullptr) none() { return nullptr; }
template <class Struct, class... Fields> FQ_DEVICE Struct make(Fields... fields) { return {fields...}; }

constexpr int most_grouped_routes = 64;

template <class Sh> struct alignas(16) Shared {
  uint32_t operands[Sh::warps][Sh::slots][80];  // 64 words, and room so that two slots' reads meet no bank twice
  float partials[Sh::warps][Sh::slots][36], squares[16], peaks[Sh::slots][16];
  int experts[most_grouped_routes];
};

FQ_DEVICE void await_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FQ_DEVICE void release_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

FQ_DEVICE void publish() {
#ifdef __CUDA_ARCH__
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

FQ_DEVICE void prefetch_bytes(const uint8_t *from, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Each tile takes its share, while the memory would idle until the routes are known.
FQ_DEVICE void prefetch_next(const Part &part, int tile, uint32_t tiles) {
  FQ_EACH(i, 2) {
    int each = part.next_bytes[i] / 16u / tiles * 16;
    prefetch_bytes(part.next[i] + tile * each, each);
  }
}

// The router's bias has left L2 since the last step.
template <class Sh> FQ_DEVICE void prefetch_router(const Launch &launch) {
  if constexpr (Sh::routing == scored) if (launch.bias && threadIdx.x < Sh::chooser::experts / 8) prefetch(launch.bias + 8 * threadIdx.x);
}

// A warp takes a token, and `note`s each of its routes with the expert's place in the stack.
template <class Sh, int Warps, class Note> FQ_DEVICE void choose_routes(const Launch &launch, int warp, int experts, bool writes, Note note) {
  using Router = typename Sh::chooser;
#pragma unroll 1
  for (int token = warp; token < launch.tokens; token += Warps) {
    Router router;
    int first = token * Router::top_k;
    router.choose(launch.logits + token * launch.logits_stride, launch.bias);
    FQ_EACH(i, Router::kept) if (Router::expert(i) < Router::top_k) note(first + Router::expert(i), router.chosen[i] - launch.first_expert);
    if (writes) {
      router.store(static_cast<int64_t *>(launch.indices) + first, launch.weights + first, launch.factor, launch.first_expert, experts);
      publish();
    }
  }
}

// These two give -1 for a route to none of the `experts`.
template <class Sh> FQ_DEVICE int given_expert(const Launch &launch, int route, int experts) {
  int at = route * launch.route_stride;
  if (launch.token_stride != launch.top_k * launch.route_stride) at = route / launch.top_k * launch.token_stride + route % launch.top_k * launch.route_stride;
  auto index = read_anew(static_cast<const typename Sh::chooser *>(launch.indices) + at);
  return index >= 0 && index < experts ? index : -1;
}

template <class Sh> FQ_DEVICE int expert_of(const Shared<Sh> &shared, const Launch &launch, int route, int experts) {
  if constexpr (Sh::routing == scored) return uint32_t(shared.experts[route]) < experts ? shared.experts[route] : -1;
  else return given_expert<Sh>(launch, route, experts);
}

FQ_DEVICE int count_bits(uint64_t bits) { return __popc(uint32_t(bits)) + __popc(uint32_t(bits >> 32)); }

// The rows of the result that a thread block computes. Lane i has that of slot i, and the row of x that it reads.
struct Group {
  int expert, count, row, x_row;
};

// An expert's first route takes the later ones along, as many as there are slots. Their own groups are empty.
template <class Sh> FQ_DEVICE Group group_of(const Shared<Sh> &shared, const Launch &launch, int route, int experts) {
  int lane = threadIdx.x % 32, routes = launch.tokens * launch.top_k;
  Group group{0, 1, route};
  if (Sh::slots > 1 && launch.are_grouped) {
    int low = expert_of(shared, launch, min(lane, routes - 1), experts), high = expert_of(shared, launch, min(lane + 32, routes - 1), experts);
    group.expert = __shfl_sync(all_lanes, route < 32 ? low : high, route % 32);
    uint64_t peers = __ballot_sync(all_lanes, low == group.expert && lane < routes) |
                     uint64_t(__ballot_sync(all_lanes, high == group.expert && lane + 32 < routes)) << 32;
    uint64_t later = peers >> route;
    group.count = uint32_t(count_bits(peers) - count_bits(later)) % Sh::slots ? 0 : min(count_bits(later), Sh::slots);
#pragma unroll 1
    for (int slot = 1; slot < group.count; ++slot) {
      later &= later - 1;
      if (lane == slot) group.row = route + count_bits(~later & later - 1);
    }
  } else {
    group.expert = expert_of(shared, launch, route, experts);
  }
  if (group.expert < 0) group.count = 0;
  group.x_row = int((group.row + .5f) * launch.rows_a_route);
  return group;
}

// Of a gated product, the lane with gate's value has up's `partner` lanes on, and writes their SwiGLU.
template <class Sh> FQ_DEVICE void store_result(void *out, int64_t at, float value, int partner, float limit, bool is_there) {
  float pair[] = {value, 0};
  uint32_t rounded;
  pack<Sh::dtype, 2>(&rounded, pair);
  if constexpr (Sh::gated) {
    unpack<Sh::dtype, 2>(pair, &rounded);
    float gate = min_nan(pair[0], limit), up = max_nan(min_nan(__shfl_xor_sync(all_lanes, pair[0], partner), limit), -limit);
    if (is_there && !(threadIdx.x & partner)) static_cast<float *>(out)[at] = gate * __fdividef(1, 1 + __expf(-gate)) * up;
  } else if (is_there) {
    static_cast<uint16_t *>(out)[at] = rounded;
  }
}

template <class Sh, class S> struct Block {
  static constexpr int at_once = Sh::warps * Sh::depth, rounds = (S::blocks + at_once - 1) / at_once;
  static constexpr int source_words = bytes_of<Sh::source>;
  static constexpr bool by_columns = Sh::slots == 1 && is_nvfp4<S> && S::cast_width == 0;  // see `add_by_columns`
  using Partials = float[Sh::slots][36];
  Shared<Sh> &shared;
  const Launch &launch;
  const Part &part;
  int warp, tile;
  Group group;
  Slab<S> slabs[Sh::depth][Sh::slabs];
  uint32_t normed[Sh::depth][2];
  float row_multiplier, row_scale;  // lane i has slot i's

  FQ_DEVICE int count() const { return Sh::slots > 1 ? group.count : 1; }
  FQ_DEVICE int of_slot(int own, int slot) const { return Sh::slots > 1 ? __shfl_sync(all_lanes, own, slot) : own; }
  FQ_DEVICE int block(int round, int d) const { return round * at_once + d * Sh::warps + warp; }
  FQ_DEVICE bool has(int round, int d) const { return S::blocks % at_once == 0 || block(round, d) < S::blocks; }
  // A gated tile has 16 rows of gate and the same of up.
  FQ_DEVICE int matrix(int slab) const { return Sh::gated ? 2 * group.expert + slab : group.expert; }
  FQ_DEVICE int first_row(int slab) const { return Sh::gated ? 16 * tile : 16 * (tile * Sh::slabs + slab); }
  // Rows past the last repeat it: nothing keeps their products.
  FQ_DEVICE uint32_t stacked_row(int slab, int row) const { return matrix(slab) * part.outputs + min(first_row(slab) + row, part.outputs - 1); }

  FQ_DEVICE void fetch(int round) {
    FQ_EACH(d, Sh::depth) FQ_EACH(slab, Sh::slabs) {
      uint32_t rows[] = {stacked_row(slab, threadIdx.x % 32 / 4), stacked_row(slab, threadIdx.x % 32 / 4 + 8)};
      uint32_t scale_row = matrix(slab) * ((part.outputs + 127u) / 128) + first_row(0) / 128u;
      slabs[d][slab].template fetch<S::width % (128 * at_once) != 0>(static_cast<const uint8_t *>(part.codes), static_cast<const uint8_t *>(part.scales), rows, scale_row, block(round, d));
    }
    FQ_EACH(d, rounds > 1 ? Sh::depth : 0) if (block(round + 1, d) < S::blocks) {
      uint64_t row = stacked_row(threadIdx.x / 16 % Sh::slabs, threadIdx.x % 16);
      prefetch(static_cast<const uint8_t *>(part.codes) + row * row_bytes<S> + block(round + 1, d) * 16 * S::bits);
    }
  }

  FQ_DEVICE void add_norm(const Norm &norm, const uint32_t (*weights)[2], bool writes) {
    static_assert(rounds == 1 && Sh::slots == 1);
    float squares = 0, values[4], sums[4] = {};
    uint32_t terms[Sh::depth][2][2] = {};
    FQ_EACH(d, Sh::depth) {
      normed[d][0] = normed[d][1] = 0;
      if (Pairs<S> pairs(block(0, d)); S::width == 128 * at_once || pairs.are_there()) {
        pairs.template read<Sh::dtype>(normed[d], part.x, 0);
        if (norm.terms > 0) pairs.template read<Sh::dtype>(terms[d][0], norm.first_term, 0);
        if (norm.terms > 1) pairs.template read<Sh::dtype>(terms[d][1], norm.second_term, 0);
      }
    }
    FQ_EACH(d, Sh::depth) {
      Pairs<S> pairs(block(0, d));
      bool is_there = S::width == 128 * at_once || pairs.are_there();
      add_update<Sh::dtype>(normed[d], terms[d], norm, pairs, is_there);
      if (is_there && writes) pairs.write(norm.summed, normed[d]);
      unpack<Sh::dtype, 4>(values, normed[d]);
      FQ_EACH(i, 4) squares += values[i] * values[i];
    }
    shared.squares[warp] = sum_of_lanes(squares);
    __syncthreads();
    FQ_EACH(i, Sh::warps) sums[i % 4] += shared.squares[i];
    float inverse_rms = rsqrtf((sums[0] + sums[1] + (sums[2] + sums[3])) * (1.f / S::width) + norm.eps);
    FQ_EACH(d, Sh::depth) {
      normalize<Sh::dtype>(normed[d], weights[d], inverse_rms);
      if (Pairs<S> pairs(block(0, d)); writes && pairs.are_there()) pairs.write(norm.normed, normed[d]);
    }
  }

  FQ_DEVICE void read_token(uint32_t *words, int slot, int round, int d) const {
    if constexpr (Sh::with_norm) {
      FQ_EACH(i, 2) words[i] = normed[d][i];
    } else {
      Pairs<S> pairs(block(round, d));
      uint32_t row = Sh::routing == dense ? slot : of_slot(group.x_row, slot);
      FQ_EACH(i, source_words) words[i] = 0;
      if (S::width % (128 * at_once) == 0 || pairs.are_there()) pairs.template read<Sh::source>(words, part.x, row * part.x_stride);
    }
  }

  FQ_DEVICE float floor() const { return S::product == in_int8 ? launch.int8_floor : launch.e4m3_floor; }

  // For tokens that have one scale. Each thread block reads them whole for itself, which costs less than another launch.
  FQ_DEVICE void scale_rows(float given) {
#pragma unroll 1
    for (int slot = 0; slot < count(); ++slot) {
      float peak = floor(), values[4];
      FQ_EACH(round, rounds) FQ_EACH(d, Sh::depth) {
        uint32_t words[source_words];
        read_token(words, slot, round, d);
        unpack<Sh::source, 4>(values, words);
        peak = peak_of(values, peak);
      }
      shared.peaks[slot][warp] = largest_of_lanes(peak);
    }
    __syncthreads();
    float amax = 0;
    FQ_EACH(i, Sh::warps) amax = max_nan(amax, shared.peaks[min(int(threadIdx.x % 32), count() - 1)][i]);
    Scale<S> own(amax, given);
    row_scale = own.scale, row_multiplier = own.multiplier;
  }

  FQ_DEVICE void add_round(float (*totals)[4], int round) {
    constexpr int together = 4;  // tokens whose loads start before any is used
    uint32_t lane = threadIdx.x % 32, first_words[Sh::depth][source_words];
    FQ_EACH(d, Sh::depth) read_token(first_words[d], 0, round, d);
    FQ_EACH(d, Sh::depth) if (has(round, d)) {
      float x_scales[2] = {};
      auto share = [&](int slot, const uint32_t *words) {
        float values[4], multiplier = S::cast_width == whole_row ? __shfl_sync(all_lanes, row_multiplier, slot) : 1;
        unpack<Sh::source, 4>(values, words);
        FQ_EACH(i, 4 * by_columns) values[i] *= token_gain<S>;
        float scale = share_block<S>(shared.operands[warp][slot], values, floor(), multiplier);
        FQ_EACH(i, 2) if (Sh::slots == 1 || lane % 4 * 2 + i == slot) x_scales[i] = scale;
      };
      __syncwarp();
      if (count() == 1) {
        share(0, first_words[d]);
      } else {
#pragma unroll 1
        for (int first = 0; first < count(); first += together) {
          uint32_t words[together][source_words];
          FQ_EACH(i, together) read_token(words[i], min(first + i, count() - 1), round, d);
          FQ_EACH(i, together) if (first + i < count()) share(first + i, words[i]);
        }
      }
      __syncwarp();
      uint32_t x[16] = {};
      if constexpr (by_columns) {
        if (lane / 8 == lane % 4) FQ_EACH(j, 2) load<16>(x + 4 * j, shared.operands[warp][0] + 16 * (lane / 4 % 2 * 2 + j) + lane % 4 * 4);
        FQ_EACH(slab, Sh::slabs) slabs[d][slab].add_by_columns(totals[slab], x);
      } else {
        FQ_EACH(j, 4) load<16>(x + 4 * j, shared.operands[warp][min(lane / 4, count() - 1u)] + 16 * j + lane % 4 * 4);
        FQ_EACH(slab, Sh::slabs) slabs[d][slab].add(totals[slab], x, x_scales);
      }
    }
  }

  // A warp takes a slot, and a lane a weight row. Warps' sums are added in their order.
  FQ_DEVICE void finish(float (*totals)[4], float factor, float bias, Partials *partials, int first = 0) {
    uint32_t lane = threadIdx.x % 32, row = first_row(lane / 16) + lane % 16;
    FQ_EACH(i, 2) if (lane % 4 * 2 + i < count()) FQ_EACH(slab, Sh::slabs) FQ_EACH(half, 2)
      partials[warp][lane % 4 * 2 + i][16 * slab + 8 * half + lane / 4] = totals[slab][2 * half + i];
    __syncthreads();
#pragma unroll 1
    for (int slot = warp; slot < count(); slot += Sh::warps) {
      float sums[4] = {};
      FQ_EACH(i, Sh::warps) sums[i % 4] += partials[i][slot][lane % (16 * Sh::slabs)];
      float value = (sums[0] + sums[1] + (sums[2] + sums[3])) * factor;
      if constexpr (S::cast_width == whole_row) value *= __shfl_sync(all_lanes, row_scale, slot);
      int64_t at = int64_t(Sh::routing == dense ? first + slot : of_slot(group.row, slot)) * part.out_stride + row;
      store_result<Sh>(part.out, at, value + bias, 16, launch.limit, row < part.outputs && lane < 16 * Sh::slabs);
    }
  }

  // The weights stay in registers for all tokens. Every other pass keeps its sums in the unused operands' memory.
  FQ_DEVICE void add_eights(float factor, float bias) {
    static_assert(S::blocks == Sh::warps && Sh::depth == 1 && Sh::slots == 8 && S::cast_width != whole_row);
    uint32_t words[8 * source_words];
    auto read = [&](int first) {
      int row = first + threadIdx.x % 32 / 4;
      Run<S>::template read<Sh::source>(words, part.x, part.x_stride, row < part.x_rows ? row : -1, warp);
    };
    read(0);
#pragma unroll 1
    for (int first = 0; first < part.x_rows; first += 8) {
      float totals[Sh::slabs][4] = {};
      Run<S> run;
      run.template cast<Sh::source>(words, floor());
      read(first + 8);
      FQ_EACH(slab, Sh::slabs) {
        keep_packed<2 * S::bits>(slabs[0][slab].codes);
        slabs[0][slab].add(totals[slab], run.operands, run.scales);
      }
      group.count = min(part.x_rows - first, 8);
      finish(totals, factor, bias, first / 8 % 2 ? reinterpret_cast<Partials *>(shared.operands) : shared.partials, first);
    }
  }

  // Whatever is known before the previous launch ends is asked for then. A gated launch keeps the next one back until
  // the routes are written, so that they are `settled` for it.
  FQ_DEVICE void run(const Norm &norm, int index) {
    int lane = threadIdx.x % 32;
    bool is_routed = Sh::routing != dense && part.experts, is_late = is_routed && Sh::routing != settled;
    warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);  // which tells the compiler that the lanes agree
    tile = is_routed ? blockIdx.x : index - part.first_block;
    group = {0, first_row(0) < part.outputs ? part.x_rows : 0, lane % Sh::slots, lane % Sh::slots};
    if constexpr (Sh::routing != dense) if (is_routed) {
      int route = blockIdx.y - launch.first_route_row;
      prefetch_router<Sh>(launch);
      if (is_late) await_previous_launch();
      if constexpr (Sh::routing == scored) {
        choose_routes<Sh, Sh::warps>(launch, warp, part.experts, route == 0 && tile == 0, [&](int at, int expert) { shared.experts[at] = expert; });
        __syncthreads();
      }
      if (is_late && Sh::gated) release_next_launch();
      group = group_of(shared, launch, route, part.experts);
    }
    if (group.count == 0) return;  // the kernel's own wait follows
    fetch(0);
    if (Sh::gated && !is_routed && threadIdx.x == 32 * Sh::warps - 32) prefetch_next(part, tile, (part.outputs + 15) / 16);
    float factor = 1, bias = 0, given = 0, totals[Sh::slabs][4] = {};
    int own_slab = lane / 16 % Sh::slabs;
    if constexpr (is_nvfp4<S>) factor = part.outer[matrix(own_slab)] * (by_columns ? column_gain<S> : nvfp4_gain<S>);
    if constexpr (S::scale_bytes == 0) factor = static_cast<const float *>(part.scales)[stacked_row(own_slab, lane % 16)];
    if (S::cast_width == whole_row && part.outer) given = fmaxf(part.outer[matrix(0)], part.outer[matrix(1)]);
    if (part.bias) bias = value_at<Sh::dtype>(part.bias, stacked_row(own_slab, lane % 16));
    uint32_t norm_weights[Sh::depth][2] = {};
    FQ_EACH(d, Sh::with_norm * Sh::depth) if (Pairs<S> pairs(block(0, d)); pairs.are_there()) pairs.template read<Sh::dtype>(norm_weights[d], norm.weight, 0);
    if (!is_late) await_previous_launch();
    if (!is_late && Sh::gated) release_next_launch();
    if constexpr (Sh::with_norm) add_norm(norm, norm_weights, index == 0);
    if constexpr (S::cast_width == whole_row) scale_rows(given);
    if constexpr (Sh::by_eights) return add_eights(factor, bias);
#pragma unroll 1
    for (int round = 0;; fetch(++round)) {
      add_round(totals, round);
      if (round + 1 == rounds) break;
    }
    FQ_EACH(slab, by_columns * Sh::slabs) FQ_EACH(r, 2) FQ_EACH(bit, 2) totals[slab][2 * r] += __shfl_xor_sync(all_lanes, totals[slab][2 * r], 1 << bit);
    finish(totals, factor, bias, shared.partials);
  }
};

// Parts of one scheme share their code.
template <class Sh, class S, class... Later> struct Kernel {
  using scheme = S;

  template <class... Parts>
  static FQ_DEVICE void run_own(Shared<Sh> &shared, const Launch &launch, const Norm &norm, int index, Part part, Part next, Parts... later) {
    using Next = typename Kernel<Sh, Later...>::scheme;
    if constexpr (std::is_same_v<S, Next>) Kernel<Sh, Later...>::run_own(shared, launch, norm, index, index < next.first_block ? part : next, later...);
    else if (index < next.first_block) run_own(shared, launch, norm, index, part);
    else Kernel<Sh, Later...>::run_own(shared, launch, norm, index, next, later...);
  }

  static FQ_DEVICE void run_own(Shared<Sh> &shared, const Launch &launch, const Norm &norm, int index, Part part) {
    Block<Sh, S>{shared, launch, part}.run(norm, index);
  }

  template <int Bytes, class... Parts> static FQ_DEVICE void run(void *memory, Launch launch, Norm norm, Parts... parts) {
    static_assert(sizeof(Shared<Sh>) <= Bytes);
    if constexpr (!Sh::gated) release_next_launch();
    run_own(*static_cast<Shared<Sh> *>(memory), launch, norm, blockIdx.y * gridDim.x + blockIdx.x, parts...);
  }
};
} // namespace fq::gemv
