// Attention and the indexer's scores, over rows that are gathered from pages. Needs decode.cuh and rows.cuh before it.
namespace fq {
// `Keys`, for one query. With no `most_chosen` it sees a window, and nothing if that is 0.
struct Keys {
  const uint8_t *rows;
  const int *pages, *chosen;
  int most_chosen, stride, window, seq_len;

  FQ_DEVICE int visible() const { return seq_len / stride; }
  FQ_DEVICE int count() const { return min(visible(), most_chosen ? most_chosen : window); }

  // The row of one head for the query's key number `index`, or null if it has none.
  template <class R> FQ_DEVICE const uint8_t *row(int index, int heads, int head) const {
    if (index >= count()) return nullptr;
    int number = most_chosen ? chosen[index] : visible() - count() + index, token = (number + 1) * stride - 1;
    if (number < 0 || number >= visible()) return nullptr;
    int64_t slot = int64_t(pages[token / 64]) * ((63 + stride) / stride) + token % 64 / stride;
    return rows + (slot * heads + head) * R::bytes;
  }
};

FQ_DEVICE Keys keys_of(const uint8_t *rows, const int *pages, const int *chosen, int most_chosen, int stride, int window, int seq_len) {
  return {rows, pages, chosen, most_chosen, stride, window, seq_len};
}

// How many of `total` keys each split has: whole tiles.
FQ_DEVICE int split_size(int total, int tile, int splits) {
  return max(((total + tile - 1) / tile + max(splits, 1) - 1) / max(splits, 1), 1) * tile;
}

// These two start rows on their way to L2 while the kernels ahead still run, which write neither lengths nor tables.
// A split's first 64 rows. Keys that are still to be chosen have only their table prefetched.
template <class R> FQ_DEVICE void prefetch_keys(Keys first, Keys second, int key_heads, int key_head, int splits) {
  int size = split_size(first.count() + second.count(), 32, splits), index = blockIdx.y * size + threadIdx.x / 4, later = index - first.count();
  if (threadIdx.x / 4 >= size) return;
  if (second.most_chosen && later >= 0) {
    if (threadIdx.x * 32 * 64 < second.seq_len) prefetch(second.pages + threadIdx.x * 32);
    return;
  }
  const uint8_t *row = later < 0 ? first.row<R>(index, key_heads, key_head) : second.row<R>(later, key_heads, key_head);
  for (int at = threadIdx.x % 4 * 128; row && at < R::bytes + 112; at += 512) prefetch(row + min(at, R::bytes - 1));
}

// Each thread's own key of the indexer.
template <class R> FQ_DEVICE void prefetch_row(Keys keys, int threads) {
  if (const uint8_t *row = keys.row<R>(blockIdx.y * threads + threadIdx.x, 1, 0)) prefetch(row), prefetch(row + R::bytes - 1);
}

// A page's `count` rows as 16-bit values, by 256 threads.
template <class R> FQ_DEVICE void decode_page(const uint8_t *rows, int page, int count, void *out, int place) {
  constexpr int chunks = R::width / 8, depth = 6;
  rows += int64_t(page) * count * R::bytes;
  for (int first = threadIdx.x; first < count * chunks; first += 256 * depth) {
    uint32_t words[depth][4];
    FQ_EACH(d, depth) {
      int chunk = first + 256 * d;
      R::fetch(words[d], chunk < count * chunks ? rows + chunk / chunks * R::bytes : nullptr, chunk % chunks * 8);
    }
    FQ_EACH(d, depth) {
      int chunk = first + 256 * d;
      R::decode(words[d], chunk % chunks * 8);
      if (chunk < count * chunks) store<16>(static_cast<uint4 *>(out) + int64_t(place) * count * chunks + chunk, words[d]);
    }
  }
}

// `Slabs` × 16 query heads against one split of their keys, 32 at a time, on eight warps. The next 32 wait in registers,
// where FP8 rows are decoded. With no `splits` it writes 16-bit results to `out`, and else what `attend` does.
template <class R, Kind Sink, int Key, int From, int Value, int Slabs>
FQ_DEVICE void attend_to_keys(void *shared, const void *queries, int heads, Keys first, Keys second, int key_heads,
                              int key_head, float scale, const void *sinks, bool with_sinks, void *out, float *results,
                              float *log_sums, int splits) {
  constexpr Kind K = R::kind;
  constexpr int tile = 32, line = tile + 8, own_tiles = (Value + 63) / 64, parts = 4 / Slabs, steps = (Key + 15) / 16;
  constexpr int cached_row = padded_row<R::width>, depth = (cached_row - 8 + 63) / 64;
  constexpr float lowest = -1e30f, log2_e = 1.4426950408889634f;
  const uint8_t **rows = static_cast<const uint8_t **>(shared);
  float *scores = reinterpret_cast<float *>(rows + 256), *factors = scores + 64 * line;
  uint16_t *weights = reinterpret_cast<uint16_t *>(factors + 64), *q = weights + 16 * Slabs * line;
  uint16_t *cached = q + 16 * Slabs * padded_row<Key>;
  int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, split = blockIdx.y, head = thread / 4;

  int total = first.count() + second.count(), size = split_size(total, tile, splits);
  int begin = split * size, end = min(begin + size, total);
  if (split > 0 && begin >= end) {
    if (thread < heads) log_sums[thread * splits] = -INFINITY;
    return;
  }
  // Four threads share a head's softmax. Its sink starts the first split's.
  bool has_sink = with_sinks && split == 0 && head < heads;
  float row_max = has_sink ? fmaxf(value_at<Sink>(sinks, head) * log2_e, lowest) : lowest, row_sum = has_sink && thread % 4 == 0;
  float totals[Slabs][own_tiles][4] = {};
  copy_rows<16 * Slabs, Key>(q, queries, 1, 0, heads);

  for (int run = begin; run < end; run += 256) {
    int index = run + thread, later = index - first.count(), count = min(end - run, 256);
    rows[thread] = index >= end ? nullptr : later < 0 ? first.row<R>(index, key_heads, key_head) : second.row<R>(later, key_heads, key_head);
    __syncthreads();
    uint32_t staged[depth][4];
    FQ_EACH(d, depth) R::fetch(staged[d], rows[thread / 8], d * 64 + thread % 8 * 8);

    for (int at = 0; at < count; at += tile) {
      FQ_EACH(d, depth) {
        int column = d * 64 + thread % 8 * 8;
        R::decode(staged[d], column);
        if (column < cached_row - 8) store<16>(cached + thread / 8 * cached_row + column, staged[d]);
      }
      if (at + tile < count) FQ_EACH(d, depth) R::fetch(staged[d], rows[at + tile + thread / 8], d * 64 + thread % 8 * 8);
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncthreads();

      // A warp scores 16 heads by 16 keys, over its part of their width.
      int part = warp / (2 * Slabs), top = warp / 2 % Slabs * 16, left = warp % 2 * 16;
      float partial[2][4] = {};
      FQ_EACH(i, (steps + parts - 1) / parts) {
        int column = (i * parts + part) * 16;
        if (column >= Key) continue;
        uint32_t a[4], b[4];
        load_matrices<false, 4>(a, q + (top + lane % 16) * padded_row<Key> + column + lane / 16 * 8);
        load_matrices<false, 4>(b, cached + (left + lane / 16 * 8 + lane % 8) * cached_row + column + lane / 8 % 2 * 8);
        FQ_EACH(j, 2) multiply<K>(partial[j], a, b[2 * j], b[2 * j + 1]);
      }
      FQ_EACH(j, 2) FQ_EACH(r, 2)
      store_run<f32, 2>(scores, (part * 16 * Slabs + top + lane / 4 + r * 8) * line + left + j * 8 + lane % 4 * 2, partial[j] + 2 * r);
      __syncthreads();

      if (head < 16 * Slabs) {
        float own[8] = {}, new_max = row_max;
        FQ_EACH(p, parts) {
          float run_of_scores[8];
          load_run<f32, 8>(run_of_scores, scores, (p * 16 * Slabs + head) * line + thread % 4 * 8);
          FQ_EACH(i, 8) own[i] += run_of_scores[i];
        }
        FQ_EACH(i, 8) new_max = fmaxf(new_max, own[i] = rows[at + thread % 4 * 8 + i] ? own[i] * (scale * log2_e) : -INFINITY);
        FQ_EACH(bit, 2) new_max = fmaxf(new_max, __shfl_xor_sync(0xffffffff, new_max, 1 << bit));
        float rescale = exp2f(row_max - new_max);
        row_max = new_max, row_sum *= rescale;
        FQ_EACH(i, 8) row_sum += own[i] = exp2f(own[i] - new_max);
        store_run<K, 8>(weights, head * line + thread % 4 * 8, own);
        if (thread % 4 == 0) factors[head] = rescale;
      }
      __syncthreads();

      // A warp sums its own columns of the values, for all heads.
      uint32_t a[Slabs][2][4];
      FQ_EACH(g, Slabs) FQ_EACH(r, 2) {
        load_matrices<false, 4>(a[g][r], weights + (g * 16 + lane % 16) * line + r * 16 + lane / 16 * 8);
        float rescale = factors[g * 16 + lane / 4 + r * 8];
        FQ_EACH(j, own_tiles) totals[g][j][2 * r] *= rescale, totals[g][j][2 * r + 1] *= rescale;
      }
      FQ_EACH(j, own_tiles) {
        if ((j * 8 + warp) * 8 >= Value) continue;
        uint32_t b[4];
        load_matrices<true, 4>(b, cached + lane * cached_row + From + (j * 8 + warp) * 8);
        FQ_EACH(g, Slabs) FQ_EACH(i, 2) multiply<K>(totals[g][j], a[g][i], b[2 * i], b[2 * i + 1]);
      }
      __syncthreads();
    }
  }

  asm volatile("cp.async.wait_all;" ::: "memory"); // if there was no key
  row_sum = sum_of_lanes<2>(row_sum);
  if (thread % 4 == 0 && head < heads) {
    factors[head] = row_sum == 0 ? 0 : 1 / row_sum;
    if (splits) log_sums[head * splits] = row_sum == 0 ? lowest : row_max + log2f(row_sum);
  }
  __syncthreads();
  FQ_EACH(g, Slabs) FQ_EACH(r, 2) FQ_EACH(j, own_tiles) {
    int row = g * 16 + lane / 4 + r * 8, column = (j * 8 + warp) * 8 + lane % 4 * 2;
    if (row >= heads || column >= Value) continue;
    float pair[2] = {totals[g][j][2 * r] * factors[row], totals[g][j][2 * r + 1] * factors[row]};
    if (splits) store_run<f32, 2>(results, row * splits * Value + column, pair);
    else store_run<K, 2>(out, row * Value + column, pair);
  }
}

// A warp keeps 32 keys in registers, and scores them for `tokens` queries of one sequence, eight heads at a time. A
// lane's operands are eight neighbouring values: both sides order a product's terms alike, so it needs no ldmatrix.
template <class R, Kind W>
FQ_DEVICE void score_keys(int heads, const void *queries, const void *head_weights, const int *seq_lens, int tokens,
                          Keys keys, float *scores, int columns) {
  constexpr int depth = (R::width + 31) / 32;
  using Query = Row<R::kind, R::width, 0, 8, false>;
  int lane = threadIdx.x % 32, first = (blockIdx.y * 4 + threadIdx.x / 32) * 32, own = first + lane % 4 * 8 + lane / 4;
  for (int token = 0; token < tokens; ++token) keys.seq_len = max(keys.seq_len, seq_lens[token]);
  uint32_t held[4][depth][4];
  FQ_EACH(r, 4) {
    const uint8_t *row = keys.row<R>(first + r * 8 + lane / 4, 1, 0);
    FQ_EACH(d, depth) R::fetch(held[r][d], row, d * 32 + lane % 4 * 8);
  }
  FQ_EACH(r, 4) FQ_EACH(d, depth) R::decode(held[r][d], d * 32 + lane % 4 * 8);

  for (int token = 0; token < tokens; ++token) {
    int visible = seq_lens[token] / keys.stride;
    float sums[4] = {}, score = -INFINITY;
    if (first < visible) {
#pragma unroll 2
      for (int top = 0; top < heads; top += 8) {
        const uint16_t *query = top + lane / 4 < heads ? static_cast<const uint16_t *>(queries) + (token * heads + top + lane / 4) * R::width : nullptr;
        float products[2][4] = {};
        FQ_EACH(d, depth) {
          uint32_t b[4];
          Query::fetch(b, reinterpret_cast<const uint8_t *>(query), d * 32 + lane % 4 * 8);
          FQ_EACH(m, 2) FQ_EACH(i, 2) {
            uint32_t a[4] = {held[2 * m][d][2 * i], held[2 * m + 1][d][2 * i], held[2 * m][d][2 * i + 1], held[2 * m + 1][d][2 * i + 1]};
            multiply<R::kind>(products[m], a, b[2 * i], b[2 * i + 1]);
          }
        }
        FQ_EACH(i, 2) {
          int head = top + lane % 4 * 2 + i;
          float weight = head < heads ? value_at<W>(head_weights, token * heads + head) : 0.f;
          FQ_EACH(r, 4) sums[r] += max_nan(products[r / 2][r % 2 * 2 + i], 0.f) * weight;
        }
      }
      FQ_EACH(r, 4) {
        float sum = sum_of_lanes<2>(sums[r]);
        if (lane % 4 == r && own < visible) score = sum;
      }
    }
    if (own < columns) scores[int64_t(token) * columns + own] = score;
  }
}
} // namespace fq
