// From logits to tokens, with no sort and no atomics. Needs scalars.cuh before it.
namespace fq {
// As `Settings`. Each has a neutral value when it is left out, and a negative `top_p` stands for none.
enum Setting { penalty, temperature, top_k, top_p, min_p };

// Keys are in their scores' order, with NaN highest. None is zero.
FQ_DEVICE uint32_t key_of(float score) {
  uint32_t bits = __float_as_uint(score + 0.f);
  return score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
FQ_DEVICE float score_of(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

struct Larger {
  template <class V> FQ_DEVICE V operator()(V a, V b) const { return a > b ? a : b; }
};
struct Sum {
  template <class V> FQ_DEVICE V operator()(V a, V b) const { return a + b; }
};

template <class How, class V> FQ_DEVICE V over_warp(V value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(V) == 4) return How()(1, 1) == 2 ? __reduce_add_sync(~0u, value) : __reduce_max_sync(~0u, value);
#endif
  FQ_EACH(bit, 5) value = How()(value, __shfl_xor_sync(~0u, value, 1 << bit, 32));
  return value;
}

// A warp turns a group of 128 logits into keys, and keeps their largest. A lane's four keys lie side by side.
template <Kind K>
FQ_DEVICE void rank_logits(const void *logits, const uint8_t *seen, bool penalizes, const float *settings, int count,
                           uint32_t *keys, uint32_t *peaks) {
  int group = blockIdx.y * 8 + threadIdx.x / 32;
  if (group * 128 >= count) return;
  uint32_t own[4], peak = 0;
  FQ_EACH(i, 4) {
    int id = group * 128 + i * 32 + threadIdx.x % 32, real = min(id, count - 1);
    float score = value_at<K>(logits, real);
    if (penalizes && seen[real]) score = score < 0 ? score * settings[penalty] : score / settings[penalty];
    own[i] = id < count ? key_of(score / settings[temperature]) : 0;
    peak = max(peak, own[i]);
  }
  store<16>(keys + group * 128 + threadIdx.x % 32 * 4, own);
  peak = over_warp<Larger>(peak);
  if (threadIdx.x % 32 == 0) peaks[group] = peak;
}

// One row's keys, for a block of `Warps` warps.
template <int Warps> struct Ranking {
  const uint32_t *keys, *peaks;
  int groups;
  uint64_t *shared;
  int turn = 0;

  // Two buffers in turn need one barrier.
  template <class How, class V> FQ_DEVICE V over_block(V value) {
    uint64_t *by_warp = shared + turn++ % 2 * 32;
    value = over_warp<How>(value);
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return over_warp<How>(threadIdx.x % 32 < Warps ? V(by_warp[threadIdx.x % 32]) : V(0));
  }

  // Gives `visit` each key from `least` on, with its id, and reads only the groups that have any.
  template <class Visit> FQ_DEVICE void each(uint32_t least, Visit visit) {
    for (int first = threadIdx.x / 32, lane = threadIdx.x % 32; first < groups; first += 32 * Warps) {
      bool has_any = first + lane * Warps < groups && peaks[first + lane * Warps] >= least;
      for (uint32_t left = over_warp<Sum>(uint32_t(has_any) << lane); left; left &= left - 1) {
        int at = (first + (int(__float_as_uint(float(left & -left)) >> 23) - 127) * Warps) * 128;
        uint32_t own[4];
        load<16>(own, keys + at + lane * 4);
        FQ_EACH(i, 4) if (own[i] >= least) visit(own[i], at + i * 32 + lane);
      }
    }
  }

  // A key in [low, high] that the same keys reach as reach the `k`-th largest. `count` is of this thread's.
  template <class Count> FQ_DEVICE uint32_t bisect(uint32_t low, uint32_t high, int k, Count count) {
    while (low < high) {
      uint32_t middle = high - (high - low) / 2, found = over_block<Sum>(uint32_t(count(middle)));
      if (found == k) return middle;
      if (found > k) low = middle;
      else high = middle - 1;
    }
    return low;
  }
};

// The token with the largest weight over its noise, as in `torch.multinomial`, among those that the settings allow.
// Top-p allows a token if less than its mass lies ahead. So if the winner fails, the race is run again among those ahead.
// Unless it `samples`, the first of the likeliest. Gives -1 where the scores are no distribution.
template <int Warps>
FQ_DEVICE int choose_token(uint64_t *shared, const uint32_t *keys, const uint32_t *peaks, int groups, const float *noise,
                           bool samples, const float *settings, int k) {
  Ranking<Warps> row{keys, peaks, groups, shared};
  uint32_t own = 0, least = 1;
  for (int group = threadIdx.x; group < groups; group += 32 * Warps) own = max(own, peaks[group]);
  uint32_t top = row.template over_block<Larger>(own);
  if (!samples) {
    uint32_t first = 0;
    row.each(top, [&](uint32_t, int id) { first = max(first, ~uint32_t(id)); });
    return ~row.template over_block<Larger>(first);
  }
  if (!(fabsf(score_of(top)) < INFINITY)) return -1;
  if (k) {
    least = row.bisect(least, top, k, [&](uint32_t key) { return own >= key; }); // a bound, which skips most groups
    least = row.bisect(least, top, k, [&](uint32_t key) {
      int count = 0;
      row.each(key, [&](uint32_t, int) { ++count; });
      return count;
    });
  }
  float least_weight = settings[min_p], most_ahead = 0;
  for (int winner = -1;;) {
    float mass = 0;
    uint64_t best = 0;
    row.each(least, [&](uint32_t key, int id) {
      if (key == least && id <= winner) return; // as in transformers' sort, the higher of two ids is ahead
      float weight = expf(score_of(key) - score_of(top)), pace = weight / noise[id];
      mass += weight;
      if (weight >= least_weight) best = Larger()(best, uint64_t(__float_as_uint(pace)) << 32 | ~uint32_t(id));
    });
    mass = row.template over_block<Sum>(uint64_t(mass * 0x1p40f));
    if (winner < 0) most_ahead = settings[top_p] * mass;
    else if (mass < most_ahead || mass == 0) return winner;
    winner = ~uint32_t(row.template over_block<Larger>(best));
    if (most_ahead < 0 || winner < 0) return winner;
    least = keys[winner / 128 * 128 + winner % 32 * 4 + winner % 128 / 32];
  }
}
} // namespace fq
