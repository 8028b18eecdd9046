// Needs scalars.cuh before it.
namespace fq {
// A unit is 64 columns of one head's result. A team of sixteen threads reads its share of the splits all at once, and
// `teams` of them share a unit. Splits that held no slot come last, and are not read.
template <Kind Out, int Width>
FQ_DEVICE void merge_splits(float *shared, const float *partials, const float *log_sums, int rows, int splits, int teams, void *out) {
  constexpr int depth = 9, parts = (Width + 63) / 64;
  int team = threadIdx.x / 16, unit = (blockIdx.x * 16 + team) / teams, column = unit % parts * 64 + threadIdx.x % 16 * 4;
  int64_t row = unit / parts;
  bool is_real = row < rows && column < Width;
  float totals[4] = {}, row_max = -INFINITY, row_sum = 0;
  auto add = [&](float log, float sum, const float *values) {
    float share = exp2f(log - row_max);
    row_sum += share * sum;
    FQ_EACH(j, 4) totals[j] += share * values[j];
  };
  auto raise_max = [&](float new_max) {
    float rescale = exp2f(row_max - new_max);
    row_max = new_max, row_sum *= rescale;
    FQ_EACH(j, 4) totals[j] *= rescale;
  };
  for (int first = team % teams; is_real && first < splits; first += teams * depth) {
    float logs[depth], values[depth][4] = {}, new_max = row_max;
    FQ_EACH(i, depth) logs[i] = first + teams * i < splits ? log_sums[row * splits + first + teams * i] : -INFINITY;
    if (logs[0] == -INFINITY) break;
    FQ_EACH(i, depth) if (logs[i] != -INFINITY) load_run<f32, 4>(values[i], partials, (row * splits + first + teams * i) * Width + column);
    FQ_EACH(i, depth) new_max = fmaxf(new_max, logs[i]);
    raise_max(new_max);
    FQ_EACH(i, depth) add(logs[i], 1, values[i]);
  }
  store_run<f32, 4>(shared, threadIdx.x * 4, totals);
  if (threadIdx.x % 16 == 0) shared[1024 + team] = row_max, shared[1040 + team] = row_sum;
  __syncthreads();
  if (!is_real || team % teams) return;
  float new_max = row_max, values[4];
#pragma unroll 5
  for (int other = 1; other < teams; ++other) new_max = fmaxf(new_max, shared[1024 + team + other]);
  raise_max(new_max);
#pragma unroll 5
  for (int other = 1; other < teams; ++other) {
    load_run<f32, 4>(values, shared, (threadIdx.x + 16 * other) * 4);
    add(shared[1024 + team + other], shared[1040 + team + other], values);
  }
  FQ_EACH(j, 4) totals[j] /= row_sum;
  store_run<Out, 4>(out, row * Width + column, totals);
}
} // namespace fq
