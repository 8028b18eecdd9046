// The residual's update and its norm.
#pragma once

#include "rows.h"

// As `reference.steps.add_norm`, for up to two terms.
struct AddNorm {
  Values residual, terms[2], weight;
  Int tokens, width;
  double multiplier, eps;
  Values summed, normed;

  void add(Values term, Int token, float* sum, float* room) const {
    (term + token * width).read(room, width);
    for (Int i = 0; i < width; i++) sum[i] += room[i];
    round_to(residual.dtype, sum, width);
  }

  void run(Int most_threads) const {
    int threads = threads_for(16 * tokens * width, most_threads);
    Scratch scratch(2 * threads, width);
    parallel(tokens, threads, [&](Int token, int thread) {
      float *x = scratch[2 * thread], *room = scratch[2 * thread + 1], factor = multiplier;
      ((terms[0] ? terms[0] : residual) + token * width).read(x, width);
      if (terms[0]) {
        if (terms[1]) add(terms[1], token, x, room);
        for (Int i = 0; i < width; i++) x[i] *= factor;
        round_to(residual.dtype, x, width);
        add(residual, token, x, room);
        (summed + token * width).write(x, width);
      }
      rms_norm(x, width, weight, eps, room);
      (normed + token * width).write(x, width);
    });
  }
};
