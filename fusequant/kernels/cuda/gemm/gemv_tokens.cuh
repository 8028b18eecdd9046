// How a GEMV's warp makes 128 values of a token into the matrix unit's operands: any residual sum and RMSNorm, and then
// the cast. A lane has four of the values. Needs float_scaled.cuh and scalars.cuh before it.
namespace fq::gemv {
constexpr uint32_t all_lanes = 0xffffffff;
constexpr int whole_row = -1;  // as the width of a cast's block

// How weights meet tokens: decoded to 16 bits, or with both sides in E4M3 or both in INT8.
enum Product { decoded, in_e4m3, in_int8 };

// A weight has rows of `Width` values. Its scale takes `ScaleBytes` for each `ScaleWidth` of them, or none if a row has
// only one. Tokens are cast in blocks of `CastWidth`, unless that is zero.
template <Product P, auto W, int Bits, int Width, int ScaleWidth, int ScaleBytes, Kind Operand, int CastWidth, bool PowerOfTwo>
struct Scheme {
  static constexpr Product product = P;
  static constexpr auto weights = W;
  static constexpr Kind operand = Operand;
  static constexpr int bits = Bits, width = Width, blocks = (Width + 127) / 128;
  static constexpr int scale_width = ScaleWidth, scale_bytes = ScaleBytes, cast_width = CastWidth;
  static constexpr bool power_of_two = PowerOfTwo;
};

// A lane's two pairs of a block. They lie four apart where decoding.cuh pairs values i and i + 4.
template <class S> struct Pairs {
  static constexpr int gap = S::product == decoded ? 4 : 2;
  uint32_t column;

  FQ_DEVICE explicit Pairs(uint32_t block) : column(block * 128 + threadIdx.x % 32 / 2 * 8 + threadIdx.x % 2 * (6 - gap)) {}
  FQ_DEVICE bool are_there() const { return column < S::width; }

  // Of the row that starts at `first`. What isn't there stays as it is.
  template <Kind K> FQ_DEVICE void read(uint32_t *words, const void *values, uint32_t first) const {
    const uint8_t *from = static_cast<const uint8_t *>(values) + uint64_t(first + column) * bytes_of<K>;
    if constexpr (gap == 2) {
      load<4 * bytes_of<K>>(words, from);
    } else {
      FQ_EACH(i, 2) load<2 * bytes_of<K>>(words + i * bytes_of<K> / 2, from + i * gap * bytes_of<K>);
    }
  }

  FQ_DEVICE void write(void *values, const uint32_t *words) const {
    FQ_EACH(i, 2) store<4>(static_cast<uint16_t *>(values) + (column + i * gap), words + i);
  }
};

// `add_norm`'s arguments for one token, less the residual.
struct Norm {
  const void *rows;
  int rows_stride;
  const float *row_weights;
  const void *first_term, *second_term;
  const void *weight;
  void *summed, *normed;
  int top_k, terms;
  float multiplier, eps;
};

// Adds the update to the residual's `words`, with add_norm.py's roundings. What isn't there counts as zeros.
template <Kind K, class S> FQ_DEVICE void add_update(uint32_t *words, const uint32_t (*terms)[2], const Norm &norm, Pairs<S> pairs, bool is_there) {
  constexpr int at_once = 8;
  uint32_t update[2];
  float total[4] = {}, values[4];
#pragma unroll 1
  for (int route = 0; route < norm.top_k; route += at_once) {
    uint32_t rows[at_once][2] = {};
    FQ_EACH(r, at_once) if (is_there && r < norm.top_k - route) pairs.template read<K>(rows[r], norm.rows, (route + r) * norm.rows_stride);
    float own_weight = route + threadIdx.x % 32 < norm.top_k ? norm.row_weights[route + threadIdx.x % 32] : 0;
    FQ_EACH(r, at_once) {
      unpack<K, 4>(values, rows[r]);
      float weight = __shfl_sync(all_lanes, own_weight, r);
      FQ_EACH(i, 4) total[i] = weight != 0 ? total[i] + values[i] * weight : total[i];
    }
  }
  pack<K, 4>(update, total);
  FQ_EACH(term, 2) FQ_EACH(i, 2) update[i] = times_plus<K>(update[i], one_pair<K>, terms[term][i]);
  unpack<K, 4>(values, update);
  FQ_EACH(i, 4) values[i] *= norm.multiplier;
  pack<K, 4>(update, values);
  FQ_EACH(i, 2) words[i] = times_plus<K>(update[i], one_pair<K>, words[i]);
}

template <Kind K> FQ_DEVICE void normalize(uint32_t *words, const uint32_t *weights, float inverse_rms) {
  float values[4];
  unpack<K, 4>(values, words);
  FQ_EACH(i, 4) values[i] *= inverse_rms;
  pack<K, 4>(words, values);
  FQ_EACH(i, 2) words[i] = times_plus<K>(words[i], weights[i], 0x80008000);
}

// Of magnitudes, NaN is the largest.
FQ_DEVICE float largest_of_lanes(float magnitude) { return __uint_as_float(__reduce_max_sync(all_lanes, __float_as_uint(magnitude))); }

FQ_DEVICE float peak_of(const float *values, float peak = 0) {
  FQ_EACH(i, 4) peak = max_nan(peak, fabsf(values[i]));
  return peak;
}

// Rounded to nearest, where all is far from the ends of the range. CUDA's division adds a call for those, and spills.
FQ_DEVICE float divided(float a, float b, float inverse) {
  float guess = __fmul_rn(a, inverse);
  return __fmaf_rn(__fmaf_rn(-b, guess, a), inverse, guess);
}

// As the reference's casts choose them. A `given` scale serves if it is positive.
template <class S> struct Scale {
  float scale, multiplier;

  FQ_DEVICE Scale(float amax, float given = 0) {
    constexpr float largest = S::product == in_int8 ? 127 : 448;
    if constexpr (S::power_of_two) {
      scale = __uint_as_float(__float_as_uint(amax) + (0x3fffffff - 0x43e00000) & 0x7f800000);
      multiplier = __uint_as_float(0x7f000000 - __float_as_uint(scale));
    } else if constexpr (S::cast_width > 0) {
      scale = divided(amax, largest, 1 / largest);
      float lessened = amax * 0x1p-8f, inverse = __fdividef(1, lessened);
      multiplier = divided(largest * 0x1p-8f, lessened, __fmaf_rn(__fmaf_rn(-lessened, inverse, 1), inverse, inverse));
    } else {
      scale = given > 0 ? given : __fdiv_rn(amax, largest);
      multiplier = __fdiv_rn(given > 0 ? 1 : largest, given > 0 ? given : amax);
    }
    scale = amax < INFINITY ? scale : NAN;
  }
};

FQ_DEVICE uint32_t halves_of(uint16_t e4m3_pair) {
  __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(e4m3_pair, __NV_E4M3);
  uint32_t word;
  memcpy(&word, &pair, 4);
  return word;
}

// Gives four values' codes, if tokens are cast at all. E4M3's codes also replace the values.
template <class S> FQ_DEVICE uint32_t cast_four(float *values, float multiplier) {
  uint32_t codes = 0;
  FQ_EACH(i, S::cast_width ? 4 : 0) values[i] = __fmul_rn(values[i], multiplier);
  if constexpr (S::product == in_int8) {
    FQ_EACH(i, 4) codes |= uint32_t(int(rintf(fmaxf(fminf(values[i], 127), -128))) & 255) << 8 * i;
  } else if constexpr (S::cast_width != 0) {
    pack<e4m3, 4>(&codes, values);
    unpack<e4m3, 4>(values, &codes);
  }
  return codes;
}

// Writes a slot's operands, of which the thread with a run's number t reads four words from each 16 j + 4 t on. Returns
// the block's scale, if they lack one.
template <class S> FQ_DEVICE float share_block(uint32_t *operands, float *values, float floor, float row_multiplier) {
  uint32_t lane = threadIdx.x % 32, words[2] = {};
  float scale = 1, multiplier = row_multiplier;
  if constexpr (S::cast_width > 0) {
    float amax = peak_of(values, floor);
    if constexpr (S::cast_width == 128) amax = largest_of_lanes(amax);
    FQ_EACH(bit, 4) if (4 << bit < S::cast_width % 128) amax = max_nan(amax, __shfl_xor_sync(all_lanes, amax, 1 << bit));
    Scale<S> own(amax);
    scale = own.scale, multiplier = own.multiplier;
  }
  words[0] = cast_four<S>(values, multiplier);
  if constexpr (S::product == decoded) {
    float paired[] = {values[0] * scale, values[2] * scale, values[1] * scale, values[3] * scale};
    pack<S::operand, 4>(words, paired);
    store<8>(operands + lane / 2 % 4 * 16 + lane / 8 * 4 + lane % 2 * 2, words);
  } else {
    // Here a run is 16 values of each half of the block, so that a load of weights takes whole sectors.
    uint32_t *to = operands + (lane / 16 * 2 + lane / 2 % 2) * 16 + lane / 4 % 4 * 4;
    if constexpr (S::product == in_e4m3) pack<f16, 4>(words, values), store<8>(to + lane % 2 * 2, words);
    else to[lane % 2] = words[0];
  }
  return scale;
}

// The other way, for several tokens at once: a thread casts the 32 values of a block that it will multiply, as
// gemv_weights.cuh takes the weights'. Four lanes have a token.
template <class S> struct Run {
  uint32_t operands[16];
  float scales[2];  // of this thread's two columns of totals

  // Without a `row` they are zeros.
  template <Kind K> static FQ_DEVICE void read(uint32_t *words, const void *x, int stride, int row, int block) {
    constexpr int run = S::product == decoded ? 32 : 16, gap = S::product == decoded ? 16 : 64, half_words = 4 * bytes_of<K>;
    int first = block * 128 + threadIdx.x % 4 * run;
    FQ_EACH(half, 2) {
      FQ_EACH(i, half_words) words[half * half_words + i] = 0;
      auto from = static_cast<const uint8_t *>(x) + (int64_t(row) * stride + first + half * gap) * bytes_of<K>;
      if (row >= 0 && first + half * gap < S::width) load<4 * half_words>(words + half * half_words, from);
    }
  }

  static FQ_DEVICE float peak(const float *values, float floor) {
    float peaks[4] = {floor};
    FQ_EACH(i, 32) peaks[i % 4] = max_nan(peaks[i % 4], fabsf(values[i]));
    return peak_of(peaks);
  }

  FQ_DEVICE void keep_scale(float scale) { FQ_EACH(i, 2) scales[i] = __shfl_sync(all_lanes, scale, (threadIdx.x % 4 * 2 + i) * 4); }

  template <Kind K> FQ_DEVICE void cast(const uint32_t *words, float floor, float row_multiplier = 1) {
    float values[32], scale = 1, multiplier = row_multiplier;
    unpack<K, 32>(values, words);
    if constexpr (S::cast_width > 0) {
      float amax = peak(values, floor);
      FQ_EACH(bit, 2) if (32 << bit < S::cast_width) amax = max_nan(amax, __shfl_xor_sync(all_lanes, amax, 1 << bit));
      Scale<S> own(amax);
      scale = own.scale, multiplier = own.multiplier;
      if constexpr (S::product != decoded) keep_scale(scale);
    }
    uint32_t codes[8];
    FQ_EACH(i, 8) codes[i] = cast_four<S>(values + 4 * i, multiplier);
    if constexpr (S::cast_width == 0 && K == S::operand) {
      FQ_EACH(i, 16) operands[i] = permute(words[i / 4 * 4 + i % 4 / 2], words[i / 4 * 4 + i % 4 / 2 + 2], i % 2 ? 0x7632 : 0x5410);
    } else if constexpr (S::product == decoded) {
      FQ_EACH(i, 16) {
        float pair[] = {values[i / 4 * 8 + i % 4] * scale, values[i / 4 * 8 + i % 4 + 4] * scale};
        pack<S::operand, 2>(operands + i, pair);
      }
    } else if constexpr (S::product == in_e4m3) {
      FQ_EACH(i, 16) operands[i] = halves_of(codes[i / 2] >> i % 2 * 16);
    } else {
      FQ_EACH(i, 8) operands[i / 2 * 4 + i % 2] = codes[i];
    }
  }
};
} // namespace fq::gemv
