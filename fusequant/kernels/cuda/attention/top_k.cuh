// Radix selection among one segment of a row's scores, on 512 threads. Needs registers.cuh before it.
namespace fq {
constexpr int select_threads = 512, select_warps = select_threads / 32;

// The sum of the earlier threads' values, and of all in `total`. A barrier must come before the next call.
FQ_DEVICE uint32_t sum_before(uint32_t value, uint32_t &total, uint32_t *by_warp) {
  uint32_t sum = value, sums[select_warps];
  FQ_EACH(bit, 5) {
    uint32_t other = __shfl_up_sync(0xffffffff, sum, 1 << bit, 32);
    if (threadIdx.x % 32 >= 1 << bit) sum += other;
  }
  if (threadIdx.x % 32 == 31) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  load<4 * select_warps>(sums, by_warp);
  total = 0;
  FQ_EACH(warp, select_warps) total += sums[warp], sum += warp < threadIdx.x / 32 ? sums[warp] : 0;
  return sum - value;
}

// Writes the best `wanted`, at most 4,096, of `count` scores in their own order, with their columns: from `columns` if there are any,
// and else counted from `first`. `shared` has 4,128 words, and one for each score, up to a multiple of 4,096.
FQ_DEVICE void select_best(uint32_t *shared, const float *scores, const int *columns, bool with_columns, int first,
                           int count, int wanted, float *best, int *chosen) {
  // Most scores share their first byte with many others, and a warp's atomics on one word take turns. So each byte has
  // 16 bins, from the largest byte down.
  uint32_t *bins = shared, *by_warp = bins + 4096, *found = by_warp + select_warps, *keys = shared + 4128, zeros[8] = {};
  int thread = threadIdx.x;
  store<32>(bins + thread * 8, zeros);
  // Keys order as their scores do, both zeros are one, and what can't win is 0.
#pragma unroll 2
  for (int top = thread; top < count + thread; top += 8 * select_threads) {
    float own[8];
    FQ_EACH(j, 8) own[j] = top + j * select_threads < count ? scores[top + j * select_threads] : -INFINITY;
    FQ_EACH(j, 8) {
      int bits = __float_as_uint(own[j] + 0.f);
      keys[top + j * select_threads] = own[j] > -INFINITY ? bits ^ (bits >> 31 | 0x80000000) : 0;
    }
  }
  __syncthreads();

  // A byte at a time: the least key that wins, and how many of those do. It ends once a whole bin wins.
  uint32_t least = 0, ties = wanted, total;
#pragma unroll 1
  for (int shift = 24; shift >= 0 && ties; shift -= 8) {
    uint32_t lowest = max(least, 1u), span = (least | (256u << shift) - 1) - lowest, own[8], sum = 0;
    for (int top = thread * 4; top < count; top += 8 * select_threads) {
      FQ_EACH(j, 2) load<16>(own + 4 * j, keys + top + j * 4 * select_threads);
      FQ_EACH(j, 8) if (own[j] - lowest <= span) atomicAdd(bins + (~own[j] >> shift & 255) * 16 + thread % 16, 1u);
    }
    __syncthreads();
    load<32>(own, bins + thread * 8), store<32>(bins + thread * 8, zeros);
    FQ_EACH(j, 8) sum += own[j];
    uint32_t whole = sum + __shfl_xor_sync(0xffffffff, sum, 1, 32), above = sum_before(sum, total, by_warp);
    if (total <= ties) { // so few can win that all do
      least = ties = 0;
      __syncthreads();
      break;
    }
    if (thread % 2 == 0 && above < ties && ties <= above + whole) {
      uint32_t key = least | uint32_t(255 - thread / 2) << shift;
      bool is_all = ties == above + whole;
      found[0] = is_all ? max(key, 1u) - 1 : key, found[1] = is_all ? 0 : ties - above;
    }
    __syncthreads();
    least = found[0], ties = found[1];
  }

  // A thread takes a run of fours, whose odd length avoids bank conflicts. It marks them in bits, so 30,720 keys are the most.
  int run = ((count + 4 * select_threads - 1) / (4 * select_threads) | 1) * 4, begin = thread * run;
  uint64_t wins = 0, equals = 0;
  for (int i = min(run, (count - begin + 3) / 4 * 4) - 4; i >= 0; i -= 4) {
    uint32_t own[4], above = 0, same = 0;
    load<16>(own, keys + begin + i);
    FQ_EACH(j, 4) above |= (own[j] > least) << j, same |= (own[j] == least) << j;
    wins = wins << 4 | above, equals = equals << 4 | same;
  }
  equals = ties ? equals : 0;
  uint32_t before = sum_before(__popcll(wins) | __popcll(equals) << 16, total, by_warp), tied = before >> 16;
  // The winners' places go where the bins were, so that they leave in whole lines.
  uint32_t *places = bins + (before & 0xffff) + min(tied, ties);
  for (; equals && tied < ties; ++tied, equals &= equals - 1) wins |= equals & -equals;
  for (; wins; wins &= wins - 1) *places++ = begin + __ffsll(wins) - 1;
  __syncthreads();
#pragma unroll 4
  for (int i = thread; i < wanted; i += select_threads) {
    bool is_real = i < (total & 0xffff) + ties;
    int place = is_real ? bins[i] : 0;
    uint32_t key = keys[place];
    int column = with_columns ? columns[place] : first + place;
    best[i] = is_real ? __uint_as_float(key >> 31 ? key ^ 0x80000000 : ~key) : -INFINITY, chosen[i] = is_real ? column : -1;
  }
}
} // namespace fq
