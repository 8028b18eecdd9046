// Attention, as in `reference.steps`.
#pragma once

#include "gemm.h"
#include "gemv.h"

constexpr Int PAGE_SIZE = 64;
static_assert(PAGE_SIZE == TASK_ROWS, "a page's scores are a task's totals");

constexpr int COLUMNS = 4 * LANES;  // of a weighted sum, at a time

// sums[t][first, first + width) += Σ factors[t][i] × rows[i], where rows of `factors` are PAGE_SIZE apart.
template <int TOKENS = TILE_TOKENS>
void accumulate(float* const* sums, Int tokens, Int first, Int width, const float* factors, const float* rows,
                Int stride, Int count) {
  for (; tokens >= TOKENS; tokens -= TOKENS, sums += TOKENS, factors += TOKENS * PAGE_SIZE)
    for (Int column = 0; column < width; column += COLUMNS) {
      Floats own[TOKENS][4] = {};
      for (Int i = 0; i < count; i++) {
        Floats factor[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) factor[t] = splat(factors[t * PAGE_SIZE + i]);
        UNROLL for (int v = 0; v < 4; v++) {
          Floats value = load<Floats>(rows + i * stride + column + v * LANES);
          UNROLL for (int t = 0; t < TOKENS; t++) own[t][v] = multiply_add(factor[t], value, own[t][v]);
        }
      }
      UNROLL for (int t = 0; t < TOKENS; t++)
        UNROLL for (int v = 0; v < 4; v++) {
          float* at = sums[t] + first + column + v * LANES;
          store(at, load<Floats>(at) + own[t][v]);
        }
    }
  if constexpr (TOKENS > 1) accumulate<TOKENS - 1>(sums, tokens, first, width, factors, rows, stride, count);
}

struct AbsorbQueries {
  static constexpr Int TOKENS = 16;  // share a decoded panel

  Values queries;
  Int tokens, heads, width, key_width;
  Weights weights;
  Values out;

  void task(Int head, Int first_token, const Scratch& scratch, Int base) const {
    Int count = std::min(TOKENS, tokens - first_token), latent = weights.width, rest = width - key_width;
    auto at = [&](Int t) { return (first_token + t) * heads + head; };
    float* sums[TOKENS];
    for (Int t = 0; t < count; t++) std::fill_n(sums[t] = scratch[base + t], padded(latent), 0.0f);
    alignas(64) float panel[TILE_ROWS * PANEL_STRIDE], factors[TOKENS * PAGE_SIZE];
    for (Int first = 0; first < latent; first += SEGMENT)
      for (Int row = 0; row < key_width; row += TILE_ROWS) {
        Int rows = std::min<Int>(TILE_ROWS, key_width - row), values = std::min(SEGMENT, latent - first);
        decode_panel(weights, head * (weights.rows / heads) + row, rows, first, values, panel);
        for (Int t = 0; t < count; t++) (queries + (at(t) * width + row)).read(factors + t * PAGE_SIZE, rows);
        accumulate(sums, count, first, padded(values), factors, panel, PANEL_STRIDE, rows);
      }
    for (Int t = 0; t < count; t++) {
      float *x = sums[t], factor = weights.factor();
      interleave<true>(x, latent, weights);
      for (Int i = 0; i < latent; i++) x[i] *= factor;
      (queries + (at(t) * width + key_width)).read(x + latent, rest);
      (out + at(t) * (latent + rest)).write(x, latent + rest);
    }
  }

  void run(Int most_threads) const {
    int threads = threads_for(tokens * heads * key_width * weights.width, most_threads);
    Scratch scratch(TOKENS * threads, weights.width + width);
    parallel(ceil_div(tokens, TOKENS) * heads, threads, [&](Int index, int thread) {
      task(index % heads, index / heads * TOKENS, scratch, thread * TOKENS);
    });
  }
};

// An online softmax for queries that share their keys, which come a page at a time.
class Softmax {
  const Int key_width, value_width, keys_end, values_at, columns, stride, count;
  float *const page, *queries[TASK_TOKENS], *mixed[TASK_TOKENS], row_max[TASK_TOKENS], row_sum[TASK_TOKENS];

 public:
  static constexpr Int ROWS = PAGE_SIZE + 2 * TASK_TOKENS;  // of scratch
  static Int room(Int key_width, Int value_width) { return padded(key_width, LANES) + padded(value_width, COLUMNS); }

  // A `latent` key begins with its own value.
  Softmax(const Scratch& scratch, int thread, Int count, Int key_width, Int value_width, bool latent)
      : key_width(key_width), value_width(value_width), keys_end(padded(key_width, LANES)),
        values_at(latent ? 0 : keys_end), columns(padded(value_width, COLUMNS)), stride(scratch.stride),
        count(count), page(scratch[thread * ROWS]) {
    for (Int q = 0; q < count; q++) {
      queries[q] = page + (PAGE_SIZE + 2 * q) * stride, mixed[q] = queries[q] + stride;
      std::fill_n(mixed[q], columns, 0.0f);
      row_max[q] = -1e30f, row_sum[q] = 0;  // finite, for a query that sees nothing
    }
  }

  void set_query(Int q, Values query) { query.read(queries[q], key_width, keys_end); }

  // The last `shared` values of the key are `common`'s.
  void set_key(Int k, Values key, Values value, Values common = {}, Int shared = 0) {
    float* row = page + k * stride;
    key.read(row, key_width - shared, values_at ? keys_end : std::max(keys_end, columns));
    if (shared) common.read(row + key_width - shared, shared);
    if (values_at) value.read(row + values_at, value_width, columns);
  }

  // seen(q) gives the first and the end of the keys that a query sees.
  template <class Seen> void attend(Int keys, float scale, const Seen& seen) {
    Int whole = padded(keys, TILE_ROWS);
    for (Int k = keys; k < whole; k++) std::fill_n(page + k * stride, std::max(keys_end, values_at + columns), 0.0f);
    alignas(64) float scores[TASK_TOKENS * PAGE_SIZE];
    std::fill_n(scores, count * PAGE_SIZE, 0.0f);
    for (Int k = 0; k < whole; k += TILE_ROWS)
      tiles(page + k * stride, stride, queries, count, 0, keys_end, scores + k);
    for (Int q = 0; q < count; q++) {
      auto [first, end] = seen(q);
      Floats own[PAGE_SIZE / LANES], most = splat(row_max[q]), sum = {};
      UNROLL for (int v = 0; v < PAGE_SIZE / LANES; v++) {
        Ints key = lane_numbers() + v * LANES;
        own[v] = load<Floats>(scores + q * PAGE_SIZE + v * LANES) * scale;
        own[v] = (key >= int32_t(first)) & (key < int32_t(end)) ? own[v] : splat(-INFINITY);
        most = own[v] > most ? own[v] : most;
      }
      float new_max = max_of(most);
      UNROLL for (int v = 0; v < PAGE_SIZE / LANES; v++) {
        sum += own[v] = exponential(own[v] - new_max);
        store(scores + q * PAGE_SIZE + v * LANES, own[v]);
      }
      if (new_max > row_max[q]) {
        float rescale = std::exp(row_max[q] - new_max);
        for (Int i = 0; i < columns; i += LANES) store(mixed[q] + i, load<Floats>(mixed[q] + i) * rescale);
        row_max[q] = new_max, row_sum[q] *= rescale;
      }
      row_sum[q] += sum_of(sum);
    }
    accumulate(mixed, count, 0, columns, scores, page + values_at, stride, keys);
  }

  // Rows that are free once all keys are in.
  float* spare() const { return page; }

  float log_sum(Int q) const { return row_sum[q] == 0 ? row_max[q] : row_max[q] + std::log(row_sum[q]); }

  // Padded. Call it once.
  float* result(Int q) {
    if (row_sum[q] != 0)
      for (Int i = 0; i < value_width; i++) mixed[q][i] /= row_sum[q];
    std::fill(mixed[q] + value_width, mixed[q] + padded(value_width), 0.0f);
    return mixed[q];
  }
};

// A task is some of a token's heads that share a key.
struct DecodeAttention {
  static constexpr Int AHEAD = 24;  // keys; one head's lie too far apart for the hardware's prefetcher

  Values queries, cache;
  Int tokens, heads, key_heads, key_width, width, window;
  const int32_t *block_table, *seq_lens;
  Int pages;
  double scale;
  Weights expansion;  // if it has codes, the cache holds latents
  Values out;

  Int row_width() const { return expansion.codes ? key_width : key_width + width; }
  Int value_width() const { return expansion.codes ? expansion.width : width; }

  void finish(float* mixed, float* room, Int head, Values result) const {
    if (!expansion.codes) return result.write(mixed, width);
    interleave(mixed, value_width(), expansion);
    GemvInput input(room, expansion);
    input.fill(mixed, expansion);
    for (Int row = 0, top = (head + 1) * (expansion.rows / heads) - width; row < width; row += TASK_ROWS) {
      Int rows = std::min(TASK_ROWS, width - row);
      float totals[TASK_ROWS] = {};
      if (GemvInput::serves(expansion)) input.multiply(expansion, top + row, rows, totals);
      else multiply(expansion, top + row, rows, &mixed, 1, totals);
      (result + row).write(totals, rows);
    }
  }

  void task(Int token, Int head, Int count, Softmax softmax) const {
    for (Int q = 0; q < count; q++) softmax.set_query(q, queries + (token * heads + head + q) * key_width);
    Int end = seq_lens[token], key_head = head / (heads / key_heads);
    auto row_of = [&](uint64_t at) {
      Int slot = block_table[token * pages + at / PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE;
      return cache + (slot * key_heads + key_head) * row_width();
    };
    for (Int start = window ? std::max<Int>(0, end - window) : 0, keys; start < end; start += keys) {
      keys = std::min(end, padded(start + 1, PAGE_SIZE)) - start;
      for (Int k = 0; k < keys; k++) {
        Values row = row_of(start + k);
        softmax.set_key(k, row, row + key_width);
        if (start + k + AHEAD < end) row_of(start + k + AHEAD).prefetch(row_width());
      }
      softmax.attend(keys, scale, [&](Int) { return std::pair<Int, Int>(0, keys); });
    }
    for (Int q = 0; q < count; q++)
      finish(softmax.result(q), softmax.spare(), head + q, out + (token * heads + head + q) * width);
  }

  void run(Int most_threads) const {
    Int keys = 0, group = heads / key_heads;
    for (Int token = 0; token < tokens; token++) keys += seq_lens[token] + (expansion.codes ? width : 0);
    int threads = threads_for(2 * keys * heads * row_width(), most_threads);
    Int size = ceil_div(group, std::max(ceil_div(threads, tokens * key_heads), ceil_div(group, TASK_TOKENS)));
    Int splits = ceil_div(group, size);
    Scratch scratch(threads * Softmax::ROWS, Softmax::room(key_width, expansion.codes ? 0 : width));
    parallel(tokens * key_heads * splits, threads, [&](Int index, int thread) {
      Int first = index % splits * size, count = std::min(size, group - first), key_head = index / splits % key_heads;
      Softmax softmax(scratch, thread, count, key_width, value_width(), expansion.codes);
      task(index / splits / key_heads, key_head * group + first, count, softmax);
    });
  }
};

// A task is a run of one request's queries that share a key, counted by token and then by head.
struct PrefillAttention {
  struct Heads {
    Values values;
    Int token_stride, head_stride;

    Values at(Int token, Int head) const { return values + (token * token_stride + head * head_stride); }
  };

  struct Span {
    int32_t first_query, queries, first_key, keys, offset;
  };

  Heads queries, keys, common, values;
  Int heads, key_heads, key_width, shared, width, window;
  const Span* spans;
  Int requests;
  double scale;
  Values out;
  float* log_sums;

  void task(Span span, Int key_head, Int first, Int count, Softmax softmax) const {
    Int group = heads / key_heads;
    auto token = [&](Int q) { return span.first_query + (first + q) / group; };
    auto head = [&](Int q) { return key_head * group + (first + q) % group; };
    auto end = [&](Int q) { return (first + q) / group + span.offset + 1; };
    auto start = [&](Int q) { return window ? std::max<Int>(0, end(q) - window) : 0; };
    for (Int q = 0; q < count; q++) softmax.set_query(q, queries.at(token(q), head(q)));
    for (Int top = start(0), bottom = std::min<Int>(span.keys, end(count - 1)); top < bottom; top += PAGE_SIZE) {
      Int size = std::min(PAGE_SIZE, bottom - top);
      for (Int k = 0, at = span.first_key + top; k < size; k++, at++)
        softmax.set_key(k, keys.at(at, key_head), values.at(at, key_head), common.at(at, 0), shared);
      softmax.attend(size, scale, [&](Int q) {
        return std::pair(std::max<Int>(0, start(q) - top), std::min(size, end(q) - top));
      });
    }
    for (Int q = 0; q < count; q++) {
      (out + (token(q) * heads + head(q)) * width).write(softmax.result(q), width);
      log_sums[token(q) * heads + head(q)] = softmax.log_sum(q);
    }
  }

  void run(Int threads) const {
    Scratch scratch(threads * Softmax::ROWS, Softmax::room(key_width, width));
    for (const Span* span = spans; span < spans + requests; span++) {
      Int rows = span->queries * (heads / key_heads), runs = ceil_div(rows, TASK_TOKENS);
      Int work = Int(span->queries) * span->keys * heads * key_width;
      parallel(key_heads * runs, threads_for(work, threads), [&](Int index, int thread) {
        Int first = index % runs * TASK_TOKENS, count = std::min(TASK_TOKENS, rows - first);
        task(*span, index / runs, first, count, Softmax(scratch, thread, count, key_width, width, false));
      });
    }
  }
};
