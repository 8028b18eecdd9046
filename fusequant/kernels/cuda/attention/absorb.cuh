// Each head's product with its rows of `kv_b_proj`. Needs decode.cuh and scalars.cuh before it.
namespace fq {
// Four of a thread's runs of eight weights become four operands of `multiply`, for each of the `Terms` 16-bit terms.
// With two, a code times any scale is not rounded. `Absorbs` says that the sum runs down the weight's rows: the runs are
// then of four neighbouring rows. Otherwise they are of two rows eight apart, and then of those 32 columns on.
template <Kind K, bool Absorbs, int Terms> FQ_DEVICE void as_operands(uint32_t *operands, const float *weights) {
  FQ_EACH(tile, 4) FQ_EACH(i, 4) {
    int at = Absorbs ? i / 2 * 16 + tile * 2 + i % 2 : tile / 2 * 16 + i % 2 * 8 + tile % 2 * 4 + i / 2 * 2;
    float pair[] = {weights[at], weights[at + (Absorbs ? 8 : 1)]}, rounded[2];
    FQ_EACH(term, Terms) {
      pack<K, 2>(operands + term * 16 + tile * 4 + i, pair);
      unpack<K, 2>(rounded, operands + term * 16 + tile * 4 + i);
      FQ_EACH(j, 2) pair[j] -= rounded[j];
    }
  }
  keep_packed<16 * Terms>(operands);
}

// A block has `columns` of one head's results for up to 32 tokens, and its eight warps divide the sum. A thread has
// 4 × `Depth` runs of weights, which absorb.py names.
template <Kind K, bool Absorbs, int Depth, int Width>
FQ_DEVICE void multiply_head(float *shared, const float *weights, const void *x, int64_t x_step, int tokens, void *out,
                             int64_t out_step, int out_width) {
  constexpr int columns = Absorbs ? 64 : 16, line = columns + 4, run = Absorbs ? 4 : 8, runs = Absorbs ? Depth : 2;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  uint32_t a[Depth][32], b[4][runs][run / 2] = {};
  FQ_EACH(d, Depth) as_operands<K, Absorbs, 2>(a[d], weights + 32 * d);
  await_the_kernel_ahead();
  FQ_EACH(group, 4) FQ_EACH(j, runs) {
    int token = group * 8 + lane / 4, column = Absorbs ? j * 128 + warp * 16 + lane % 4 * 4 : warp * 64 + j * 32 + lane % 4 * 8;
    if (token < tokens && column < Width) load<2 * run>(b[group][j], static_cast<const uint16_t *>(x) + token * x_step + column);
  }
  FQ_EACH(group, 4) {
    if (group * 8 >= tokens) break;
    float totals[4][4] = {}, *by_warp = shared + group % 2 * 64 * line, *own = by_warp + (warp * 8 + lane % 4 * 2) * line;
    FQ_EACH(d, Depth) FQ_EACH(i, 8) {
      const uint32_t *words = Absorbs ? b[group][d] : b[group][i % 4 / 2] + i % 2 * 2;
      multiply<K>(totals[i % 4], a[d] + 4 * i, words[0], words[1]);
    }
    FQ_EACH(i, 2) {
      if constexpr (Absorbs) {
        float values[8];
        FQ_EACH(j, 8) values[j] = totals[j / 2][j % 2 * 2 + i];
        store_run<f32, 8>(own, i * line + lane / 4 * 8, values);
      } else {
        FQ_EACH(r, 2) own[i * line + r * 8 + lane / 4] = totals[0][2 * r + i] + totals[1][2 * r + i] + totals[2][2 * r + i] + totals[3][2 * r + i];
      }
    }
    __syncthreads();
    if (group * 8 + warp >= tokens || lane * 2 >= min(columns, out_width)) continue;
    float pair[2] = {};
    FQ_EACH(w, 8) FQ_EACH(j, 2) pair[j] += by_warp[(w * 8 + warp) * line + lane * 2 + j];
    store_run<K, 2>(out, (group * 8 + warp) * out_step + lane * 2, pair);
  }
}
} // namespace fq
