// Hyper-connections, on eight warps. Needs scalars.cuh before it.
namespace fq {
// A thread's four columns of each stream, in `Depth` rows of a connection that lie eight apart from `top` on.
template <Kind W, int Streams, int Depth> FQ_DEVICE void load_connection(float *weights, const void *weight, int top, int rows, int width) {
  int column = min(int(blockIdx.y * 128 + threadIdx.x % 32 * 4), width - 4);
  FQ_EACH(d, Depth) FQ_EACH(s, Streams)
  load_run<W, 4>(weights + (d * Streams + s) * 4, weight, (min(top + 8 * d + int(threadIdx.x / 32), rows - 1) * Streams + s) * width + column);
}

// A thread block has 128 columns of each stream of up to eight tokens. A warp first makes one token's new streams, and
// then multiplies all tokens' with some rows of the next connection, the first of which are already in `weights`.
template <Kind K, Kind W, int Streams, int Depth>
FQ_DEVICE void spread_columns(float *shared, float *weights, const void *streams, const void *routes, const float *route_weights,
                              int top_k, const void *first_term, const void *second_term, int terms, const float *mixing,
                              const void *weight, int rows, void *out, float *products, int tokens, int width) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = min(int(blockIdx.y * 128 + lane * 4), width - 4);
  bool is_inside = blockIdx.y * 128 + lane * 4 < width;
  int64_t top = blockIdx.x * 8, token = top + warp;
  auto product_at = [&](int64_t token, int row) { return (token * gridDim.y + blockIdx.y) * (rows + 1) + row; };
  float values[Streams][4] = {}, run[4], squares = 0;
  if (token < tokens) {
    // Every load starts before any is used.
    constexpr int words = bytes_of<K>, count = (Streams + 1) * Streams;
    auto fetch = [&](uint32_t *to, const void *from, int64_t row) { load<4 * words>(to, static_cast<const uint8_t *>(from) + (row * width + column) * words); };
    uint32_t old[Streams][words], added[2][words] = {};
    float shares[(count + 31) / 32] = {}, update[4] = {};
    auto share = [&](int i) { return __shfl_sync(0xffffffff, shares[i / 32], i % 32, 32); };
    FQ_EACH(s, Streams) fetch(old[s], streams, token * Streams + s);
    FQ_EACH(term, 2) if (term < terms) fetch(added[term], term ? second_term : first_term, token);
    if (top_k + terms) FQ_EACH(i, (count + 31) / 32) shares[i] = mixing[token * count + min(i * 32 + lane, count - 1)];
#pragma unroll 1
    for (int first = 0; first < top_k; first += 8) {
      uint32_t routed[8][words] = {};
      float factors[8] = {};
      FQ_EACH(j, 8) if (first + j < top_k) fetch(routed[j], routes, token * top_k + first + j), factors[j] = route_weights[token * top_k + first + j];
      FQ_EACH(j, 8) {
        unpack<K, 4>(run, routed[j]);
        FQ_EACH(i, 4) update[i] += run[i] * factors[j];
      }
    }
    FQ_EACH(s, Streams) unpack<K, 4>(values[s], old[s]);
    if (top_k + terms) {
      float mixed[Streams][4] = {};
      FQ_EACH(term, 2) {
        unpack<K, 4>(run, added[term]);
        FQ_EACH(i, 4) update[i] = rounded_to<K>(update[i]) + run[i];
      }
      FQ_EACH(i, 4) update[i] = rounded_to<K>(update[i]);
      FQ_EACH(to, Streams) FQ_EACH(s, Streams + 1) {
        float factor = share(s * Streams + to);
        FQ_EACH(i, 4) mixed[to][i] += factor * (s < Streams ? values[s % Streams] : update)[i];
      }
      FQ_EACH(s, Streams) {
        FQ_EACH(i, 4) values[s][i] = rounded_to<K>(mixed[s][i]);
        if (is_inside) store_run<K, 4>(out, (token * Streams + s) * width + column, values[s]);
      }
    }
  }
  FQ_EACH(s, Streams) {
    FQ_EACH(i, 4) values[s][i] = is_inside ? values[s][i] : 0.f, squares += values[s][i] * values[s][i];
    store_run<f32, 4>(shared, (warp * Streams + s) * 128 + lane * 4, values[s]);
  }
  __syncthreads();

  for (int first = 0; first < rows; first += 8 * Depth) {
    if (first) load_connection<W, Streams, Depth>(weights, weight, first, rows, width);
    for (int t = 0; t < 8 && top + t < tokens; ++t) {
      float sums[Depth] = {};
      FQ_EACH(s, Streams) {
        load_run<f32, 4>(run, shared, (t * Streams + s) * 128 + lane * 4);
        FQ_EACH(d, Depth) FQ_EACH(i, 4) sums[d] += run[i] * weights[(d * Streams + s) * 4 + i];
      }
      FQ_EACH(d, Depth) sums[d] = sum_of_lanes(sums[d]);
      FQ_EACH(d, Depth) if (lane == 0 && first + 8 * d + warp < rows) products[product_at(top + t, first + 8 * d + warp)] = sums[d];
    }
  }
  squares = sum_of_lanes(squares);
  if (token < tokens && lane == 0) products[product_at(token, rows)] = squares;
}

FQ_DEVICE float fast_inverse(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// Divides each line of diag(1 / rows' divisors) × mix × diag(1 / columns' divisors) by its sum plus `eps`. That changes
// only the lines' own `divisors`, in half the instructions that scaling the matrix would take.
template <int Count> FQ_DEVICE void normalize_lines(float *divisors, const float *others, const float *mix, int line_step, int step, float eps) {
  FQ_EACH(line, Count) divisors[line] *= eps;
  FQ_EACH(i, Count) {
    float factor = fast_inverse(others[i]);
    FQ_EACH(line, Count) divisors[line] += mix[line * line_step + i * step] * factor;
  }
}

// One thread holds a token's mix, through all rounds of Sinkhorn's normalization.
template <int Streams> FQ_DEVICE void find_mixing(float *mixing, const float *logits, int rounds, float eps) {
  float mix[Streams * Streams], rows[Streams], columns[Streams];
  FQ_EACH(s, Streams) {
    const float *own = logits + (2 + s) * Streams;
    float largest = own[0], total = 0;
    FQ_EACH(i, Streams) largest = fmaxf(largest, own[i]);
    FQ_EACH(i, Streams) total += mix[s * Streams + i] = __expf(own[i] - largest);
    FQ_EACH(i, Streams) mix[s * Streams + i] = mix[s * Streams + i] * fast_inverse(total) + eps;
    mixing[Streams * Streams + s] = 2 * fast_inverse(1 + __expf(-logits[Streams + s]));
    rows[s] = columns[s] = 1;
  }
  normalize_lines<Streams>(columns, rows, mix, 1, Streams, eps);
#pragma unroll 1
  for (int round = 1; round < rounds; ++round)
    normalize_lines<Streams>(rows, columns, mix, Streams, 1, eps), normalize_lines<Streams>(columns, rows, mix, 1, Streams, eps);
  FQ_EACH(s, Streams) FQ_EACH(i, Streams) mixing[s * Streams + i] = mix[s * Streams + i] * fast_inverse(rows[s]) * fast_inverse(columns[i]);
}

// A thread's eight columns of each 2,048, of `Rows` rows from `top` on. What lies past an end repeats what is before it.
template <Kind K, int Rows, int Width> FQ_DEVICE void fetch_columns(uint32_t *words, const void *matrix, int top, int rows) {
  FQ_EACH(d, (Width + 2047) / 2048) FQ_EACH(r, Rows) {
    int64_t at = int64_t(min(top + r, rows - 1)) * Width + min(d * 2048 + int(threadIdx.x) * 8, Width - 8);
    load<8 * bytes_of<K>>(words + (d * Rows + r) * 2 * bytes_of<K>, static_cast<const uint8_t *>(matrix) + at * bytes_of<K>);
  }
}

// A token has a thread block for each four experts, which all repeat the merge and the norm. If the connection has
// `rows` for a mixing, one more block finds that beside them. `weight` and `router` are what `fetch_columns` gave.
template <Kind K, Kind B, Kind N, Kind G, int Streams, int Width>
FQ_DEVICE void merge_token(float *shared, const void *streams, const float *products, int parts, int rows, const void *bias,
                           const void *scales, const uint32_t *weight, const uint32_t *router, int experts, void *normed,
                           float *mixing, float *router_logits, int rounds, float sinkhorn_eps, float streams_eps, float eps) {
  constexpr int depth = (Width + 2047) / 2048, line = Streams * (Streams + 2) / 32 * 32 + 32;
  float *sums = shared, *logits = sums + 8 * line, *by_warp = logits + line;
  int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, part = blockIdx.y, row = min(thread, rows - 1);
  bool mixes = rows > Streams && part == gridDim.y - 1;
  uint32_t old[depth * Streams][2 * bytes_of<K>];
  if (!mixes) fetch_columns<K, Streams, Width>(old[0], streams, 0, Streams);
  float scale = value_at<B>(scales, min(row / Streams, 2)), shift = value_at<B>(bias, row), own_sums[line / 32] = {};
#pragma unroll 1
  for (int top = warp; top < parts; top += 32) FQ_EACH(i, 4) FQ_EACH(j, line / 32) {
    float product = products[min(top + 8 * i, parts - 1) * (rows + 1) + min(j * 32 + lane, rows)];
    own_sums[j] += top + 8 * i < parts ? product : 0.f;
  }
  FQ_EACH(j, line / 32) sums[warp * line + j * 32 + lane] = own_sums[j];
  __syncthreads();
  float sum = 0, squares = 0;
  FQ_EACH(i, 8) sum += sums[i * line + row], squares += sums[i * line + rows];
  sum = sum * rsqrtf(squares / (Streams * Width) + streams_eps) * scale + shift;
  if (thread < rows) logits[thread] = thread < Streams ? 1 / (1 + expf(-sum)) + sinkhorn_eps : sum;
  __syncthreads();
  if (mixes) {
    if (thread == 0) find_mixing<Streams>(mixing, logits, rounds, sinkhorn_eps);
    return;
  }

  float merged[depth][8] = {}, run[8], own_logits[4] = {};
  squares = 0;
  FQ_EACH(d, depth) {
    FQ_EACH(s, Streams) {
      unpack<K, 8>(run, old[d * Streams + s]);
      FQ_EACH(i, 8) merged[d][i] += logits[s] * run[i];
    }
    FQ_EACH(i, 8) merged[d][i] = d * 2048 + thread * 8 < Width ? rounded_to<K>(merged[d][i]) : 0.f, squares += merged[d][i] * merged[d][i];
  }
  squares = sum_of_lanes(squares);
  if (lane == 0) by_warp[warp] = squares;
  __syncthreads();
  squares = 0;
  FQ_EACH(i, 8) squares += by_warp[i];
  float inverse = rsqrtf(squares / Width + eps);
  FQ_EACH(d, depth) {
    unpack<N, 8>(run, weight + d * 2 * bytes_of<N>);
    FQ_EACH(i, 8) merged[d][i] = rounded_to<K>(rounded_to<K>(merged[d][i] * inverse) * rounded_to<K>(run[i]));
    if (part == 0 && d * 2048 + thread * 8 < Width) store_run<K, 8>(normed, d * 2048 + thread * 8, merged[d]);
  }
  if (!experts) return;

  FQ_EACH(d, depth) FQ_EACH(e, 4) {
    unpack<G, 8>(run, router + (d * 4 + e) * 2 * bytes_of<G>);
    FQ_EACH(i, 8) own_logits[e] += run[i] * merged[d][i];
  }
  FQ_EACH(e, 4) own_logits[e] = sum_of_lanes(own_logits[e]);
  if (lane == 0) store_run<f32, 4>(sums, warp * 4, own_logits);
  __syncthreads();
  sum = 0;
  FQ_EACH(i, 8) sum += sums[i * 4 + thread % 4];
  if (thread < 4 && part * 4 + thread < experts) router_logits[part * 4 + thread] = sum;
}
} // namespace fq
