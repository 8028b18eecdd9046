// Needs decode.cuh, scalars.cuh and cluster.cuh before it.
namespace fq {
// A token's `Group` queries, its key and its value. `Width` / 8 lanes hold one of those rows.
template <Kind K, int Width, int Group, bool Normed, int Rotated> struct NewRows {
  static constexpr int lanes = Width / 8, at_once = 256 / lanes, rounds = (Group + 2 + at_once - 1) / at_once, half = Rotated / 2;
  int column = threadIdx.x % lanes * 8;
  uint32_t norms[rounds][4], words[rounds][4];
  float cos[8], sin[8];

  static FQ_DEVICE int row_of(int round) { return round * at_once + threadIdx.x / lanes; }

  FQ_DEVICE NewRows(const uint16_t *q_norm, const uint16_t *k_norm, const float *cos_sin) {
    if constexpr (Normed) FQ_EACH(i, rounds) load<16>(norms[i], (row_of(i) < Group ? q_norm : k_norm) + column);
    load_run<f32, 8>(cos, cos_sin, column % half), load_run<f32, 8>(sin, cos_sin, half + column % half);
  }

  FQ_DEVICE void read(const uint16_t *q, const uint16_t *k, const uint16_t *v, float eps) {
    FQ_EACH(i, rounds) load<16>(words[i], (row_of(i) < Group ? q + row_of(i) * Width : row_of(i) == Group ? k : v) + column);
    FQ_EACH(i, rounds) {
      float values[8], others[8], squares = 0;
      uint32_t own[4], partner[4];
      unpack<K, 8>(values, words[i]);
      if constexpr (Normed) { // with the unfused module's two roundings
        FQ_EACH(j, 8) squares += values[j] * values[j];
        float inverse = rsqrtf(sum_of_lanes<lanes == 8 ? 3 : lanes == 16 ? 4 : 5>(squares) / Width + eps);
        unpack<K, 8>(others, norms[i]);
        FQ_EACH(j, 8) values[j] = rounded_to<K>(values[j] * inverse) * others[j];
      }
      pack<K, 8>(own, values);
      FQ_EACH(j, 4) partner[j] = __shfl_sync(0xffffffff, own[j], (threadIdx.x + (column < half ? half : -half) / 8) % 32);
      unpack<K, 8>(values, own), unpack<K, 8>(others, partner);
      if (column < Rotated) FQ_EACH(j, 8) values[j] = values[j] * cos[j] + others[j] * (column < half ? -sin[j] : sin[j]);
      if (row_of(i) <= Group) pack<K, 8>(words[i], values);
    }
  }
};

// Each warp sends its columns' totals to one block, whose warp of the same number merges and writes them.
template <Kind K, int Splits, class Block>
FQ_DEVICE void merge_in_cluster(Block &block, float *inboxes, uint64_t *barriers, int split, int used, void *out, int heads) {
  constexpr int message = (Block::own_tiles + 1) * 128;
  int warp = threadIdx.x / 32;
  float *inbox = inboxes + warp / Splits * Splits * message + threadIdx.x % 32 * 4;
  if (split < used) {
    float state[] = {block.row_max[0], block.row_max[1], block.row_sum[0], block.row_sum[1]};
    send<4>(warp % Splits, inbox + split * message, barriers + warp, state);
    FQ_EACH(j, Block::own_tiles) send<4>(warp % Splits, inbox + split * message + (j + 1) * 128, barriers + warp, block.totals[j]);
  }
  if (warp % Splits != split) return;
  receive(barriers + warp, used * message * 4, 0);
  float states[Splits][4], part[4];
  FQ_EACH(s, Splits) load_run<f32, 4>(states[s], inbox, min(s, used - 1) * message);
  FQ_EACH(r, 2) {
    block.row_max[r] = states[0][r], block.row_sum[r] = 0;
    FQ_EACH(s, Splits) block.row_max[r] = fmaxf(block.row_max[r], states[s][r]);
    FQ_EACH(s, Splits) {
      states[s][r] = s < used ? power_of_two(states[s][r] - block.row_max[r]) : 0.f;
      block.row_sum[r] += states[s][r] * states[s][2 + r];
    }
  }
  FQ_EACH(j, Block::own_tiles) FQ_EACH(s, Splits) {
    load_run<f32, 4>(part, inbox, min(s, used - 1) * message + (j + 1) * 128);
    FQ_EACH(i, 4) block.totals[j][i] = (s ? block.totals[j][i] : 0.f) + part[i] * states[s][i / 2];
  }
  block.template write<K>(out, heads, 1);
}

// One of the `Splits` blocks for one key head of one token, which is the last of `keys`, and goes to `slot` too.
template <Kind K, int Width, int Group, bool Normed, int Rotated, int Splits, int Stages>
FQ_DEVICE void grouped_step(void *shared, int split, const void *q, const void *k, const void *v, const void *q_norm,
                            const void *k_norm, float eps, const float *cos_sin, void *slot, Sequence keys, float scale, void *out) {
  using Block = Attention<K, 2 * Width, Width, Width, Width, Stages>;
  auto halves = [](const void *at) { return static_cast<const uint16_t *>(at); };
  uint64_t *barriers = reinterpret_cast<uint64_t *>(static_cast<uint8_t *>(shared) + Block::shared_bytes);
  if constexpr (Splits > 1) open_mailboxes(barriers, 8);
  Block block(shared, keys, split, Splits);
  NewRows<K, Width, Group, Normed, Rotated> rows(halves(q_norm), halves(k_norm), cos_sin);
  int newest = (keys.end - 1) % Block::tile;
  block.start(split == 0 ? newest : -1);
  block.prefetch_turns(Stages - 1, 4);
  if constexpr (Splits > 1) await_mailboxes();
  await_the_kernel_ahead();
  if (block.count > 0) {
    rows.read(halves(q), halves(k), halves(v), eps);
    FQ_EACH(i, rows.rounds) {
      int row = rows.row_of(i), column = (row - Group) * Width + rows.column;
      if (row < Group) {
        store<16>(block.queries() + row * padded_row<Width> + rows.column, rows.words[i]);
      } else if (row < Group + 2 && split == 0) {
        store<16>(block.cached + swizzled<2 * Width>(newest, column / 8), rows.words[i]);
        store<16>(static_cast<uint16_t *>(slot) + column, rows.words[i]);
      }
    }
    __syncthreads();
    block.run(Group, scale);
  }
  if constexpr (Splits == 1) block.template write<K>(out, Group, 1);
  else merge_in_cluster<K, Splits>(block, reinterpret_cast<float *>(barriers + 8), barriers, split, min(Block::tiles_of(keys), Splits), out, Group);
}

// One of the `Splits` blocks for up to sixteen absorbed queries of one token, whose own row is the last of `keys`.
template <Kind K, int Width, int Value, int Splits, int Stages>
FQ_DEVICE void attend_in_cluster(void *shared, int split, const void *queries, int heads, Sequence keys, float scale, void *out) {
  using Block = Attention<K, Width, Width, 0, Value, Stages>;
  uint64_t *barriers = reinterpret_cast<uint64_t *>(static_cast<uint8_t *>(shared) + Block::shared_bytes);
  open_mailboxes(barriers, 8);
  Block block(shared, keys, split, Splits);
  int newest = (keys.end - 1) % Block::tile;
  const uint16_t *row = block.row_at(block.page, keys.end - 1);
  block.start(split == 0 ? newest : -1);
  block.prefetch_turns(Stages - 1, 4);
  await_mailboxes();
  await_the_kernel_ahead();
  if (block.count > 0) {
    copy_rows<16, Width>(block.queries(), queries, 1, 0, heads);
    if (int chunk = threadIdx.x; split == 0 && chunk < padded_row<Width> / 8 - 1)
      copy_chunk(block.cached + swizzled<Width>(newest, chunk), chunk * 8 < Width ? row + chunk * 8 : row, chunk * 8 < Width);
    commit_rows();
    await_rows<0>();
    __syncthreads();
    block.run(heads, scale);
  }
  merge_in_cluster<K, Splits>(block, reinterpret_cast<float *>(barriers + 8), barriers, split, min(Block::tiles_of(keys), Splits), out, heads);
}
} // namespace fq
