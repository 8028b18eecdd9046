// The GEMV whose weights pass through a ring in shared memory, which gemv.py describes.
// Needs cpp_bodies.cuh and gemv.cuh before it.
#include <tl_templates/cuda/copy_sm90.h>

namespace fq::gemv::ring {
constexpr int most_experts = 512, most_routes = 512, most_stages = 8, most_warps = 16;
constexpr int finishers = 2;         // one alone can't keep up with small slabs
constexpr int ring_start = 5120;     // in shared memory
constexpr int most_ahead = 1 << 17;  // bytes that a thread block prefetches
constexpr int beyond_ring = 96 << 10;  // and that it may have in L2 when its tokens come
constexpr int toll = 2;              // slabs that could have been multiplied while a group's tokens are read and cast

struct Shared {
  int counts[most_experts];                     // of routes
  int16_t experts[most_routes];                 // of each route, or -1
  int16_t members[most_warps + finishers][16];  // each warp's own list of its group's routes
  float peaks[2][most_warps][8];                // of even and of odd turns
  Barrier full[most_stages], added[most_stages], empty[most_stages], peaked;
};

// The matrix unit has eight columns. More slots take several passes over a slab.
template <class Sh> constexpr int passes = (Sh::slots + 7) / 8;
template <class Sh> constexpr int pass_slots = Sh::slots / passes<Sh>;
template <class Sh> constexpr int all_warps = Sh::warps + finishers + 1;

// A slab has eight rows of gate and the same of up, or 16 adjacent rows. Each half comes whole, with its scales. The
// matrix unit's rows take turns between the halves, which start 64 bytes apart in the banks.
template <class Sh, class S> struct Stage {
  static constexpr bool has_square_blocks = S::product != decoded && S::scale_bytes > 0;
  static constexpr int codes = 8 * row_bytes<S>, scales = has_square_blocks ? 4 * S::blocks : S::scale_bytes ? 8 * scale_row_bytes<S> : 32;
  static constexpr int half = (codes + scales + 63) / 128 * 128 + 64;
  uint8_t halves[2][half];
  float partials[passes<Sh>][Sh::warps][32][4];
};

// This thread block is number `index` of the `count` that have a product.
struct Team {
  int index, count;
};

// Up to `slots` tokens that meet one matrix: the `nth` such group of an expert. Its slabs [first, end) are ours.
struct Group {
  int expert, nth, first, end;
};

// Groups are in the order of their experts. A lane knows how many its own few experts have, and those before them.
template <class Sh> struct Groups {
  const int *counts;
  int held = 0, before = 0, through = 0, total = 0;

  static FQ_DEVICE int of(int tokens) { return (tokens + Sh::slots - 1u) / Sh::slots; }

  FQ_DEVICE void count(int experts) {
    int lane = threadIdx.x % 32, own = 0;
    held = (experts + 31) / 32;
#pragma unroll 2
    for (int i = 0; i < held; ++i) own += of(counts[lane * held + i]);
    through = own;
    FQ_EACH(bit, 5) if (int lower = __shfl_up_sync(all_lanes, through, 1 << bit, 32); lane >= 1 << bit) through += lower;
    before = through - own, total = __shfl_sync(all_lanes, through, 31);
  }

  FQ_DEVICE Group find(int index) const {
    int owner = __popc(__ballot_sync(all_lanes, through <= index));
    Group group{owner * held, index - __shfl_sync(all_lanes, before, owner)};
    for (int own; group.nth >= (own = of(counts[group.expert])); ++group.expert) group.nth -= own;
    return group;
  }

  FQ_DEVICE int of(const Part &part) const { return part.experts ? total : of(part.x_rows); }
};

template <class Sh> FQ_DEVICE int slabs_of(const Part &part) { return part.outputs / (Sh::gated ? 8u : 16u); }

// A warp's tokens, as operands for its blocks of K. With fewer than eight slots, the matrix unit's columns take several
// blocks side by side, and each product keeps only its own columns.
template <class Sh, class S> struct Tokens {
  static constexpr int slots = pass_slots<Sh>, depth = (S::blocks + Sh::warps - 1) / Sh::warps, sets = (depth * slots + 7) / 8;
  Run<S> runs[sets];

  static FQ_DEVICE int turn_of(int set, int column) { return (8u * set + column) / slots; }

  static FQ_DEVICE void read(uint32_t *words, const Part &part, int row, int warp, int set) {
    Run<S>::template read<Sh::source>(words, part.x, part.x_stride, row, turn_of(set, threadIdx.x % 32 / 4) * Sh::warps + warp);
  }
};

// The first `Sh::warps` warps split K. The next take turns to add up their sums, and the last copies the weights.
template <class Sh, class S, int Bytes> struct Block {
  using Stage = ring::Stage<Sh, S>;
  using Tokens = ring::Tokens<Sh, S>;
  static constexpr int room = (Bytes - ring_start) / sizeof(Stage), stages = room < most_stages ? room : most_stages;
  static_assert(stages >= 2);
  Shared &shared;
  const Launch &launch;
  const Part &part;
  const Groups<Sh> &groups;
  Team team;
  int warp;
  Place<stages> place;

  FQ_DEVICE Stage &stage() const { return reinterpret_cast<Stage *>(reinterpret_cast<uint8_t *>(&shared) + ring_start)[place.stage]; }
  FQ_DEVICE int matrix(const Group &group, int half) const { return Sh::gated ? 2 * group.expert + half : group.expert; }
  static FQ_DEVICE int first_row(int slab, int half) { return Sh::gated ? 8 * slab : 16 * slab + 8 * half; }

  // The team divides all groups' slabs into even runs.
  template <class Role> FQ_DEVICE void for_each_group(Role role) const {
    uint32_t length = toll + slabs_of<Sh>(part), all = groups.of(part) * length;
    int begin = all * team.index / team.count, end = all * (team.index + 1) / team.count;
#pragma unroll 1
    for (int index = begin / length, start; (start = index * length + toll) < end && begin < end; ++index) {
      Group group = part.experts ? groups.find(index) : Group{0, index};
      group.first = max(begin - start, 0), group.end = min(end - start, slabs_of<Sh>(part));
      role(group);
    }
  }

  // The row of the result that a slot has, or -1.
  FQ_DEVICE int row_of(const Group &group, int slot) const {
    int lane = threadIdx.x % 32, seen = -group.nth * Sh::slots;
    if (!part.experts) return slot - seen < part.x_rows ? slot - seen : -1;
    __syncwarp();
#pragma unroll 2
    for (int first = 0, routes = launch.tokens * launch.top_k; first < routes; first += 32) {
      bool is_ours = first + lane < routes && shared.experts[first + lane] == group.expert;
      uint32_t ours = __ballot_sync(all_lanes, is_ours), own = seen + __popc(ours & (1u << lane) - 1);
      if (is_ours && own < Sh::slots) shared.members[warp][own] = first + lane;
      seen += __popc(ours);
    }
    __syncwarp();
    return slot < seen ? shared.members[warp][slot] : -1;
  }

  FQ_DEVICE void copy() {
    int lane = threadIdx.x % 32, copied = 0;
    auto codes = static_cast<const uint8_t *>(part.codes), scales = static_cast<const uint8_t *>(part.scales);
    bool is_read_once = part.experts || part.x_rows <= Sh::slots;
    for_each_group([&](const Group &group) {
#pragma unroll 1
      for (int slab = group.first; slab < group.end; ++slab, place.advance()) {
        Barrier &full = shared.full[place.stage];
        if constexpr (!Sh::gated && Stage::has_square_blocks) {  // the full ring waits for the previous launch's end
          if (copied++ == stages && lane < 2 * min(group.end - slab, beyond_ring / (2 * Stage::codes)))
            prefetch_bytes(codes + uint64_t((matrix(group, 0) * part.outputs + first_row(slab, 0)) / 8u + lane) * Stage::codes, Stage::codes);
        }
        shared.empty[place.stage].wait(place.phase ^ 1);
        if constexpr (Stage::has_square_blocks) {
          int half = lane / 16, row = matrix(group, half) * ((part.outputs + 127u) / 128) + first_row(slab, 0) / 128u;
          FQ_EACH(i, (S::blocks + 15) / 16) if (int block = 16 * i + lane % 16; block < S::blocks)
            tl::cp_async_gs<4>(stage().halves[half] + Stage::codes + 4 * block, scales + 4 * (row * S::blocks + block));
          tl::mbarrier_cp_async_arrive(full);
        }
        __syncwarp();
        if (lane == 0) {
          full.arrive_and_expect_tx(2 * (Stage::codes + (Stage::has_square_blocks ? 0 : Stage::scales)));
          FQ_EACH(half, 2) {
            uint64_t eighth = (matrix(group, half) * part.outputs + first_row(slab, half)) / 8u;
            auto bring = [&](uint8_t *to, const uint8_t *from, int bytes) {
              if (is_read_once) tl::tma_load<tl::CacheHintSm90::EVICT_FIRST>(to, from + eighth * bytes, full, bytes);
              else tl::tma_load(to, from + eighth * bytes, full, bytes);
            };
            bring(stage().halves[half], codes, Stage::codes);
            if constexpr (!Stage::has_square_blocks) bring(stage().halves[half] + Stage::codes, scales, Stage::scales);
          }
        }
      }
    });
  }

  FQ_DEVICE float floor() const { return S::product == in_int8 ? launch.int8_floor : launch.e4m3_floor; }

  // For tokens that have one scale, in which all warps have a say. `turn` counts the passes before.
  FQ_DEVICE Scale<S> row_scale(const Group &group, int x_row, int turn) const {
    int lane = threadIdx.x % 32;
    float given = part.outer ? fmaxf(part.outer[matrix(group, 0)], part.outer[matrix(group, 1)]) : 0, amax = floor(), values[32];
    FQ_EACH(set, Tokens::sets) {
      uint32_t words[8 * bytes_of<Sh::source>];
      Tokens::read(words, part, x_row, warp, set), unpack<Sh::source, 32>(values, words);
      amax = Run<S>::peak(values, amax);
    }
    FQ_EACH(bit, 5) if (bit < 2 || 1 << bit >= 4 * Tokens::slots) amax = max_nan(amax, __shfl_xor_sync(all_lanes, amax, 1 << bit));
    if (lane % 4 == 0) shared.peaks[turn % 2][warp][lane / 4] = amax;
    __syncwarp();
    if (lane == 0) shared.peaked.arrive();
    shared.peaked.wait(turn % 2);
    FQ_EACH(other, Sh::warps) amax = max_nan(amax, shared.peaks[turn % 2][other][lane / 4]);
    return {amax, given};
  }

  FQ_DEVICE Tokens tokens_of(const Group &group, int x_row, int turn) const {
    if (part.experts && x_row >= 0) x_row = int((x_row + .5f) * launch.rows_a_route);
    await_previous_launch();
    Tokens tokens;
    float multiplier = 1;
    uint32_t words[8 * bytes_of<Sh::source>];
    if constexpr (S::cast_width == whole_row) {
      Scale<S> own = row_scale(group, x_row, turn);
      tokens.runs[0].keep_scale(own.scale), multiplier = own.multiplier;
    }
    FQ_EACH(set, Tokens::sets) Tokens::read(words, part, x_row, warp, set), tokens.runs[set].template cast<Sh::source>(words, floor(), multiplier);
    return tokens;
  }

  template <int Passes> FQ_DEVICE void multiply_slab(const Tokens *tokens) const {
    constexpr int in_set = 8 / Tokens::slots;
    uint32_t lane = threadIdx.x % 32, rows[] = {lane / 8, lane / 8 + 4}, words[4];
    const uint8_t *half = stage().halves[lane / 4 % 2];
    float totals[Passes][4] = {}, ones[] = {1, 1};
    FQ_EACH(set, Tokens::sets) {
      constexpr int whole_turns = S::blocks / Sh::warps;
      auto add_turn = [&](int turn) {
        Slab<S> slab;
        slab.template fetch<S::width % 128 != 0, true>(half, half + Stage::codes, rows, 0, turn * Sh::warps + warp);
        FQ_EACH(pass, Passes) {  // which share the weights' conversion
          float sums[4] = {};
          slab.add(sums, tokens[pass].runs[set].operands, S::cast_width > 0 ? tokens[pass].runs[set].scales : ones);
          FQ_EACH(i, 4) if (in_set == 1 || Tokens::turn_of(set, lane % 4 * 2 + i % 2) == turn) totals[pass][i] += sums[i];
        }
      };
#pragma unroll 2
      for (int turn = set * in_set; turn < min((set + 1) * in_set, whole_turns); ++turn) add_turn(turn);
      if (S::blocks % Sh::warps && whole_turns / in_set == set && warp < S::blocks % Sh::warps) add_turn(whole_turns);
    }
    FQ_EACH(pass, Passes) {
      if constexpr (S::cast_width == whole_row) FQ_EACH(i, 4) totals[pass][i] *= tokens[pass].runs[0].scales[i % 2];
      pack<f32, 4>(words, totals[pass]), store<16>(stage().partials[pass][warp][lane], words);
    }
  }

  // Whether a later pass has any token, given the row of each lane's slot.
  static FQ_DEVICE bool has_pass(int row, int pass) { return pass == 0 || __shfl_sync(all_lanes, row, 8 * pass) >= 0; }

  FQ_DEVICE void multiply() {
    int lane = threadIdx.x % 32, turn = 0;
    for_each_group([&](const Group &group) {
      Tokens tokens[passes<Sh>];
      bool is_used[passes<Sh>];
      int row = row_of(group, lane % Sh::slots);
      FQ_EACH(pass, passes<Sh>) if ((is_used[pass] = has_pass(row, pass)))
        tokens[pass] = tokens_of(group, __shfl_sync(all_lanes, row, 8 * pass + lane / 4), turn++);
#pragma unroll 1
      for (int slab = group.first; slab < group.end; ++slab, place.advance()) {
        shared.full[place.stage].wait(place.phase);
        is_used[passes<Sh> - 1] ? multiply_slab<passes<Sh>>(tokens) : multiply_slab<1>(tokens);
        __syncwarp();
        if (lane == 0) shared.added[place.stage].arrive();
      }
    });
  }

  // A thread has two rows, four apart, of two columns. With few slots, the columns of one slot are added too.
  FQ_DEVICE void write(const float *sums, const float *factors, int row, int pass, int slab) const {
    int lane = threadIdx.x % 32, first = first_row(slab, lane / 4 % 2) + lane / 8;
    FQ_EACH(i, Tokens::slots > 1 ? 2 : 1) {
      int slot = lane % 4 * 2 + i, own = __shfl_sync(all_lanes, row, 8 * pass + slot);
      FQ_EACH(r, 2) {
        float value = Tokens::slots > 1 ? sums[2 * r + i] : sums[2 * r] + sums[2 * r + 1];
        FQ_EACH(bit, 2) if (2 << bit >= Tokens::slots) value += __shfl_xor_sync(all_lanes, value, 1 << bit);
        store_result<Sh>(part.out, int64_t(own) * part.out_stride + first + 4 * r, value * factors[r], 4, launch.limit, own >= 0 && slot < Tokens::slots);
      }
    }
  }

  // The warps' sums are added in their order.
  FQ_DEVICE void finish() {
    uint32_t lane = threadIdx.x % 32, half = lane / 4 % 2, turn = warp;
    for_each_group([&](const Group &group) {
      float factors[2] = {1, 1};
      if constexpr (is_nvfp4<S>) factors[0] = factors[1] = part.outer[matrix(group, half)] * nvfp4_gain<S>;
      int row = row_of(group, lane % Sh::slots);
#pragma unroll 1
      for (int slab = group.first; slab < group.end; ++slab, place.advance()) {
        if (turn++ % finishers) continue;
        shared.added[place.stage].wait(place.phase);
        float sums[passes<Sh>][4] = {}, partial[4];
        FQ_EACH(pass, passes<Sh>) if (has_pass(row, pass)) FQ_EACH(other, Sh::warps) {
          load_run<f32, 4>(partial, stage().partials[pass][other][lane], 0);
          FQ_EACH(i, 4) sums[pass][i] += partial[i];
        }
        if constexpr (S::scale_bytes == 0) {
          shared.full[place.stage].wait(place.phase);
          FQ_EACH(r, 2) factors[r] = value_at<f32>(stage().halves[half] + Stage::codes, lane / 8 + 4 * r);
        }
        __syncwarp();
        if (lane == 0) shared.empty[place.stage].arrive();
        FQ_EACH(pass, passes<Sh>) if (has_pass(row, pass)) write(sums[pass], factors, row, pass, slab);
      }
    });
  }

  FQ_DEVICE void run() {
    if (warp < Sh::warps) multiply();
    else if (warp < Sh::warps + finishers) finish();
    else copy();
  }
};

// While the routes are unknown, this thread block's even share of the shared expert can be on its way to L2.
template <class Sh, class S> FQ_DEVICE void prefetch_shared_expert(const Part &part) {
  using Stage = ring::Stage<Sh, S>;
  int eighths = 2 * slabs_of<Sh>(part), each = (eighths + gridDim.x - 1) / gridDim.x, first = blockIdx.x * each;
  int count = max(min(min(each, eighths - first), most_ahead / Stage::codes), 0);
  prefetch_bytes(static_cast<const uint8_t *>(part.codes) + int64_t(first) * Stage::codes, count * Stage::codes);
  if constexpr (!Stage::has_square_blocks) prefetch_bytes(static_cast<const uint8_t *>(part.scales) + first * Stage::scales, count * Stage::scales);
}

// Every thread block learns all routes, and so how many each expert has.
template <class Sh> FQ_DEVICE void count_routes(Shared &shared, const Launch &launch, int warp, int experts) {
  auto note = [&](int route, int expert) {
    bool is_here = uint32_t(expert) < experts;
    shared.experts[route] = is_here ? expert : -1;
    if (is_here) atomicAdd(shared.counts + expert, 1);
  };
  if constexpr (Sh::routing == scored) {
    choose_routes<Sh, all_warps<Sh>>(launch, warp, experts, blockIdx.x == 0, note);
  } else {
#pragma unroll 1
    for (int route = threadIdx.x; route < launch.tokens * launch.top_k; route += 32 * all_warps<Sh>)
      note(route, given_expert<Sh>(launch, route, experts));
  }
}

// `First` is the shared expert's scheme, and the routed ones' is the last.
template <class Sh, class First, class... Others> struct Kernel {
  using Routed = decltype((First(), ..., Others()));

  template <class S> static FQ_DEVICE float work(const Groups<Sh> &groups, const Part &part) {
    return float(groups.of(part) * (toll + slabs_of<Sh>(part))) * sizeof(Stage<Sh, S>);
  }

  template <int Bytes> static FQ_DEVICE void run_team(Shared &shared, const Launch &launch, const Groups<Sh> &groups, int warp, Team team, Part part) {
    Block<Sh, Routed, Bytes>{shared, launch, part, groups, team, warp}.run();
  }

  // The two products get thread blocks in proportion to their work, which the routes decide.
  template <int Bytes> static FQ_DEVICE void run_team(Shared &shared, const Launch &launch, const Groups<Sh> &groups, int warp, Team all, Part dense, Part routed) {
    float own = work<First>(groups, dense), share = __fdividef(own, own + work<Routed>(groups, routed));
    int count = min(int(ceilf(share * all.count)), all.count - 1);
    bool is_dense = all.index < count;
    Team team = is_dense ? Team{all.index, count} : Team{all.index - count, all.count - count};
    if constexpr (std::is_same_v<First, Routed>) run_team<Bytes>(shared, launch, groups, warp, team, is_dense ? dense : routed);
    else if (is_dense) Block<Sh, First, Bytes>{shared, launch, dense, groups, team, warp}.run();
    else run_team<Bytes>(shared, launch, groups, warp, team, routed);
  }

  template <int Bytes, class... Parts> static FQ_DEVICE void run(void *memory, Launch launch, Norm, Part first, Parts... others) {
    static_assert(sizeof(Shared) <= ring_start && Sh::warps <= most_warps);
    Shared &shared = *static_cast<Shared *>(memory);
    int warp = uniform(threadIdx.x / 32), experts = (first, ..., others).experts;
    if constexpr (!Sh::gated) release_next_launch();
    if (int i = threadIdx.x; i < most_stages) shared.full[i].init(1), shared.added[i].init(Sh::warps), shared.empty[i].init(1), tl::fence_barrier_init();
    if (threadIdx.x == 32) shared.peaked.init(Sh::warps);
    if (uint32_t zeros[4] = {}; threadIdx.x < most_experts / 4) store<16>(shared.counts + 4 * threadIdx.x, zeros);
    __syncthreads();
    if constexpr (Sh::routing != settled) {
      if (sizeof...(others) && threadIdx.x == 32 * all_warps<Sh> - 32) prefetch_shared_expert<Sh, First>(first);
      prefetch_router<Sh>(launch);
      await_previous_launch();
    }
    count_routes<Sh>(shared, launch, warp, experts);
    __syncthreads();
    if constexpr (Sh::gated) release_next_launch();  // the routes are settled for it
    Groups<Sh> groups{shared.counts};
    groups.count(experts);
    run_team<Bytes>(shared, launch, groups, warp, {int(blockIdx.x), int(gridDim.x)}, first, others...);
  }
};
} // namespace fq::gemv::ring
