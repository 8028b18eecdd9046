// Norms of queries and keys, rope, and the write to the cache, as `reference.steps.rope_and_store`.
#pragma once

#include "casts.h"

enum Pairing : Int { HALVES, PAIRS, PAIRS_TO_HALVES };

struct RopeAndStore {
  struct Heads {
    Values rows, norm;
    Int count, width, normed, rotated_from;
  };

  Heads query, key;
  Values values;  // or none, beside a latent key
  Int tokens, rotated;
  Pairing pairing;
  Format cast;
  const float* input_scale;
  double eps;
  const int32_t *positions, *slots;
  const float* cos_sin_cache;
  Values cache, out;

  void prepare(const Heads& heads, Int token, Int head, float* x, float* room) const {
    (heads.rows + (token * heads.count + head) * heads.width).read(x, heads.width);
    if (heads.norm) rms_norm(x, heads.normed, heads.norm, eps, room);
    Int half = rotated / 2, step = pairing == HALVES ? 1 : 2, out_step = pairing == PAIRS ? 2 : 1;
    const float *cos = cos_sin_cache + positions[token] * rotated, *sin = cos + half;
    const float *a = room, *b = a + (step == 1 ? half : 1);
    float *first = x + heads.rotated_from, *second = first + (out_step == 1 ? half : 1);
    std::copy_n(first, rotated, room);
    for (Int i = 0; i < half; i++) {
      first[i * out_step] = a[i * step] * cos[i] - b[i * step] * sin[i];
      second[i * out_step] = b[i * step] * cos[i] + a[i * step] * sin[i];
    }
  }

  void store_key(Int token, Int head, float* x, float* room) const {
    Values row = cache + (slots[token] * key.count + head) * key.width * (values ? 2 : 1);
    if (values) {
      Values value = values + (token * key.count + head) * key.width;
      std::memcpy((row + key.width).data, value.data, key.width * size_of(value.dtype));
    } else {
      Values{x, FP32}.read(room, key.normed, padded(key.normed));
      as_activations(room, key.normed, cast, cache.dtype, input_scale ? *input_scale : 0);
      std::copy_n(room, key.normed, x);
    }
    row.write(x, key.width);
  }

  void run(Int most_threads) const {
    int threads = threads_for(16 * tokens * query.count * query.width, most_threads);
    Scratch scratch(2 * threads, std::max(query.width, key.width));
    parallel(tokens, threads, [&](Int token, int thread) {
      float *x = scratch[2 * thread], *room = scratch[2 * thread + 1];
      for (Int head = 0; head < query.count; head++) {
        prepare(query, token, head, x, room);
        (out + (token * query.count + head) * query.width).write(x, query.width);
      }
      for (Int head = 0; head < key.count; head++) {
        prepare(key, token, head, x, room);
        store_key(token, head, x, room);
      }
    });
  }
};
