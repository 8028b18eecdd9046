// Two heads of one token, on a cluster of eight blocks. Each has 64 of a latent's 512 columns and 8 of the 64 rotated
// ones, of the cache and of `kv_b_proj` alike. So they exchange only partial scores, and the partial results.
// A warp takes 32 keys at a time, and talks only to the warps of its own number. A `Ninth` warp has no keys.
// Needs decoding.cuh, decode.cuh, scalars.cuh, absorb.cuh and cluster.cuh before it.
namespace fq {
template <Kind K, bool Ninth> struct LatentStep {
  static constexpr int width = 576;
  struct Shared {
    uint16_t latents[8][32 * 64], rotated[8][32 * 8];
    float scores[8][2][8 * 64], results[8 * 32]; // inboxes, with a value or two from each lane of each block
    float absorbed[8][80], totals[8][2][64], row_max[8][2], row_sum[8][2];
    uint16_t mixed[2][64];
    uint64_t barriers[8 * 2 + 1];
  };
  static_assert(sizeof(Shared) <= 77 * 1024, "whole_step.py allots less");

  // By value, or the compiler would index an array in local memory.
  static FQ_DEVICE float one_of(int index, float a, float b, float c, float d) { return index & 2 ? index & 1 ? d : c : index & 1 ? b : a; }
  static FQ_DEVICE Shared &of(void *shared) { return *static_cast<Shared *>(shared); }
  // The warps take the groups of keys in turns, from the last one back.
  static FQ_DEVICE int first_of(Sequence keys, int turn) {
    return Ninth && threadIdx.x >= 256 ? -1 : (keys.end - 1 & ~31) - int(threadIdx.x & ~31) - 256 * turn;
  }

  // Lane i has the sequence's page i.
  static FQ_DEVICE const uint16_t *row_of(Sequence keys, int pages, uint32_t token) {
    return keys.rows + uint64_t(__shfl_sync(0xffffffff, pages, token / 64 % 32) * 64u + token % 64) * width;
  }

  // The newest token's row reads as zeros. A thread's addresses differ by constants.
  static FQ_DEVICE void fetch(Shared &shared, Sequence keys, int turn, int pages) {
    int first = first_of(keys, turn), count = keys.end - 1 - first;
    if (first < 0) return;
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const uint16_t *rows = row_of(keys, pages, first), *from = rows + (lane / 8 * width + blockIdx.x * 64 + lane % 8 * 8);
    uint16_t *to[] = {shared.latents[warp] + swizzled<64>(lane / 8, lane % 8), shared.latents[warp] + swizzled<64>(lane / 8 + 4, lane % 8)};
    FQ_EACH(i, 8) copy_chunk(to[i % 2] + i / 2 * 512, from + i * 4 * width, i * 4 < count - int(lane / 8));
    copy_chunk(shared.rotated[warp] + lane * 8, rows + (lane * width + 512 + blockIdx.x * 8), int(lane) < count);
  }

  // All clusters read the same rows, so each starts a part of the later ones on its way to L2.
  static FQ_DEVICE void start(void *shared, Sequence keys, int pages) {
    fetch(of(shared), keys, 0, pages);
    open_mailboxes(of(shared).barriers, 8 * 2 + 1);
#pragma unroll 1
    for (int first = (blockIdx.y * 8 + blockIdx.x) * 256 + (threadIdx.x & ~31); first < (keys.end - 224) * 9; first += gridDim.y * 2048) {
      uint32_t line = first + threadIdx.x % 32;
      prefetch(row_of(keys, pages, line / 9) + line % 9 * 64);
    }
  }

  // As `as_operands`, in half the instructions, and too small by the factor that decoding.cuh names. Without `Absorbs`,
  // a run's weights come in the order 0, 4, 1, 5 and so on.
  template <bool Absorbs> static FQ_DEVICE void nvfp4_operands(uint32_t *operands, const uint32_t *codes, const float *scales) {
    uint32_t pairs[4], words[4];
    FQ_EACH(run, 4) {
      float pair[2];
      FQ_EACH(i, 2) pair[i] = scales[Absorbs ? run / 2 * 2 + i : run] * (K == bf16 ? 0x1p118f : 0x1p7f);
      pack<K, 2>(pairs + run, pair);
      words[run] = Absorbs ? permute(codes[run / 2 * 2], codes[run / 2 * 2 + 1], run % 2 ? 0x7632 : 0x5410) : codes[run];
    }
    FQ_EACH(tile, 4) FQ_EACH(i, 4) {
      int run = Absorbs ? i / 2 * 2 + tile / 2 : tile / 2 * 2 + i % 2;
      operands[tile * 4 + i] = times<K>(spread<nvfp4, K>(words, run, tile % 2 * 2 + (Absorbs ? i % 2 : i / 2)), pairs[run]);
    }
    keep_packed<16>(operands);
  }

  // Or the assembler would move the work that makes these words behind the wait, to save registers.
  static FQ_DEVICE void make_now(uint32_t *words) { FQ_EACH(i, 16) words[i] = __shfl_sync(0xffffffff, words[i], threadIdx.x % 32); }

  // A warp has 32 key rows and 32 value rows of one head, as `as_operands` leaves them.
  template <int Terms> static FQ_DEVICE void absorb(void *shared, const uint32_t *query, const uint32_t *keys, float factor) {
    float totals[4][4] = {}, pair[2];
    FQ_EACH(i, 8 * Terms) multiply<K>(totals[i % 4], keys + 4 * i, query[i / (4 * Terms) * 2], query[i / (4 * Terms) * 2 + 1]);
    FQ_EACH(i, 2) pair[i] = factor * one_of(threadIdx.x, totals[0][2 * i], totals[1][2 * i], totals[2][2 * i], totals[3][2 * i]);
    store_run<f32, 2>(of(shared).absorbed[threadIdx.x / 32], threadIdx.x % 4 * 20 + threadIdx.x % 32 / 4 * 2, pair);
  }

  // The heads repeat along a product's narrow side. A lane has one head, and two of a turn's scores.
  static FQ_DEVICE void attend(void *memory, Sequence keys, int pages, const void *rotated_queries, const void *new_row, float scale) {
    Shared &shared = of(memory);
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, head = lane / 4 % 2;
    float totals[4][4] = {}, row_max = -INFINITY, row_sum = 0;
    uint32_t words[4], q[5][4] = {};
    uint16_t *rows = shared.latents[warp];
    if (first_of(keys, 0) >= 0) FQ_EACH(step, 4) {
      float absorbed[4], part[4];
      FQ_EACH(w, 4) {
        load_run<f32, 4>(part, shared.absorbed[head * 4 + w], lane % 4 * 20 + step * 4);
        FQ_EACH(i, 4) absorbed[i] = w ? absorbed[i] + part[i] : part[i];
      }
      FQ_EACH(i, 2) pack<K, 2>(q[step] + 2 * i, absorbed + 2 * i);
    }
    q[4][0] = static_cast<const uint32_t *>(rotated_queries)[head * 32 + blockIdx.x * 4 + lane % 4];
    if (Ninth && warp == 8) return;
    if (!Ninth) __syncthreads(); // behind which the last warp has made the new latent

    for (int turn = 0, first; (first = first_of(keys, turn)) >= 0; ++turn) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
      if (first + 32 >= keys.end) {
        int row = (keys.end - 1) % 32;
        load<16>(words, static_cast<const uint16_t *>(new_row) + (lane < 8 ? blockIdx.x * 64 + lane * 8 : 512 + blockIdx.x * 8));
        if (lane < 9) store<16>(lane < 8 ? rows + swizzled<64>(row, lane) : shared.rotated[warp] + row * 8, words);
        __syncwarp();
      }
      float partial[4][4] = {}, own[2], *inbox = shared.scores[warp][turn % 2] + lane * 2;
      uint32_t values[2][4][4];
      FQ_EACH(step, 5) FQ_EACH(half, 2) {
        int row = half * 16 + lane / 16 * 8 + lane % 8;
        load_matrices<false, 4>(words, step < 4 ? rows + swizzled<64>(row, step * 2 + lane / 8 % 2) : shared.rotated[warp] + row * 8);
        FQ_EACH(j, 2) multiply<K>(partial[2 * half + j], q[step], words[2 * j], words[2 * j + 1]);
      }
      FQ_EACH(i, 2) own[i] = one_of(lane / 8, partial[0][i], partial[1][i], partial[2][i], partial[3][i]);
      uint64_t *barrier = shared.barriers + warp * 2 + turn % 2;
      FQ_EACH(block, 8) send<2>(block ^ blockIdx.x, inbox + blockIdx.x * 64, barrier, own);
      FQ_EACH(half, 2) FQ_EACH(j, 4)
      load_matrices<true, 4>(values[half][j], rows + swizzled<64>(half * 16 + lane / 16 * 8 + lane % 8, j * 2 + lane / 8 % 2));
      __syncwarp();
      fetch(shared, keys, turn + 1, pages);

      // An inbox is free again two turns on: no block gets that far before all have sent the turn between.
      receive(barrier, 8 * 64 * 4, turn / 2);
      FQ_EACH(i, 2) {
        own[i] = 0;
        FQ_EACH(block, 8) own[i] += inbox[block * 64 + i];
        own[i] = first + lane / 8 * 8 + lane % 4 * 2 + i < keys.end ? own[i] * scale : -INFINITY;
      }
      float new_max = fmaxf(row_max, fmaxf(own[0], own[1]));
      FQ_EACH(bit, 5) if (bit != 2) new_max = fmaxf(new_max, __shfl_xor_sync(0xffffffff, new_max, 1 << bit));
      float rescale = power_of_two(row_max - new_max), rescales[2];
      row_max = new_max, row_sum *= rescale;
      FQ_EACH(i, 2) row_sum += own[i] = power_of_two(own[i] - new_max), rescales[i] = __shfl_sync(0xffffffff, rescale, i * 4);
      uint32_t weights[4];
      pack<K, 2>(words, own);
      FQ_EACH(j, 4) weights[j] = __shfl_sync(0xffffffff, words[0], j * 8 + lane % 8);
      FQ_EACH(j, 4) FQ_EACH(i, 4) totals[j][i] *= rescales[i % 2];
      FQ_EACH(half, 2) FQ_EACH(j, 4) multiply<K>(totals[j], values[half][j], weights[2 * half], weights[2 * half + 1]);
    }
    FQ_EACH(bit, 5) if (bit != 2) row_sum += __shfl_xor_sync(0xffffffff, row_sum, 1 << bit);
    FQ_EACH(i, 4)
    shared.totals[warp][i % 2][lane % 4 * 16 + i / 2 * 8 + lane / 4] = one_of(lane, totals[0][i], totals[1][i], totals[2][i], totals[3][i]);
    if (lane == head * 4) shared.row_max[warp][head] = row_max, shared.row_sum[warp][head] = row_sum;
  }

  template <bool Interleaved, class Value> static FQ_DEVICE void merge(Shared &shared) {
    int head = threadIdx.x / 64;
    float row_max = -INFINITY, row_sum = 0, total = 0;
    FQ_EACH(w, 8) row_max = fmaxf(row_max, shared.row_max[w][head]);
    FQ_EACH(w, 8) {
      float share = power_of_two(shared.row_max[w][head] - row_max);
      row_sum += share * shared.row_sum[w][head], total += share * shared.totals[w][head][threadIdx.x % 64];
    }
    uint32_t place = Interleaved ? threadIdx.x & ~7 | threadIdx.x % 4 * 2 | threadIdx.x / 4 % 2 : threadIdx.x;
    reinterpret_cast<Value *>(shared.mixed)[place] = Value(__fdividef(total, row_sum));
  }

  // A warp's value rows are summed by the block of its number.
  template <bool Interleaved, class Value> static FQ_DEVICE void finish(void *memory, const uint32_t *values, float factor, Value *out) {
    Shared &shared = of(memory);
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    __syncthreads();
    if (threadIdx.x < 128) merge<Interleaved, Value>(shared);
    __syncthreads();
    if (Ninth && warp == 8) return;
    uint32_t mixed[8];
    float totals[4][4] = {}, total = 0;
    FQ_EACH(j, 2) load<16>(mixed + 4 * j, shared.mixed[warp / 4] + j * 32 + lane % 4 * 8);
    FQ_EACH(i, 8) multiply<K>(totals[i / 2], values + 4 * i, mixed[i % 4 * 2], mixed[i % 4 * 2 + 1]);
    float own = factor * one_of(lane, totals[0][0] + totals[1][0], totals[0][2] + totals[1][2], totals[2][0] + totals[3][0], totals[2][2] + totals[3][2]);
    send<1>(warp, shared.results + blockIdx.x * 32 + lane, shared.barriers + 8 * 2, &own);
    if (warp != blockIdx.x) return;
    receive(shared.barriers + 8 * 2, 8 * 32 * 4, 0);
    FQ_EACH(block, 8) total += shared.results[block * 32 + lane];
    out[warp * 32 + lane % 4 * 8 + lane / 4] = Value(total);
  }
};
} // namespace fq
