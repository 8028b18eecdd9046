// Sixteen query heads against some pages of the cache, on eight warps. Needs fragments.cuh before it.
namespace fq {
// Rows are an odd number of 16 bytes apart, so that ldmatrix meets no bank conflict.
template <int Width> constexpr int padded_row = (Width + 15) / 16 * 16 + 8;

// Or rows are whole lines of 128 bytes, which copies fill faster, and each row has its 16-byte chunks in another order.
template <int Width> constexpr int swizzled_row = (Width + 63) / 64 * 64;
template <int Width> FQ_DEVICE int swizzled(int row, int chunk) { return row * swizzled_row<Width> + (chunk ^ (row & 7)) * 8; }

FQ_DEVICE void copy_chunk(uint16_t *to, const uint16_t *from, bool is_real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from), "r"(is_real ? 16 : 0));
}

// Copies `Rows` rows of `Width` 16-bit values, which lie `step` rows apart. Rows outside [begin, end), and the columns
// up to a multiple of 16, get zeros. A `skipped` row is left alone.
template <int Rows, int Width, bool Swizzled = false>
FQ_DEVICE void copy_rows(uint16_t *to, const void *from, int step, int begin, int end, int skipped = -1) {
  constexpr int chunks = padded_row<Width> / 8 - 1;
  FQ_EACH(pass, (Rows + 31) / 32) { // eight threads to a row, so that a thread's addresses differ by constants
    int row = pass * 32 + threadIdx.x / 8, left = threadIdx.x % 8 * 8;
    bool real = row >= begin && row < end;
    uint16_t *target = to + (Swizzled ? swizzled<Width>(row, left / 8) : row * padded_row<Width> + left);
    const uint16_t *source = static_cast<const uint16_t *>(from) + (real ? row * step * Width : 0) + left;
    if (row < Rows && row != skipped) FQ_EACH(i, (chunks + 7) / 8) {
      bool is_inside = Width % 64 == 0 || i * 64 + left < Width;
      if (is_inside || i * 64 + left < chunks * 8) copy_chunk(target + i * 64, is_inside ? source + i * 64 : source - left, real && is_inside);
    }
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

// `exp2f` spends three more instructions on results too small to matter here.
FQ_DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

FQ_DEVICE void commit_rows() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> FQ_DEVICE void await_rows() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// One key head's rows of the tokens [begin, end) of a sequence.
struct Sequence {
  const uint16_t *rows;
  int key_heads;
  const int *pages;
  int begin, end;
};

FQ_DEVICE Sequence sequence_of(const void *rows, int key_heads, const int *pages, int length, int window) {
  return {static_cast<const uint16_t *>(rows), key_heads, pages, max(length - window, 0), length};
}

// Keys are the first `Key` values of a row of `Width`, and values the `Value` from `From` on. The splits of a sequence
// take its tiles in turns, from the last one back, so the newest token is in the first tile of the first split.
template <Kind K, int Width, int Key, int From, int Value, int Stages> struct Attention {
  static constexpr int tile = Width > 256 ? 32 : 64, stage = tile * swizzled_row<Width>, own_tiles = (Value + 63) / 64;
  // A warp scores sixteen keys over one slice of their columns, every `slices`-th sixteen, and keeps that slice of
  // the queries in registers.
  static constexpr int slices = 128 / tile, steps = (Key + 15) / 16, own_steps = (steps + slices - 1) / slices;
  static constexpr int shared_bytes = 2 * Stages * stage + 8192;

  uint16_t *cached;
  Sequence keys;
  int top, splits, count, page;
  float totals[own_tiles][4] = {}, row_max[2] = {-INFINITY, -INFINITY}, row_sum[2] = {};

  static FQ_DEVICE int tiles_of(Sequence keys) { return (keys.end + tile - 1) / tile - keys.begin / tile; }

  FQ_DEVICE Attention(void *shared, Sequence keys, int split, int splits)
      : cached(static_cast<uint16_t *>(shared)), keys(keys), top((keys.end + tile - 1) / tile - 1 - split), splits(splits) {
    count = split < splits ? (tiles_of(keys) - split + splits - 1) / splits : 0;
    page = count > 0 ? keys.pages[top * tile / 64] : 0;
  }

  // They pass through the one stage that `start` leaves free.
  FQ_DEVICE uint16_t *queries() { return cached + (Stages - 1) * stage; }
  FQ_DEVICE int first_of(int turn) { return (top - turn * splits) * tile; }
  FQ_DEVICE const uint16_t *row_at(int page, int token) { return keys.rows + (int64_t(page) * 64 + token % 64) * keys.key_heads * Width; }

  // Starts the tiles of these turns on their way to L2.
  FQ_DEVICE void prefetch_turns(int begin, int end) {
    constexpr int lines = (Width + 63) / 64;
#pragma unroll 1
    for (int at = begin * tile * lines + threadIdx.x; at < min(end, count) * tile * lines; at += 256) {
      int token = first_of(at / (tile * lines)) + at / lines % tile;
      if (token < keys.end) prefetch(row_at(keys.pages[token / 64], token) + at % lines * 64);
    }
  }

  FQ_DEVICE void fetch(int turn, int skipped = -1) {
    if (turn < count) {
      int first = first_of(turn), step = From ? keys.key_heads : 1; // latents have one head
      copy_rows<tile, Width, true>(cached + turn % Stages * stage, row_at(page, first), step, keys.begin - first, keys.end - first, skipped);
      if (turn + 1 < count) page = keys.pages[first_of(turn + 1) / 64];
    }
    commit_rows();
  }

  FQ_DEVICE void start(int skipped = -1) { FQ_EACH(turn, Stages - 1) fetch(turn, turn ? -1 : skipped); }

  // After `start`, and a barrier behind the queries' writes.
  FQ_DEVICE void run(int heads, float scale) {
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slice = warp % slices, left = warp / slices * 16;
    float2 *scores = reinterpret_cast<float2 *>(cached + Stages * stage) + lane; // [slice, eight keys, eight heads]
    uint32_t q[own_steps][4];
    FQ_EACH(i, own_steps) {
      int column = min(i * slices + slice, steps - 1) * 16;
      load_matrices<false, 4>(q[i], queries() + lane % 16 * padded_row<Key> + column + lane / 16 * 8);
    }
    for (int turn = 0; turn < count; ++turn) {
      await_rows<Stages - 2>();
      __syncthreads();
      fetch(turn + Stages - 1);
      const uint16_t *rows = cached + turn % Stages * stage;

      float partial[2][4] = {};
      FQ_EACH(i, own_steps) {
        if (steps % slices && i * slices + slice >= steps) continue;
        uint32_t b[4];
        int chunk = (i * slices % 4 + slice) * 2 + lane / 8 % 2;
        load_matrices<false, 4>(b, rows + swizzled<Width>(left + lane / 16 * 8 + lane % 8, chunk) + i * slices / 4 * 64);
        FQ_EACH(j, 2) multiply<K>(partial[j], q[i], b[2 * j], b[2 * j + 1]);
      }
      FQ_EACH(j, 2) FQ_EACH(r, 2) {
        int token = first_of(turn) + left + j * 8 + lane % 4 * 2;
        auto score = [&](int i) { return token + i >= keys.begin && token + i < keys.end ? partial[j][2 * r + i] * scale : -INFINITY; };
        scores[((slice * (tile / 8) + left / 8 + j) * 2 + r) * 32] = make_float2(score(0), score(1));
      }
      __syncthreads();

      // Every warp repeats the softmax, and then sums its own columns of the values.
      uint32_t weights[tile / 4] = {};
      FQ_EACH(r, 2) {
        if (r * 8 >= heads) continue;
        float own[tile / 4], new_max = row_max[r];
        FQ_EACH(j, tile / 8) FQ_EACH(s, slices) {
          float2 part = scores[((s * (tile / 8) + j) * 2 + r) * 32];
          own[2 * j] = s ? own[2 * j] + part.x : part.x, own[2 * j + 1] = s ? own[2 * j + 1] + part.y : part.y;
        }
        FQ_EACH(j, tile / 4) new_max = fmaxf(new_max, own[j]);
        FQ_EACH(bit, 2) new_max = fmaxf(new_max, __shfl_xor_sync(0xffffffff, new_max, 1 << bit));
        float rescale = power_of_two(row_max[r] - new_max);
        row_max[r] = new_max, row_sum[r] *= rescale;
        FQ_EACH(j, tile / 4) row_sum[r] += own[j] = power_of_two(own[j] - new_max);
        FQ_EACH(j, tile / 8) pack<K, 2>(weights + 2 * j + r, own + 2 * j);
        FQ_EACH(j, own_tiles) totals[j][2 * r] *= rescale, totals[j][2 * r + 1] *= rescale;
      }
      FQ_EACH(half, tile / 32) FQ_EACH(j, own_tiles) {
        if (Value % 64 && (j * 8 + warp) * 8 >= Value) continue;
        uint32_t b[4];
        load_matrices<true, 4>(b, rows + swizzled<Width>(half * 32 + lane, From / 8 + warp) + j * 64);
        FQ_EACH(i, 2) multiply<K>(totals[j], weights + 8 * half + 4 * i, b[2 * i], b[2 * i + 1]);
      }
    }
    FQ_EACH(r, 2) FQ_EACH(bit, 2) row_sum[r] += __shfl_xor_sync(0xffffffff, row_sum[r], 1 << bit);
  }

  // Each head's normalized result, `stride` rows after the last head's.
  template <Kind Out> FQ_DEVICE void write(void *results, int heads, int stride) {
    FQ_EACH(r, 2) FQ_EACH(j, own_tiles) {
      int head = threadIdx.x % 32 / 4 + r * 8, column = (j * 8 + threadIdx.x / 32) * 8 + threadIdx.x % 4 * 2;
      float inverse = 1 / row_sum[r], pair[] = {totals[j][2 * r] * inverse, totals[j][2 * r + 1] * inverse};
      uint32_t words[2];
      pack<Out, 2>(words, pair);
      constexpr int bytes = Out == f32 ? 4 : 2;
      if (head < heads && column < Value) store<2 * bytes>(static_cast<uint8_t *>(results) + (head * stride * Value + column) * bytes, words);
    }
  }
};

// The back ends for chips before Hopper have no dependent launch.
FQ_DEVICE void await_the_kernel_ahead() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// One of `splits` partial results, and the base-2 logarithm of its sum. A split that has no tile gives only minus
// infinity. Past 64 splits, merging one costs more than attending to a second tile. A lone split writes to `out`.
template <Kind K, int Width, int Key, int From, int Value, int Stages>
FQ_DEVICE void attend(void *shared, const void *queries, int heads, Sequence keys, int split, int splits, float scale,
                      float *results, float *log_sums, void *out) {
  using Block = Attention<K, Width, Key, From, Value, Stages>;
  Block block(shared, keys, split, min(splits, max(64, Block::tiles_of(keys) / 2)));
  block.prefetch_turns(0, Stages);
  await_the_kernel_ahead();
  if (block.count > 0) {
    copy_rows<16, Key>(block.queries(), queries, 1, 0, heads);
    commit_rows();
    block.start();
    await_rows<Stages - 1>();
    __syncthreads();
    block.run(heads, scale);
    if (splits == 1) return block.template write<K>(out, heads, 1);
    block.template write<f32>(results, heads, splits);
  }
  FQ_EACH(r, 2) {
    int head = threadIdx.x / 4 + r * 8;
    if (threadIdx.x < 32 && threadIdx.x % 4 == 0 && head < heads) log_sums[head * splits] = block.row_max[r] + log2f(block.row_sum[r]);
  }
}
} // namespace fq
