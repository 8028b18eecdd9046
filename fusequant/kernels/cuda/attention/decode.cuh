// Sixteen query heads against some pages of the cache, on eight warps. Needs fragments.cuh before it.
namespace fq {
// Rows are an odd number of 16 bytes apart, so that ldmatrix meets no bank conflict.
template <int Width> constexpr int padded_row = (Width + 15) / 16 * 16 + 8;

// Copies `Rows` rows of `Width` 16-bit values, which lie `step` rows apart. Rows outside [begin, end), and the columns
// up to a multiple of 16, get zeros.
template <int Rows, int Width> FQ_DEVICE void copy_rows(uint16_t *to, const void *from, int step, int begin, int end) {
  constexpr int chunks = padded_row<Width> / 8 - 1;
  FQ_EACH(i, (Rows * chunks + 255) / 256) {
    int at = i * 256 + threadIdx.x, row = at / chunks, column = at % chunks * 8;
    bool real = row >= begin && row < end && column < Width;
    uint32_t target = __cvta_generic_to_shared(to + row * padded_row<Width> + column);
    if (row < Rows)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target),
                   "l"(static_cast<const uint16_t *>(from) + (real ? row * step * Width + column : 0)), "r"(real ? 16 : 0));
  }
}

// Starts the first two of `pages` on their way to L2, while the kernel ahead still runs.
template <int Width> FQ_DEVICE void prefetch_pages(const void *rows, int key_heads, const int *pages, int count) {
  constexpr int lines = (Width + 63) / 64;
  for (int at = threadIdx.x; at < min(count, 128) * lines; at += 256) {
    int64_t slot = int64_t(pages[at / lines / 64]) * 64 + at / lines % 64;
    prefetch(static_cast<const uint16_t *>(rows) + slot * key_heads * Width + at % lines * 64);
  }
}

template <bool Transposed, int Count> FQ_DEVICE void load_matrices(uint32_t *w, const uint16_t *row) {
  uint32_t at = __cvta_generic_to_shared(row);
#define FQ_FOUR(kind)                                                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0,%1,%2,%3}, [%4];"                               \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(at) : "memory")
  if constexpr (Transposed) FQ_FOUR(".trans");
  else if constexpr (Count == 4) FQ_FOUR("");
  else asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(at) : "memory");
}

// Attends to the tokens [begin, count) of `pages`, the first of which is `page`. Keys are the first `Key` values of a
// row of `Width`, and values the `Value` from `From` on. Writes each head's normalized result, `stride` rows after the
// last head's, and the base-2 logarithm of its sum.
template <Kind K, int Width, int Key, int From, int Value>
FQ_DEVICE void attend(void *shared, const void *queries, int heads, const void *rows, int key_heads, const int *pages,
                      int page, int begin, int count, float scale, float *results, float *log_sums, int stride) {
  constexpr int tile = 64, own_tiles = (Value + 63) / 64, score_row = tile + 8;
  uint16_t *q = static_cast<uint16_t *>(shared), *cached = q + 16 * padded_row<Key>;
  float *scores = reinterpret_cast<float *>(cached + tile * padded_row<Width>);
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  float totals[own_tiles][4] = {}, row_max[] = {-INFINITY, -INFINITY}, row_sum[2] = {};
  if (count > 0) copy_rows<16, Key>(q, queries, 1, 0, heads);

  for (int first = 0; first < count; first += tile) {
    const uint16_t *from = static_cast<const uint16_t *>(rows) + int64_t(page) * key_heads * (tile * Width);
    copy_rows<tile, Width>(cached, from, From ? key_heads : 1, begin - first, count - first); // latents have one head
    if (first + tile < count) page = *++pages;
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();

    // Each warp scores eight rows.
    float partial[2][4] = {};
    FQ_EACH(step, (Key + 15) / 16) {
      uint32_t a[4], b[2];
      load_matrices<false, 4>(a, q + lane % 16 * padded_row<Key> + step * 16 + lane / 16 * 8);
      load_matrices<false, 2>(b, cached + (warp * 8 + lane % 8) * padded_row<Width> + step * 16 + lane / 8 % 2 * 8);
      multiply<K>(partial[step % 2], a, b[0], b[1]);
    }
    FQ_EACH(i, 4) {
      int column = warp * 8 + lane % 4 * 2 + i % 2;
      float score = (partial[0][i] + partial[1][i]) * scale;
      scores[(lane / 4 + i / 2 * 8) * score_row + column] = first + column >= begin && first + column < count ? score : -INFINITY;
    }
    __syncthreads();

    // Every warp repeats the softmax, and then sums its own columns of the values.
    uint32_t weights[tile / 4];
    FQ_EACH(r, 2) {
      float own[tile / 4], new_max = row_max[r];
      FQ_EACH(j, tile / 8)
      load<8>(reinterpret_cast<uint32_t *>(own + 2 * j), scores + (lane / 4 + r * 8) * score_row + j * 8 + lane % 4 * 2);
      FQ_EACH(j, tile / 4) new_max = fmaxf(new_max, own[j]);
      FQ_EACH(bit, 2) new_max = fmaxf(new_max, __shfl_xor_sync(0xffffffff, new_max, 1 << bit));
      float rescale = exp2f(row_max[r] - new_max);
      row_max[r] = new_max, row_sum[r] *= rescale;
      FQ_EACH(j, tile / 4) row_sum[r] += own[j] = exp2f(own[j] - new_max);
      FQ_EACH(j, tile / 8) pack<K, 2>(weights + 2 * j + r, own + 2 * j);
      FQ_EACH(j, own_tiles) totals[j][2 * r] *= rescale, totals[j][2 * r + 1] *= rescale;
    }
    FQ_EACH(half, 2) FQ_EACH(j, own_tiles) {
      if ((j * 8 + warp) * 8 >= Value) continue;
      uint32_t b[4];
      load_matrices<true, 4>(b, cached + (half * 32 + lane) * padded_row<Width> + From + (j * 8 + warp) * 8);
      FQ_EACH(i, 2) multiply<K>(totals[j], weights + 8 * half + 4 * i, b[2 * i], b[2 * i + 1]);
    }
    __syncthreads();
  }

  FQ_EACH(r, 2) {
    FQ_EACH(bit, 2) row_sum[r] += __shfl_xor_sync(0xffffffff, row_sum[r], 1 << bit);
    int head = lane / 4 + r * 8;
    if (head >= heads) continue;
    if (warp == 0 && lane % 4 == 0) log_sums[head * stride] = count > 0 ? row_max[r] + log2f(row_sum[r]) : -INFINITY;
    float inverse = 1 / row_sum[r];
    FQ_EACH(j, own_tiles) {
      int column = (j * 8 + warp) * 8 + lane % 4 * 2;
      if (count > 0 && column < Value)
        *reinterpret_cast<float2 *>(results + head * stride * Value + column) =
            make_float2(totals[j][2 * r] * inverse, totals[j][2 * r + 1] * inverse);
    }
  }
}
} // namespace fq
