// Choosing a token's experts, and summing their results.
#pragma once

#include <numeric>
#include <vector>

#include "rows.h"

enum Scoring : Int { SOFTMAX, SIGMOID, SQRTSOFTPLUS };

// As `reference.steps.route`.
struct Route {
  float *logits, *bias;
  Int tokens, experts;
  Scoring scoring;
  Int top_k, groups, top_groups, group_top, normalized;
  double factor;
  DType rounding;
  int64_t* indices;
  float* weights;

  void score(float* scores) const {
    round_to(rounding, scores, experts);
    if (scoring == SOFTMAX) {
      float most = *std::max_element(scores, scores + experts);
      map(scores, experts, [&](Floats x) { return exponential(x - most); });
      float sum = std::accumulate(scores, scores + experts, 0.0);
      for (Int e = 0; e < experts; e++) scores[e] /= sum;
    } else if (scoring == SIGMOID) {
      map(scores, experts, [](Floats x) { return 1 / (1 + exponential(-x)); });
    } else {
      for (Int e = 0; e < experts; e++) scores[e] = scores[e] > 20 ? scores[e] : std::log1p(std::exp(scores[e]));
      round_to(rounding, scores, experts);
      for (Int e = 0; e < experts; e++) scores[e] = std::sqrt(scores[e]);
      round_to(rounding, scores, experts);
    }
  }

  // Puts the `best` of `count` first in `order`. Of equal scores, the first wins, and NaN is the worst.
  static void rank(float* scores, Int count, Int best, Int* order) {
    std::replace_if(scores, scores + count, [](float score) { return score != score; }, -INFINITY);
    std::iota(order, order + count, 0);
    std::partial_sort(order, order + best, order + count,
                      [&](Int a, Int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); });
  }

  void keep_best_groups(float* choice, float* sums, Int* order) const {
    Int size = experts / groups;
    for (Int group = 0; group < groups; group++) {
      rank(choice + group * size, size, group_top, order);
      sums[group] = 0;
      for (Int i = 0; i < group_top; i++) sums[group] += choice[group * size + order[i]];
    }
    rank(sums, groups, groups, order);
    for (Int i = top_groups; i < groups; i++) std::fill_n(choice + order[i] * size, size, -INFINITY);
  }

  void run(Int most_threads) const {
    int threads = threads_for(64 * tokens * experts, most_threads);
    Scratch scratch(3 * threads, experts);
    std::vector<Int> orders(threads * experts);
    parallel(tokens, threads, [&](Int token, int thread) {
      float *scores = scratch[3 * thread], *choice = scratch[3 * thread + 1], *own = weights + token * top_k, sum = 0;
      Int* order = &orders[thread * experts];
      Values{logits + token * experts, FP32}.read(scores, experts, padded(experts, LANES));
      score(scores);
      for (Int e = 0; e < experts; e++) choice[e] = bias ? scores[e] + bias[e] : scores[e];
      if (top_groups < groups) keep_best_groups(choice, scratch[3 * thread + 2], order);
      rank(choice, experts, top_k, order);
      for (Int i = 0; i < top_k; i++) sum += own[i] = scores[indices[token * top_k + i] = order[i]];
      for (Int i = 0; i < top_k; i++) own[i] = (normalized ? own[i] / (sum + 1e-20f) : own[i]) * float(factor);
      round_to(rounding, own, top_k);
    });
  }
};

// The weighted sum of each token's rows, without those whose route names no expert.
struct Combine {
  Values rows, weights;
  const int64_t* indices;
  Int tokens, top_k, width, experts;
  Values out;

  void run(Int most_threads) const {
    int threads = threads_for(4 * tokens * top_k * width, most_threads);
    Scratch scratch(2 * threads, width);
    parallel(tokens, threads, [&](Int token, int thread) {
      float *sum = scratch[2 * thread], *row = scratch[2 * thread + 1], weight;
      std::fill_n(sum, width, 0.0f);
      for (Int route = token * top_k; route < (token + 1) * top_k; route++) {
        if (indices[route] < 0 || indices[route] >= experts) continue;
        (weights + route).read(&weight, 1);
        (rows + route * width).read(row, width);
        for (Int i = 0; i < width; i++) sum[i] += row[i] * weight;
      }
      (out + token * width).write(sum, width);
    });
  }
};
