// One warp's choice of a token's experts. Needs scalars.cuh before it.
namespace fq {
enum class Scoring { softmax, sigmoid, sqrtsoftplus };

// Past the L1 cache, which may hold what was there before the previous launch wrote it.
template <class T> FQ_DEVICE T read_anew(const T *at) { return *static_cast<const volatile T *>(at); }

// Unsigned keys in the order of the scores, all above zero. NaN counts as the lowest.
FQ_DEVICE uint32_t score_key(float score) {
  uint32_t bits = __float_as_uint(score == score ? score + 0.f : -INFINITY);
  return bits ^ (uint32_t(int(bits) >> 31) | 0x80000000);
}

FQ_DEVICE float keyed_score(uint32_t key) { return __uint_as_float(key ^ (uint32_t(int(~key) >> 31) | 0x80000000)); }

// `Routing` in steps.py describes the choices. Logits and weights pass through `Rounding`.
template <int Experts, int TopK, Scoring How, int Groups, int TopGroups, int GroupTop, bool Normalized, Kind Rounding>
struct Router {
  // A lane scores every 32nd expert, and ends with every 32nd of the chosen.
  static constexpr int experts = Experts, held = (Experts + 31) / 32, top_k = TopK, kept = (TopK + 31) / 32;

  static FQ_DEVICE int expert(int i) { return 32 * i + threadIdx.x % 32; }

  // Takes the best of the warp's keys out of them. Of equal ones, the first wins.
  static FQ_DEVICE uint32_t take_best(uint32_t *keys, uint32_t &first) {
    uint32_t best = first = 0;
    FQ_EACH(i, held) best = max(best, keys[i]);
    best = __reduce_max_sync(0xffffffff, best);
    FQ_EACH(i, held) first = max(first, keys[i] == best ? ~uint32_t(expert(i)) : 0u);
    first = ~__reduce_max_sync(0xffffffff, first);
    FQ_EACH(i, held) keys[i] = expert(i) == first ? 0 : keys[i];
    return best;
  }

  // Of one key from each lane.
  static FQ_DEVICE float sum_of_best_two(uint32_t key) {
    uint32_t best = __reduce_max_sync(0xffffffff, key), holders = __ballot_sync(0xffffffff, key == best);
    uint32_t second = __reduce_max_sync(0xffffffff, key == best ? 0 : key);
    return keyed_score(best) + keyed_score(holders & holders - 1 ? best : second);
  }

  static FQ_DEVICE void keep_best_groups(uint32_t *keys) {
    constexpr int size = Experts / Groups;
    uint32_t totals[Groups];
    auto is_in = [](int group, int i) { return size % 32 ? uint32_t(expert(i)) / size == group : 32 * i / size == group; };
    FQ_EACH(group, Groups) {
      uint32_t own[held], first;
      FQ_EACH(i, held) own[i] = is_in(group, i) ? keys[i] : 0;
      float total = 0;
      if constexpr (size == 32 && GroupTop == 2) total = sum_of_best_two(keys[group]);
      else FQ_EACH(top, GroupTop) total += keyed_score(take_best(own, first));
      totals[group] = score_key(total);
    }
    FQ_EACH(group, Groups) {
      int rank = 0;
      FQ_EACH(other, Groups) rank += other < group ? totals[other] >= totals[group] : totals[other] > totals[group];
      FQ_EACH(i, held) if (rank >= TopGroups && is_in(group, i)) keys[i] = score_key(-INFINITY);
    }
  }

  // Any number of the experts, whose `logits` are all of the token's.
  template <int N> static FQ_DEVICE void score(float *scores, const float *logits) {
    if constexpr (How == Scoring::softmax) {
      uint32_t best = 0;
      FQ_EACH(i, held) best = max(best, score_key(logits[i]));
      float peak = keyed_score(__reduce_max_sync(0xffffffff, best)), total = 0;
      FQ_EACH(i, held) total += expf(logits[i] - peak);
      total = sum_of_lanes(total);
      FQ_EACH(i, N) scores[i] = expf(scores[i] - peak) / total;
    } else if constexpr (How == Scoring::sigmoid) {
      FQ_EACH(i, N) scores[i] = 1 / (1 + expf(-scores[i]));
    } else {
      FQ_EACH(i, N) {
        float softplus = rounded_to<Rounding>(scores[i] > 20 ? scores[i] : log1pf(expf(scores[i])));
        scores[i] = rounded_to<Rounding>(sqrtf(softplus));
      }
    }
  }

  // With each expert's number in its key's last bits, a place takes one reduction. Fails if those bits had a say.
  static FQ_DEVICE bool rank_quickly(uint32_t *chosen, const uint32_t *keys, bool are_rounded) {
    constexpr uint32_t last_bits = Experts <= 64 ? 63 : Experts <= 256 ? 255 : Experts <= 1024 ? 1023 : ~0u;
    uint32_t numbered[held], best = 0, least_gap = ~0u;
    FQ_EACH(i, held) numbered[i] = keys[i] ? keys[i] & ~last_bits | last_bits - expert(i) : 0;
    FQ_EACH(rank, TopK + (TopK < Experts)) {
      uint32_t below = 0, before = best;  // those at or above `best` wrap around to small numbers
      FQ_EACH(i, held) below = max(below, numbered[i] - best);
      best += __reduce_max_sync(0xffffffff, below);
      least_gap = min(least_gap, best ^ before);
      if (rank < TopK && threadIdx.x % 32 == rank % 32) chosen[rank / 32 % kept] = ~best & last_bits;
    }
    return least_gap > last_bits || are_rounded && Experts <= 1024;
  }

  float logits[held];
  uint32_t chosen[kept] = {};

  // `bias` may be null.
  FQ_DEVICE void choose(const float *all_logits, const float *bias) {
    float scores[held], offsets[held];
    uint32_t keys[held];
    FQ_EACH(i, held) {
      scores[i] = logits[i] = expert(i) < Experts ? rounded_to<Rounding>(read_anew(all_logits + expert(i))) : -INFINITY;
      offsets[i] = bias && expert(i) < Experts ? bias[expert(i)] : 0;
    }
    bool by_logits = How == Scoring::softmax && !bias && (GroupTop == 1 || TopGroups == Groups);  // it keeps their order
    if (!by_logits) score<held>(scores, logits);
    FQ_EACH(i, held) keys[i] = expert(i) < Experts ? score_key(scores[i] + offsets[i]) : 0;
    if constexpr (TopGroups < Groups) keep_best_groups(keys);
    if (__builtin_expect(rank_quickly(chosen, keys, by_logits && Rounding != f32), 1)) return;
#pragma unroll 1
    for (int rank = 0; rank < TopK; ++rank) {
      uint32_t first;
      take_best(keys, first);
      FQ_EACH(i, kept) chosen[i] = expert(i) == rank ? first : chosen[i];
    }
  }

  // Indices count from `first`. A route to none of the `count` experts from there on gets that count, and no weight.
  FQ_DEVICE void store(int64_t *indices, float *weights, float factor, int first = 0, uint32_t count = Experts) const {
    float scores[kept], total = 0;
    FQ_EACH(i, kept) FQ_EACH(j, held) {
      float logit = __shfl_sync(0xffffffff, logits[j], chosen[i] % 32, 32);
      if (j == 0 || chosen[i] / 32 == j) scores[i] = logit;
    }
    score<kept>(scores, logits);
    FQ_EACH(i, kept) total += expert(i) < TopK ? scores[i] : 0;
    if constexpr (Normalized) total = sum_of_lanes(total) + 1e-20f;
    FQ_EACH(i, kept) if (expert(i) < TopK) {
      uint32_t index = min(chosen[i] - first, count);
      indices[expert(i)] = index;
      weights[expert(i)] = index < count ? rounded_to<Rounding>((Normalized ? scores[i] / total : scores[i]) * factor) : 0;
    }
  }
};

template <class R> FQ_DEVICE void route(const float *logits, const float *bias, int64_t *indices, float *weights, float factor, int first, int count) {
  R router;
  router.choose(logits, bias);
  router.store(indices, weights, factor, first, count);
}
} // namespace fq
