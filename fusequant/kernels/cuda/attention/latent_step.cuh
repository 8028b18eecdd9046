// One or two heads of one token, on a cluster of eight blocks. Each has 64 of a latent's 512 columns and 8 of the 64 rotated
// ones, of the cache and of `kv_b_proj` alike. So they exchange only partial scores, and the partial results.
// A warp takes 32 keys at a time, and talks only to the warps of its own number.
// Needs decode.cuh, scalars.cuh and cluster.cuh before it.
namespace fq {
template <Kind K, int Heads, int Stages> struct LatentStep {
  static constexpr int width = 576, slice = 72;
  struct Shared {
    uint16_t cached[8][Stages][32 * slice];
    float scores[8][2][8 * 64], results[8 * 64]; // inboxes, with two values from each lane of each block
    float by_warp[8][Heads][64], totals[8][Heads][64], row_max[8][Heads], row_sum[8][Heads], mixed[Heads][64];
    uint64_t barriers[8 * 2 + 1];
  };
  static_assert(sizeof(Shared) <= Stages * 36864 + 44544, "whole_step.py allots less");

  // By value, or the compiler would index an array in local memory.
  static FQ_DEVICE float either(bool is_second, float first, float second) { return is_second ? second : first; }
  static FQ_DEVICE Shared &of(void *shared) { return *static_cast<Shared *>(shared); }
  // The warps take the groups of keys in turns, from the last one back.
  static FQ_DEVICE int first_of(Sequence keys, int turn) { return ((keys.end - 1) / 32 - int(threadIdx.x / 32) - 8 * turn) * 32; }
  static FQ_DEVICE int column_of(int chunk) { return chunk < 8 ? blockIdx.x * 64 + chunk * 8 : 512 + blockIdx.x * 8; }
  static FQ_DEVICE int page_of(Sequence keys, int turn) { return keys.pages[max(first_of(keys, turn), 0) / 64]; }

  // The newest token's row reads as zeros.
  static FQ_DEVICE void fetch(Shared &shared, Sequence keys, int turn, int page) {
    int first = first_of(keys, turn), lane = threadIdx.x % 32;
    if (first >= 0) FQ_EACH(i, 9) {
      int row = i < 8 ? i * 4 + lane / 8 : lane, chunk = i < 8 ? lane % 8 : 8;
      uint32_t target = __cvta_generic_to_shared(shared.cached[threadIdx.x / 32][turn % Stages] + row * slice + chunk * 8);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target),
                   "l"(keys.rows + (int64_t(page) * 64 + first % 64 + row) * width + column_of(chunk)), "r"(first + row < keys.end - 1 ? 16 : 0));
    }
    commit_rows();
  }

  // All heads read the same rows, so each starts a part of the later ones on its way to L2.
  static FQ_DEVICE void start(void *shared, Sequence keys) {
    open_mailboxes(of(shared).barriers, 8 * 2 + 1);
    int pages[Stages];
    FQ_EACH(turn, Stages) pages[turn] = page_of(keys, turn);
    FQ_EACH(turn, Stages) fetch(of(shared), keys, turn, pages[turn]);
    for (int line = (blockIdx.y * 8 + blockIdx.x) * 256 + threadIdx.x; line < (keys.end - Stages * 256 + 32) * 9; line += gridDim.y * 2048)
      prefetch(keys.rows + (int64_t(keys.pages[line / 9 / 64]) * 64 + line / 9 % 64) * width + line % 9 * 64);
  }

  // A thread has eight columns of `Depth` rows of the weight, 32 rows apart.
  template <int Depth> static FQ_DEVICE void read_queries(float *own, const void *queries) {
    FQ_EACH(head, Heads) FQ_EACH(d, Depth) own[head * Depth + d] = value_at<K>(queries, head * (Depth * 32 + 64) + d * 32 + threadIdx.x / 8);
  }

  template <int Depth> static FQ_DEVICE void absorb(void *shared, int head, const float *own, const float *weights) {
    float totals[8] = {};
    FQ_EACH(d, Depth) FQ_EACH(i, 8) totals[i] += own[head * Depth + d] * weights[d * 8 + i];
    FQ_EACH(step, 2) FQ_EACH(i, 4 >> step) { // each step halves the columns that a lane keeps
      bool is_upper = threadIdx.x & 16 >> step;
      float low = totals[i], high = totals[i + (4 >> step)];
      totals[i] = (is_upper ? high : low) + __shfl_xor_sync(0xffffffff, is_upper ? low : high, 16 >> step);
    }
    store_run<f32, 2>(of(shared).by_warp[threadIdx.x / 32][head], threadIdx.x % 8 * 8 + threadIdx.x % 32 / 8 * 2, totals);
  }

  // The heads repeat along a product's narrow side. A lane has one head, and two of a turn's scores.
  static FQ_DEVICE void attend(void *memory, Sequence keys, const void *rotated_queries, const void *new_row, float scale) {
    Shared &shared = of(memory);
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, head = lane / 4 % Heads;
    float absorbed[4] = {}, totals[4][4] = {}, row_max = -INFINITY, row_sum = 0;
    uint32_t words[4], q[5][4] = {};
    FQ_EACH(w, 8) {
      float part[4];
      load_run<f32, 4>(part, shared.by_warp[w][head], lane / 8 * 16 + lane % 4 * 4);
      FQ_EACH(i, 4) absorbed[i] += part[i];
    }
    pack<K, 4>(words, absorbed);
    FQ_EACH(step, 4) FQ_EACH(i, 2) {
      int from = step * 8 + lane % 8 / 4 * 4 + i * 2 + lane % 4 / 2;
      uint32_t low = __shfl_sync(0xffffffff, words[0], from), high = __shfl_sync(0xffffffff, words[1], from);
      q[step][2 * i] = lane % 2 ? high : low;
    }
    q[4][0] = static_cast<const uint32_t *>(rotated_queries)[head * 32 + blockIdx.x * 4 + lane % 4];

    for (int turn = 0, first; (first = first_of(keys, turn)) >= 0; ++turn) {
      uint16_t *rows = shared.cached[warp][turn % Stages];
      int page = page_of(keys, turn + Stages);
      await_rows<Stages - 1>();
      __syncwarp();
      if (first + 32 >= keys.end) {
        load<16>(words, static_cast<const uint16_t *>(new_row) + column_of(min(lane, 8)));
        if (lane < 9) store<16>(rows + (keys.end - 1) % 32 * slice + lane * 8, words);
        __syncwarp();
      }
      float partial[4][4] = {}, own[2] = {}, *inbox = shared.scores[warp][turn % 2] + lane * 2;
      FQ_EACH(step, 5) {
        uint32_t b[2][4] = {};
        FQ_EACH(i, step < 4 ? 2 : 1) load_matrices<false, 4>(b[i], rows + lane * slice + step * 16 + i * 8);
        FQ_EACH(j, 4) multiply<K>(partial[j], q[step], b[0][j], b[1][j]);
      }
      FQ_EACH(i, 2) own[i] = either(lane & 16, either(lane & 8, partial[0][i], partial[1][i]), either(lane & 8, partial[2][i], partial[3][i]));
      uint64_t *barrier = shared.barriers + warp * 2 + turn % 2;
      FQ_EACH(block, 8) send<2>(block ^ blockIdx.x, inbox + blockIdx.x * 64, barrier, own);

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
      FQ_EACH(half, 2) FQ_EACH(j, 4) {
        load_matrices<true, 4>(words, rows + (half * 16 + lane / 16 * 8 + lane % 8) * slice + j * 16 + lane / 8 % 2 * 8);
        multiply<K>(totals[j], words, weights[2 * half], weights[2 * half + 1]);
      }
      __syncwarp();
      fetch(shared, keys, turn + Stages, page);
    }
    FQ_EACH(bit, 5) if (bit != 2) row_sum += __shfl_xor_sync(0xffffffff, row_sum, 1 << bit);
    if (lane % 4 == 0) FQ_EACH(h, Heads) FQ_EACH(j, 8) shared.totals[warp][h][j * 8 + lane / 4] = totals[j / 2][j % 2 * 2 + h];
    if (lane == head * 4) shared.row_max[warp][head] = row_max, shared.row_sum[warp][head] = row_sum;
  }

  static FQ_DEVICE void merge(void *memory) {
    Shared &shared = of(memory);
    int head = threadIdx.x / 64;
    float row_max = -INFINITY, row_sum = 0, total = 0;
    FQ_EACH(w, 8) row_max = fmaxf(row_max, shared.row_max[w][head]);
    FQ_EACH(w, 8) {
      float share = power_of_two(shared.row_max[w][head] - row_max);
      row_sum += share * shared.row_sum[w][head], total += share * shared.totals[w][head][threadIdx.x % 64];
    }
    shared.mixed[head][threadIdx.x % 64] = __fdividef(total, row_sum);
  }

  // Lane d of eight gets their row number d.
  template <int Depth> static FQ_DEVICE float expand(void *shared, int head, const float *weights) {
    float mixed[8], own = 0;
    load_run<f32, 8>(mixed, of(shared).mixed[head], threadIdx.x % 8 * 8);
    FQ_EACH(d, Depth) {
      float sum = 0;
      FQ_EACH(i, 8) sum += mixed[i] * weights[d * 8 + i];
      sum = sum_of_lanes<3>(sum);
      own = threadIdx.x % 8 == d ? sum : own;
    }
    return own;
  }

  // A warp's rows are summed by the block of its number.
  template <int Depth, class Value> static FQ_DEVICE void finish(void *memory, const float *own, Value *out) {
    Shared &shared = of(memory);
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    float *inbox = shared.results + lane * 2, message[] = {own[0], own[Heads - 1]};
    send<2>(warp, inbox + blockIdx.x * 64, shared.barriers + 8 * 2, message);
    if (warp != blockIdx.x) return;
    receive(shared.barriers + 8 * 2, 8 * 64 * 4, 0);
    FQ_EACH(head, Heads) {
      float total = 0;
      FQ_EACH(block, 8) total += inbox[block * 64 + head];
      if (lane % 8 < Depth) out[(head * Depth + lane % 8) * 32 + threadIdx.x / 8] = Value(total);
    }
  }
};
} // namespace fq
