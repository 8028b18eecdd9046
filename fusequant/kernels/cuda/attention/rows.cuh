// A cache's rows, and what makes them. A warp holds a row as FP32 in shared memory. Needs scalars.cuh before it.
namespace fq {
// The largest magnitude of each eight of the first `Count` values.
template <int Count> FQ_DEVICE void find_peaks(float *peaks, const float *values) {
  for (int chunk = threadIdx.x % 32; chunk < Count / 8; chunk += 32) {
    float peak = 0;
    FQ_EACH(i, 8) peak = max_nan(peak, fabsf(values[chunk * 8 + i]));
    peaks[chunk] = peak;
  }
  __syncwarp();
}

// Casts the eight values from `column` on, and returns their block's scale.
template <Kind Element, int Count, int Block, bool Pow2>
FQ_DEVICE float cast_chunk(uint32_t *codes, const float *values, const float *peaks, int column) {
  constexpr float largest = Element == e4m3 ? 448.f : 6.f;
  float amax = Element == e4m3 ? 1e-4f : 6 * 0x1p-126f, scaled[8];
  for (int at = column / Block * Block, end = min(at + Block, Count); at < end; at += 8) amax = max_nan(amax, peaks[at / 8]);
  float scale = amax / largest;
  if constexpr (Pow2) scale = __uint_as_float(__float_as_uint(scale) + 0x7fffff & 0x7f800000);
  float multiplier = Pow2 ? 1 / scale : largest / amax;
  FQ_EACH(i, 8) scaled[i] = amax < INFINITY ? values[column + i] * multiplier : 0.f;
  pack<Element, 8>(codes, scaled);
  return amax < INFINITY ? scale : NAN;
}

// `RowFormat`. A row with nothing `Coded` is plain 16-bit values.
template <Kind K, int Width, int Coded, int Block, bool Pow2> struct Row {
  static constexpr Kind kind = K;
  static constexpr int width = Width, coded = Coded, block = Block, pow2 = Pow2;
  static constexpr int codes_at = 2 * (Width - Coded), scales_at = codes_at + Coded;
  static constexpr int used = scales_at + (Coded + Block - 1) / Block * (Pow2 ? 1 : 4), bytes = (used + 15) / 16 * 16;

  // Starts the loads of eight values into four words. A null row, or a column past the end, reads as zeros.
  static FQ_DEVICE void fetch(uint32_t *words, const uint8_t *row, int column) {
    FQ_EACH(i, 4) words[i] = 0;
    if (!row || column >= Width) return;
    if (column >= Coded) return load<16>(words, row + 2 * (column - Coded));
    load<8>(words, row + codes_at + column);
    words[2] = Pow2 ? row[scales_at + column / Block] : reinterpret_cast<const uint32_t *>(row + scales_at)[column / Block];
  }

  // Makes those words eight 16-bit values.
  static FQ_DEVICE void decode(uint32_t *words, int column) {
    if (column >= Coded) return;
    float values[8], scale = __uint_as_float(Pow2 ? words[2] << 23 | (words[2] == 255) : words[2]);
    unpack<e4m3, 8>(values, words);
    FQ_EACH(i, 8) values[i] *= scale;
    pack<K, 8>(words, values);
  }

  // `values` has room for its peaks behind it. Any `scales` replace the blocks' own.
  static FQ_DEVICE void write(uint8_t *row, float *values, const float *scales) {
    if constexpr (Coded > 0) find_peaks<Coded>(values + Width, values);
    for (int column = threadIdx.x % 32 * 8; column < Width; column += 256) {
      if (column >= Coded) {
        store_run<K, 8>(row, column - Coded, values + column);
        continue;
      }
      uint32_t codes[2];
      float scale, scaled[8];
      if (scales) {
        scale = scales[column / Block];
        FQ_EACH(i, 8) scaled[i] = values[column + i] / scale;
        pack<e4m3, 8>(codes, scaled);
      } else {
        scale = cast_chunk<e4m3, Coded, Block, Pow2>(codes, values, values + Width, column);
      }
      store<8>(row + codes_at + column, codes);
      if (column % Block) continue;
      if constexpr (Pow2) row[scales_at + column / Block] = __float_as_uint(scale) >> 23;
      else reinterpret_cast<float *>(row + scales_at)[column / Block] = scale;
    }
    if (threadIdx.x % 32 < bytes - used) row[used + threadIdx.x % 32] = 0;
  }
};

enum RowNorm { no_norm, rms_norm, layer_norm };
enum Pairing { halves, pairs, pairs_to_halves };

// `Transform`. `Affine` counts the norm's weight and bias, which are of kind `A`. A `Cast` of f32 is none.
template <RowNorm Norm, Kind A, int Affine, int From, int Rotated, Pairing Pairs, bool Inverse, bool Hadamard, Kind Cast,
          int Block, bool Pow2>
struct Transform {
  static constexpr int rotated = Rotated;

  template <int Width> static FQ_DEVICE void normalize(float *values, const void *weight, const void *bias, float eps) {
    constexpr int depth = (Width + 127) / 128;
    float own[depth][4], weights[depth][4], biases[depth][4], mean = 0, squares = 0;
    auto is_inside = [](int d) { return d * 128 + threadIdx.x % 32 * 4 < Width; };
    FQ_EACH(d, depth) {
      int column = is_inside(d) ? d * 128 + threadIdx.x % 32 * 4 : 0;
      if constexpr (Affine > 0) load_run<A, 4>(weights[d], weight, column);
      if constexpr (Affine > 1) load_run<A, 4>(biases[d], bias, column);
      load_run<f32, 4>(own[d], values, column);
    }
    if constexpr (Norm == layer_norm) {
      FQ_EACH(d, depth) FQ_EACH(i, 4) mean += is_inside(d) ? own[d][i] : 0.f;
      mean = sum_of_lanes(mean) / Width;
    }
    FQ_EACH(d, depth) FQ_EACH(i, 4) own[d][i] -= mean, squares += is_inside(d) ? own[d][i] * own[d][i] : 0.f;
    float inverse = rsqrtf(sum_of_lanes(squares) / Width + eps);
    FQ_EACH(d, depth) {
      FQ_EACH(i, 4) own[d][i] = own[d][i] * inverse * (Affine > 0 ? weights[d][i] : 1.f) + (Affine > 1 ? biases[d][i] : 0.f);
      if (is_inside(d)) store_run<f32, 4>(values, d * 128 + threadIdx.x % 32 * 4, own[d]);
    }
    __syncwarp();
  }

  static FQ_DEVICE void rotate(float *values, const float *cos_sin) {
    constexpr int half = Rotated / 2, depth = (half + 31) / 32;
    float a[depth], b[depth];
    FQ_EACH(d, depth) {
      int pair = min(d * 32 + int(threadIdx.x % 32), half - 1);
      a[d] = values[Pairs == halves ? pair : 2 * pair], b[d] = values[Pairs == halves ? half + pair : 2 * pair + 1];
    }
    __syncwarp();
    FQ_EACH(d, depth) {
      int pair = d * 32 + threadIdx.x % 32;
      if (pair >= half) continue;
      float cos = cos_sin[pair], sin = Inverse ? -cos_sin[half + pair] : cos_sin[half + pair];
      values[Pairs == pairs ? 2 * pair : pair] = a[d] * cos - b[d] * sin;
      values[Pairs == pairs ? 2 * pair + 1 : half + pair] = b[d] * cos + a[d] * sin;
    }
    __syncwarp();
  }

  template <Kind K, int Width> static FQ_DEVICE void scale_and_round(float *values, float factor) {
    for (int column = threadIdx.x % 32 * 4; column < Width; column += 128) {
      float own[4];
      load_run<f32, 4>(own, values, column);
      FQ_EACH(i, 4) own[i] = rounded_to<K>(own[i] * factor);
      store_run<f32, 4>(values, column, own);
    }
    __syncwarp();
  }

  template <Kind K, int Width>
  static FQ_DEVICE void apply(float *values, const void *weight, const void *bias, float eps, const float *cos_sin) {
    if constexpr (Norm != no_norm) normalize<Width>(values, weight, bias, eps);
    if constexpr (Rotated > 0) rotate(values + From, cos_sin);
    scale_and_round<K, Width>(values, 1.f);
    if constexpr (Hadamard) {
      for (int span = 1; span < Width; span *= 2) {
        for (int pair = threadIdx.x % 32; pair < Width / 2; pair += 32) {
          float *first = values + 2 * pair - (pair & span - 1), a = first[0], b = first[span];
          first[0] = a + b, first[span] = a - b;
        }
        __syncwarp();
      }
      scale_and_round<K, Width>(values, float(1 / sqrt(double(Width))));
    }
    if constexpr (Cast != f32) {
      find_peaks<Width>(values + Width, values);
      for (int column = threadIdx.x % 32 * 8; column < Width; column += 256) {
        uint32_t codes[2];
        float decoded[8], scale = cast_chunk<Cast, Width, Block, Pow2>(codes, values, values + Width, column);
        unpack<Cast, 8>(decoded, codes);
        FQ_EACH(i, 8) values[column + i] = rounded_to<K>(decoded[i] * scale);
      }
      __syncwarp();
    }
  }
};

// `Angles`. Without rope its pointers are null.
struct Angles {
  const int *positions;
  const float *cos_sin_cache;
  int64_t step;
};

// `Groups`, with each block table's row stride.
struct Groups {
  const int *rows, *sequences, *seq_lens, *slot_mapping, *recent_table, *entry_table;
  int count;
  int64_t recent_step, entry_step;
};

// One job of `tokens` × `heads` rows, a warp to each. Its thread blocks are those from `first` on. `out` has a row for
// each head of each slot, or of each token if there is no `slot_mapping`.
template <class R, class How>
FQ_DEVICE void transform_rows(float *shared, int first, int tokens, int heads, const void *x, const void *weight,
                              const void *bias, float eps, Angles angles, const int *slot_mapping, const float *scales,
                              uint8_t *out) {
  int unit = (int(blockIdx.x) - first) * 8 + int(threadIdx.x / 32), token = unit / heads;
  if (unit < 0 || token >= tokens) return;
  constexpr int depth = (R::width + 255) / 256;
  float *values = shared + threadIdx.x / 32 * ((R::width * 9 / 8 + 3) / 4 * 4), runs[depth][8];
  const float *cos_sin = How::rotated ? angles.cos_sin_cache + angles.positions[token] * angles.step : nullptr;
  int64_t row = slot_mapping ? int64_t(slot_mapping[token]) * heads + unit % heads : unit;
  int column = threadIdx.x % 32 * 8;
  FQ_EACH(d, depth) load_run<R::kind, 8>(runs[d], x, int64_t(unit) * R::width + min(d * 256 + column, R::width - 8));
  FQ_EACH(d, depth) if (d * 256 + column < R::width) store_run<f32, 8>(values, d * 256 + column, runs[d]);
  __syncwarp();
  How::template apply<R::kind, R::width>(values, weight, bias, eps, cos_sin);
  R::write(out + row * R::bytes, values, scales);
}

// One compression. From `first` on, a thread block for each token keeps its `Halves` × width values and gates. Then one
// for each group makes its entry. That reads this launch's tokens from `values` and `gates`, and so waits for no block.
template <class R, class How, Kind Bias, int Rate, int Halves>
FQ_DEVICE void compress(float *shared, int first, int tokens, const void *values, const void *gates, const void *bias,
                        const void *weight, float eps, Angles angles, Groups groups, void *recent, uint8_t *entries) {
  constexpr int columns = Halves * R::width, reach = Halves * Rate;
  const uint16_t *given[] = {static_cast<const uint16_t *>(values), static_cast<const uint16_t *>(gates)};
  uint16_t *kept = static_cast<uint16_t *>(recent);
  int block = int(blockIdx.x) - first, group = block - tokens;
  if (block < 0 || group >= groups.count) return;
  if (group < 0) {
    for (int column = threadIdx.x * 8; column < columns; column += 2048) FQ_EACH(part, 2) {
      uint32_t words[4];
      load<16>(words, given[part] + int64_t(block) * columns + column);
      store<16>(kept + (int64_t(groups.slot_mapping[block]) * 2 + part) * columns + column, words);
    }
    return;
  }
  int row = groups.rows[group], sequence = groups.sequences[group], end = groups.seq_lens[row];
  if (end % Rate) return;
  // Each member's values and gates. Both are null before the sequence's first token.
  const uint16_t **members = reinterpret_cast<const uint16_t **>(shared);
  float *pooled = shared + 4 * reach;
  for (int i = threadIdx.x; i < reach; i += 256) {
    int token = end - reach + i, own = row + 1 - reach + i;
    int64_t slot = token < 0 ? -1 : int64_t(groups.recent_table[sequence * groups.recent_step + token / 64]) * 64 + token % 64;
    bool is_new = own >= 0 && groups.slot_mapping[own] == slot;
    FQ_EACH(part, 2)
    members[2 * i + part] = token < 0 ? nullptr : is_new ? given[part] + int64_t(own) * columns : kept + (slot * 2 + part) * columns;
  }
  const float *cos_sin = angles.cos_sin_cache + (end - Rate) * angles.step;
  int64_t page = groups.entry_table[sequence * groups.entry_step + (end - 1) / 64];
  if (threadIdx.x * 32 < How::rotated) prefetch(cos_sin + threadIdx.x * 32);
  __syncthreads();
  for (int at = threadIdx.x * 2; at < R::width; at += 512) {
    float row_max[] = {-INFINITY, -INFINITY}, row_sum[2] = {}, total[2] = {};
#pragma unroll 1
    for (int top = max(reach - end, 0); top < reach; top += 4) {
      float value[4][2], score[4][2], shift[4][2];
      FQ_EACH(j, 4) {
        int i = min(top + j, reach - 1), column = i / Rate * R::width + at;
        load_run<R::kind, 2>(value[j], members[2 * i], column), load_run<R::kind, 2>(score[j], members[2 * i + 1], column);
        load_run<Bias, 2>(shift[j], bias, i % Rate * columns + column);
      }
      FQ_EACH(c, 2) {
        float new_max = row_max[c];
        FQ_EACH(j, 4) new_max = fmaxf(new_max, score[j][c] = top + j < reach ? score[j][c] + shift[j][c] : -INFINITY);
        float rescale = expf(row_max[c] - new_max);
        row_max[c] = new_max, row_sum[c] *= rescale, total[c] *= rescale;
        FQ_EACH(j, 4) {
          float share = expf(score[j][c] - new_max);
          row_sum[c] += share, total[c] += share * value[j][c];
        }
      }
    }
    FQ_EACH(c, 2) pooled[at + c] = total[c] / row_sum[c];
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  How::template apply<R::kind, R::width>(pooled, weight, nullptr, eps, cos_sin);
  R::write(entries + (page * ((63 + Rate) / Rate) + (end - 1) % 64 / Rate) * R::bytes, pooled, nullptr);
}

// Between two layers the weights empty L2. So the first thread block refills it, while the kernel ahead still runs.
FQ_DEVICE void prefetch_bytes(const void *start, int bytes) {
  for (int at = threadIdx.x * 128; blockIdx.x == 0 && at < bytes; at += 256 * 128) prefetch(static_cast<const uint8_t *>(start) + at);
}

FQ_DEVICE void prefetch_angles(Angles angles, int tokens, int rotated) {
  if (blockIdx.x == 0 && threadIdx.x / 4 < tokens && threadIdx.x % 4 * 32 < rotated)
    prefetch(angles.cos_sin_cache + angles.positions[threadIdx.x / 4] * angles.step + threadIdx.x % 4 * 32);
}

FQ_DEVICE Angles angles_of(const int *positions, const float *cos_sin_cache, int64_t step) { return {positions, cos_sin_cache, step}; }

FQ_DEVICE Groups groups_of(const int *rows, const int *sequences, const int *seq_lens, const int *slot_mapping,
                           const int *recent_table, const int *entry_table, int count, int64_t recent_step, int64_t entry_step) {
  return {rows, sequences, seq_lens, slot_mapping, recent_table, entry_table, count, recent_step, entry_step};
}
} // namespace fq
