// Rows of BF16, FP16 or FP32 values, which every kernel works on in FP32, and the memory and threads that it uses.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "simd.h"

enum DType : Int { BF16, FP16, FP32 };

// Working rows are padded with zeros to a multiple of this, which every block and every decoding step divides.
constexpr Int CHUNK = 128;

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int padded(Int count, Int multiple = CHUNK) { return ceil_div(count, multiple) * multiple; }
constexpr Int size_of(DType dtype) { return dtype == FP32 ? 4 : 2; }

INLINE float from_bf16(uint16_t bits) { return bits_as<float>(uint32_t(bits) << 16); }

INLINE uint16_t to_bf16(float value) {
  uint32_t bits = bits_as<uint32_t>(value);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float from_fp16(uint16_t bits) {
  int32_t fields = bits & 0x7FFF;
  float normal = bits_as<float>((fields << 13) + (fields >= 0x7C00 ? 224 << 23 : 112 << 23));
  return bits_as<float>(bits_as<uint32_t>(fields < 0x400 ? fields * 0x1p-24f : normal) | uint32_t(bits & 0x8000) << 16);
}

INLINE uint16_t to_fp16(float value) {
  float magnitude = std::fabs(value);
  uint32_t fields = bits_as<uint32_t>(magnitude), sign = bits_as<uint32_t>(value) >> 16 & 0x8000;
  uint32_t normal = (fields - (112 << 23) + 0xFFF + (fields >> 13 & 1)) >> 13;
  uint32_t subnormal = bits_as<uint32_t>(magnitude + 0.5f) & 0x7FF;  // 0.5's last place is FP16's
  return sign | (value != value ? 0x7E00 : magnitude < 0x1p-14f ? subnormal : std::min(normal, 0x7C00u));
}

// A tensor's address, as its dtype reads it.
struct Values {
  void* data;
  DType dtype;

  explicit operator bool() const { return data; }
  Values operator+(Int count) const { return {static_cast<char*>(data) + count * size_of(dtype), dtype}; }

  METHOD void prefetch(Int count) const {
    for (Int at = 0; at < count * size_of(dtype); at += 64) __builtin_prefetch(static_cast<char*>(data) + at);
  }

  // The rest of `out`, up to `room`, becomes zero.
  METHOD void read(float* __restrict out, Int count, Int room = 0) const {
    if (dtype != BF16 || count % LANES || room > count) return read_any(out, count, room);
    for (Int i = 0; i < count; i += LANES) store(out + i, widened(static_cast<const uint16_t*>(data) + i) << 16);
  }

  __attribute__((noinline)) void read_any(float* __restrict out, Int count, Int room) const {
    const uint16_t* halves = static_cast<const uint16_t*>(data);
    if (dtype == BF16)
      for (Int i = 0; i < count; i++) out[i] = from_bf16(halves[i]);
    if (dtype == FP16)
      for (Int i = 0; i < count; i++) out[i] = from_fp16(halves[i]);
    if (dtype == FP32) std::memcpy(out, data, 4 * count);
    if (room > count) std::fill(out + count, out + room, 0.0f);
  }

  void write(const float* __restrict values, Int count) const {
    uint16_t* halves = static_cast<uint16_t*>(data);
    if (dtype == BF16)
      for (Int i = 0; i < count; i++) halves[i] = to_bf16(values[i]);
    if (dtype == FP16)
      for (Int i = 0; i < count; i++) halves[i] = to_fp16(values[i]);
    if (dtype == FP32) std::memcpy(data, values, 4 * count);
  }
};

static void round_to(DType dtype, float* values, Int count) {
  if (dtype == BF16)
    for (Int i = 0; i < count; i++) values[i] = from_bf16(to_bf16(values[i]));
  if (dtype == FP16)
    for (Int i = 0; i < count; i++) values[i] = from_fp16(to_fp16(values[i]));
}

// Within an ulp or so. Results below 2^-125 are zero.
INLINE Floats exponential(Floats x) {
  Floats clamped = x > 89 ? splat(89) : x, shifted = multiply_add(clamped, splat(1.44269504f), splat(0x1.8p23f));
  Floats n = shifted - 0x1.8p23f;
  Floats r = multiply_add(n, splat(-0x1.7f7d1cp-20f), multiply_add(n, splat(-0x1.62e4p-1f), clamped));
  Floats series = splat(1 / 5040.0f);
  UNROLL for (float factorial : {720, 120, 24, 6, 2, 1, 1}) series = multiply_add(series, r, splat(1 / factorial));
  return x < -86.5f ? Floats{} : series * Floats((Words(shifted) + 126) << 23) * 2;
}

// values[i] = function(values[i]), by whole vectors.
template <class Function> INLINE void map(float* values, Int count, const Function& function) {
  for (Int i = 0; i < count; i += LANES) store(values + i, function(load<Floats>(values + i)));
}

// As `reference.fused.rms_norm`, in place. `weights` is room for `count` values.
static void rms_norm(float* x, Int count, Values weight, float eps, float* weights) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Int i = 0; i < count; i++) sum += double(x[i]) * x[i];
  float factor = 1 / std::sqrt(float(sum / count) + eps);
  for (Int i = 0; i < count; i++) x[i] *= factor;
  round_to(weight.dtype, x, count);
  weight.read(weights, count);
  for (Int i = 0; i < count; i++) x[i] *= weights[i];
  round_to(weight.dtype, x, count);
}

// Uninitialized rows that start on cache lines. Their stride is no power of two, so they don't share a cache's sets.
// Make them before threads start: an exception can't leave a parallel region.
class Scratch {
  struct Free {
    void operator()(float* data) const { ::operator delete(data, std::align_val_t(64)); }
  };
  std::unique_ptr<float, Free> data;

 public:
  const Int stride;

  Scratch(Int rows, Int width) : stride(padded(width) + 16) {
    data.reset(static_cast<float*>(::operator new(4 * rows * stride, std::align_val_t(64))));
  }

  float* operator[](Int row) const { return data.get() + row * stride; }
};

// Waking a thread costs about as much as this many multiplications.
constexpr Int LEAST_WORK = 1 << 16;

INLINE int threads_for(Int work, Int most) { return std::clamp<Int>(work / LEAST_WORK, 1, most); }

// Calls body(index, thread) for each index, on PyTorch's own pool where that is OpenMP's. A thread takes half of its
// share of what is left at a time. With all of it, as in a guided schedule, one slow core holds up the others.
template <class Body>
void parallel(Int count, int threads, const Body& body) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    std::atomic<Int> next = 0;
#pragma omp parallel num_threads(threads)
    {
      KeepSubnormals keep;
      for (Int index = next; index < count; index = next) {
        Int end = index + ceil_div(count - index, 2 * threads);
        if (next.compare_exchange_weak(index, end))
          for (; index < end; index++) body(index, omp_get_thread_num());
      }
    }
    return;
  }
#endif
  KeepSubnormals keep;
  for (Int index = 0; index < count; index++) body(index, 0);
}
