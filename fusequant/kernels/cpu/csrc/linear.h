// A layer's product: its tokens' cast, their sort by expert, the tasks that threads share, and the epilogue.
#pragma once

#include <vector>

#include "gemm.h"
#include "gemv.h"
#ifdef FQ_AMX
#include "amx.h"
#endif
#ifdef FQ_TILES
#include "bf16_gemm.h"
#endif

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
      Int size = count ? padded(ceil_div(count, ceil_div(count, TASK_TOKENS)), TOKEN_MULTIPLE) : 0;
      for (; first < end; first += size) groups.push_back({expert, first, std::min(size, end - first)});
    }
    for (Int route = 0; route < routes; route++) order[starts[expert_of(route)]++] = route;
    return groups;
  }

  bool takes_gemv(Group group) const { return group.count <= GEMV_TOKENS && GemvInput::serves(weights); }

  GemvInput gemv_input(float* row) const { return GemvInput(row + padded(weights.width), weights); }

  // product(matrix, rows, totals) gives totals[token][TASK_ROWS].
  template <class Product> void task(Group group, Int top, const Int* order, const Product& product) const {
    Int rows = std::min(TASK_ROWS, weights.rows - top);
    alignas(64) float totals[2][TASK_TOKENS * TASK_ROWS], added[TASK_ROWS];
    for (Int part = 0; part < parts(); part++) {
      product(weights[group.expert * parts() + part], rows, totals[part]);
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
      (out + (order[group.first + i] * weights.rows + top)).write(totals[0] + i * TASK_ROWS, rows);
  }

  // A token is cast once, unless its experts each have an input scale.
  Int casts() const { return input_scale ? routes : tokens; }
  Int cast_of(Int route) const { return route / (routes / casts()); }

  // Calls body(cast, given scale, row) for each cast that is `wanted`, with its token in its own of `rows`.
  template <class Body>
  void cast_each(const std::vector<bool>& wanted, const Scratch& rows, Int threads, const Body& body) const {
    Int width = weights.width;
    parallel(casts(), threads_for(8 * casts() * width, threads), [&](Int cast, int) {
      if (!wanted[cast]) return;
      (x + cast / (casts() / tokens) * width).read(rows[cast], width, padded(width));
      body(cast, given_scale(input_scale ? expert_of(cast) : 0), rows[cast]);
    });
  }

  // Which casts the groups read.
  std::vector<bool> read_by(const std::vector<Group>& groups, const Int* order, bool gemv_only = false) const {
    std::vector<bool> read(casts());
    for (Group group : groups)
      if (!gemv_only || takes_gemv(group))
        for (Int i = 0; i < group.count; i++) read[cast_of(order[group.first + i])] = true;
    return read;
  }

  std::vector<float*> inputs_in(const Scratch& rows, const Int* order) const {
    std::vector<float*> inputs(routes);
    for (Int i = 0; i < routes; i++) inputs[i] = rows[cast_of(order[i])];
    return inputs;
  }

  // Calls body(group, top, thread) for each task.
  template <class Body> void share(const std::vector<Group>& groups, Int threads, const Body& body) const {
    Int down = ceil_div(weights.rows, TASK_ROWS);
    parallel(groups.size() * down, threads_for(routes * weights.rows * weights.width, threads),
             [&](Int index, int thread) { body(groups[index / down], index % down * TASK_ROWS, thread); });
  }

  void in_fp32(const std::vector<Group>& groups, const Int* order, Int threads) const {
    Int width = weights.width;
    std::vector<bool> for_gemv = read_by(groups, order, true);
    bool has_gemv = std::find(for_gemv.begin(), for_gemv.end(), true) != for_gemv.end();
    Scratch rows(casts(), padded(width) + has_gemv * GemvInput::room(width));
    cast_each(read_by(groups, order), rows, threads, [&](Int cast, float given, float* row) {
      if (!is_cast) as_activations(row, width, activations, dtype, given);
      interleave(row, width, weights);
      if (for_gemv[cast]) gemv_input(row).fill(row, weights);
    });
    std::vector<float*> inputs = inputs_in(rows, order);
    share(groups, threads, [&](Group group, Int top, int) {
      task(group, top, order, [&](const Weights& own, Int count, float* totals) {
        std::fill_n(totals, group.count * TASK_ROWS, 0.0f);
        if (!takes_gemv(group)) return multiply(own, top, count, &inputs[group.first], group.count, totals);
        for (Int i = 0; i < group.count; i++)
          gemv_input(inputs[group.first + i]).multiply(own, top, count, totals + i * TASK_ROWS);
      });
    });
  }

#ifdef FQ_TILES
  // Takes those of the groups that tiles serve. A thread's tasks mostly follow each other, so it keeps their tokens.
  void in_bf16(std::vector<Group>& all, const Int* order, Int threads) const {
    if (is_cast || !Bf16Tokens::serves(weights, activations, dtype == BF16 || x.dtype == BF16)) return;
    auto rest = std::stable_partition(all.begin(), all.end(), [](Group group) { return group.count < LEAST_TILED; });
    std::vector<Group> groups(rest, all.end());
    if (groups.empty()) return;
    all.erase(rest, all.end());
    Scratch rows(casts(), Bf16Tokens::token_room(weights.width)), kept(threads, Bf16Tokens::room(weights.width));
    cast_each(read_by(groups, order), rows, threads,
              [&](Int, float given, float* row) { Bf16Tokens::cast(row, weights, activations, given); });
    std::vector<float*> inputs = inputs_in(rows, order);
    std::vector<Int> firsts(threads, -1);
    share(groups, threads, [&](Group group, Int top, int thread) {
      Bf16Tokens tiles(kept[thread], weights.width, group.count);
      if (std::exchange(firsts[thread], group.first) != group.first) tiles.fill(&inputs[group.first]);
      task(group, top, order,
           [&](const Weights& own, Int count, float* totals) { tiles.multiply(own, activations, top, count, totals); });
    });
  }
#endif

  void run(Int threads) const {
    std::vector<Int> order(routes);
    std::vector<Group> groups = sort(order);
#ifdef FQ_TILES
    in_bf16(groups, order.data(), threads);
#endif
    if (!groups.empty()) in_fp32(groups, order.data(), threads);
  }
};
