// Products with unquantized weights, for a token or two. Needs scalars.cuh before it.
namespace fq {
// One product, whose thread blocks are those from `first` on. Each has four rows. All arguments are contiguous.
struct Plain {
  int first, rows;
  const uint16_t *weight;
  uint16_t *out;
};

// This thread block's product: the one described here, or the `earlier`.
FQ_DEVICE Plain plain_of(int first, int rows, const void *weight, void *out, Plain earlier = {}) {
  return blockIdx.x < first ? earlier : Plain{first, rows, static_cast<const uint16_t *>(weight), static_cast<uint16_t *>(out)};
}

// Starts its rows on their way to L2, while the kernel ahead still runs.
FQ_DEVICE void prefetch_plain(Plain own, int width) {
  int top = (blockIdx.x - own.first) * 4;
  for (int at = threadIdx.x * 64; at < min(own.rows - top, 4) * width; at += 256 * 64) prefetch(own.weight + int64_t(top) * width + at);
}

// Two warps share a row.
template <Kind K> FQ_DEVICE void multiply_plain(float *by_warp, Plain product, const void *x, int tokens, int width) {
  int rows = product.rows, row = (blockIdx.x - product.first) * 4 + threadIdx.x / 64;
  float sums[2] = {};
#pragma unroll 4
  for (int column = threadIdx.x % 64 * 8; column < width; column += 512) {
    float weights[8], values[8];
    load_run<K, 8>(weights, product.weight, int64_t(min(row, rows - 1)) * width + column);
    FQ_EACH(token, 2) {
      load_run<K, 8>(values, x, min(token, tokens - 1) * width + column);
      FQ_EACH(i, 8) sums[token] += weights[i] * values[i];
    }
  }
  FQ_EACH(token, 2) {
    float sum = sum_of_lanes(sums[token]);
    if (threadIdx.x % 32 == 0) by_warp[token * 8 + threadIdx.x / 32] = sum;
  }
  __syncthreads();
  int token = threadIdx.x % 64;
  if (token >= tokens || row >= rows) return;
  const float *own = by_warp + token * 8 + threadIdx.x / 32;
  float pair[2] = {own[0] + own[1]};
  uint32_t words[2];
  pack<K, 2>(words, pair);
  product.out[token * rows + row] = words[0];
}
} // namespace fq
