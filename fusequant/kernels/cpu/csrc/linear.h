// A layer's product: its tokens' cast, their sort by expert, the tasks that threads share, and the epilogue.
#pragma once

#include <vector>

#include "gemm.h"
#include "gemv.h"

constexpr Int GEMV_TOKENS = 2;  // more are faster through a panel

// A cast and a product, dense or with an expert for each route. With `gated`, a matrix of up's weights follows each
// of gate's, and the result is their SwiGLU. The row of a route that names no expert is left as it is.
struct Linear {
  Values x;
  Int tokens, is_cast;
  Format activations;
  Weights weights;
  const float* input_scale;
  Values bias;
  const int64_t* indices;
  Int routes, experts, gated;
  double clamp;
  DType dtype;
  Values out;

  struct Group {
    Int expert, first, count;  // among the sorted routes
  };

  Int parts() const { return gated ? 2 : 1; }
  Int expert_of(Int route) const {
    return !indices ? 0 : indices[route] >= 0 && indices[route] < experts ? indices[route] : experts;
  }

  // Gate and up read one cast, under the larger of their input scales.
  float given_scale(Int expert) const {
    return input_scale ? *std::max_element(input_scale + expert * parts(), input_scale + (expert + 1) * parts()) : 0;
  }

  // Sorts the routes by expert, and shares each expert's out evenly among as few groups as will do.
  std::vector<Group> sort(std::vector<Int>& order) const {
    std::vector<Int> starts(experts + 2);
    for (Int route = 0; route < routes; route++) starts[expert_of(route) + 1]++;
    std::vector<Group> groups;
    for (Int expert = 0; expert < experts; expert++) {
      Int first = starts[expert], count = starts[expert + 1], end = starts[expert + 1] += first;
      Int size = count ? padded(ceil_div(count, ceil_div(count, TASK_TOKENS)), TILE_TOKENS) : 0;
      for (; first < end; first += size) groups.push_back({expert, first, std::min(size, end - first)});
    }
    for (Int route = 0; route < routes; route++) order[starts[expert_of(route)]++] = route;
    return groups;
  }

  bool takes_gemv(Group group) const { return group.count <= GEMV_TOKENS && GemvInput::serves(weights); }

  GemvInput gemv_input(float* row) const { return GemvInput(row + padded(weights.width), weights); }

  void task(Group group, Int top, const Int* own_routes, float* const* inputs) const {
    Int rows = std::min(TASK_ROWS, weights.rows - top);
    alignas(64) float totals[2][TASK_TOKENS * TASK_ROWS], added[TASK_ROWS];
    for (Int part = 0; part < parts(); part++) {
      Weights own = weights[group.expert * parts() + part];
      std::fill_n(totals[part], group.count * TASK_ROWS, 0.0f);
      if (!takes_gemv(group)) multiply(own, top, rows, inputs, group.count, totals[part]);
      else
        for (Int i = 0; i < group.count; i++)
          gemv_input(inputs[i]).multiply(own, top, rows, totals[part] + i * TASK_ROWS);
      if (bias) {
        (bias + (part * weights.rows + top)).read(added, rows, TASK_ROWS);
        for (Int i = 0; i < group.count * TASK_ROWS; i++) totals[part][i] += added[i % TASK_ROWS];
      }
      if (gated) round_to(dtype, totals[part], group.count * TASK_ROWS);
    }
    Floats limit = splat(clamp);
    for (Int i = 0; i < gated * group.count * TASK_ROWS; i += LANES) {
      Floats gate = load<Floats>(totals[0] + i), up = load<Floats>(totals[1] + i);
      gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
      store(totals[0] + i, gate / (1 + exponential(-gate)) * up);
    }
    for (Int i = 0; i < group.count; i++)
      (out + (own_routes[i] * weights.rows + top)).write(totals[0] + i * TASK_ROWS, rows);
  }

  void run(Int threads) const {
    std::vector<Int> order(routes);
    std::vector<Group> groups = sort(order);
    // A token is cast once, unless its experts each have an input scale.
    Int width = weights.width, casts = input_scale ? routes : tokens, tiles_down = ceil_div(weights.rows, TASK_ROWS);
    std::vector<bool> for_gemv(casts);
    for (Group group : groups)
      for (Int i = 0; i < group.count * takes_gemv(group); i++)
        for_gemv[order[group.first + i] / (routes / casts)] = true;
    bool has_gemv = std::find(for_gemv.begin(), for_gemv.end(), true) != for_gemv.end();
    Scratch cast(casts, padded(width) + has_gemv * GemvInput::room(width));
    parallel(casts, threads_for(8 * casts * width, threads), [&](Int row, int) {
      Int expert = input_scale ? expert_of(row) : 0;
      if (expert == experts) return;
      (x + row / (casts / tokens) * width).read(cast[row], width, padded(width));
      if (!is_cast) as_activations(cast[row], width, activations, dtype, given_scale(expert));
      interleave(cast[row], width, weights);
      if (for_gemv[row]) gemv_input(cast[row]).fill(cast[row], weights);
    });
    std::vector<float*> inputs(routes);
    for (Int i = 0; i < routes; i++) inputs[i] = cast[order[i] / (routes / casts)];
    parallel(groups.size() * tiles_down, threads_for(routes * weights.rows * width, threads), [&](Int index, int) {
      Group group = groups[index / tiles_down];
      task(group, index % tiles_down * TASK_ROWS, &order[group.first], &inputs[group.first]);
    });
  }
};
