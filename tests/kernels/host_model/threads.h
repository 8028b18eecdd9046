// Runs a CUDA thread block on the host: each thread is a fiber that yields at barriers and shuffles.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#undef __global__
#undef __shared__
#undef __align__
#undef __launch_bounds__
#define __global__
#define __shared__
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

using uint = unsigned;
using uchar = unsigned char;
using bfloat16_t = __nv_bfloat16;
using half_t = __half;
using fp8_e4_t = uint8_t;

static uint3 threadIdx, blockIdx, gridDim;

namespace host {
alignas(1024) static uchar shared_memory[1 << 18];
static int shared_bytes;
static const char *fault;
struct Barrier {
  int arrived = 0, generation = 0;
};
static ucontext_t scheduler, fibers[1024];
static Barrier block_barrier, warp_barriers[32];
static uint64_t exchange[1024];
static int threads;
static long progress;
static bool finished[1024];
static std::function<void()> body;
static bool (*when_stuck)();  // gives whether it found something to do
static void (*after_block)();

static void wait(Barrier &barrier, int count) {
  int generation = barrier.generation;
  ++progress;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.generation;
  while (barrier.generation == generation) swapcontext(&fibers[threadIdx.x], &scheduler);
}

template <class T> T shuffle(T value, int lane) {
  int warp = threadIdx.x / 32;
  memcpy(&exchange[threadIdx.x], &value, sizeof value);
  wait(warp_barriers[warp], 32);
  if (lane >= 0) memcpy(&value, &exchange[warp * 32 + lane], sizeof value);
  wait(warp_barriers[warp], 32);
  return value;
}

static void thread_main() {
  body();
  finished[threadIdx.x] = true, ++progress;
}

// Returns what went wrong, or null.
static const char *run(const int *shape, std::function<void()> kernel) {
  constexpr int stack = 1 << 16;
  static std::vector<char> stacks(1024 * stack);
  fault = nullptr, shared_bytes = shape[4];
  body = kernel, threads = shape[3], gridDim = {uint(shape[0]), uint(shape[1]), uint(shape[2])};
  for (long block = 0; block < long(shape[0]) * shape[1] * shape[2]; ++block) {
    blockIdx = {uint(block % shape[0]), uint(block / shape[0] % shape[1]), uint(block / shape[0] / shape[1])};
    memset(shared_memory, 0x7f, shared_bytes);
    for (int t = 0; t < threads; ++t) {
      getcontext(&fibers[t]);
      fibers[t].uc_stack = {&stacks[t * stack], 0, stack}, fibers[t].uc_link = &scheduler, finished[t] = false;
      makecontext(&fibers[t], thread_main, 0);
    }
    for (int running = threads; running;) {
      long before = progress;
      for (int t = threads; t--;) {
        if (finished[t]) continue;
        threadIdx = {uint(t), 0, 0};
        swapcontext(&scheduler, &fibers[t]);
        running -= finished[t];
      }
      if (progress == before && !(when_stuck && when_stuck())) return "threads of one block disagree on a barrier";
    }
    if (after_block) after_block();
  }
  return fault;
}

template <class To, class From> To bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
} // namespace host

inline void __syncthreads() { host::wait(host::block_barrier, host::threads); }
template <class T> T __shfl_xor_sync(uint, T v, int mask, int) { return host::shuffle(v, threadIdx.x % 32 ^ mask); }
template <class T> T __shfl_up_sync(uint, T v, int by, int) { return host::shuffle(v, int(threadIdx.x % 32) - by); }
template <class T> T __shfl_sync(uint, T v, int lane, int) { return host::shuffle(v, lane); }
inline void __syncwarp() { host::wait(host::warp_barriers[threadIdx.x / 32], 32); }
#define __popcll __builtin_popcountll
#define __ffsll __builtin_ffsll
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T> T atomicAdd(T *total, T value) { return (*total += value) - value; }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
// Folds the values of a warp's lanes, in their order.
template <class Fold> uint over_lanes(uint own, Fold fold) {
  uint result = 0;
  host::exchange[threadIdx.x] = own;
  __syncwarp();
  for (int lane = 0; lane < 32; ++lane) result = fold(result, uint(host::exchange[threadIdx.x / 32 * 32 + lane]), lane);
  __syncwarp();
  return result;
}
inline uint __reduce_max_sync(uint, uint v) { return over_lanes(v, [](uint a, uint b, int) { return max(a, b); }); }
inline uint __ballot_sync(uint, bool v) { return over_lanes(v, [](uint a, uint b, int lane) { return a | b << lane; }); }
inline uint __match_any_sync(uint, uint v) { return over_lanes(v, [=](uint a, uint b, int lane) { return a | uint(b == v) << lane; }); }
inline int __popc(uint v) { return __builtin_popcount(v); }
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}
inline float __int_as_float(int x) { return host::bits<float>(x); }
inline float __uint_as_float(uint x) { return host::bits<float>(x); }
// A GPU's arithmetic gives one NaN, whose sign is clear; x86 keeps or sets the sign.
inline uint __float_as_uint(float x) { return x != x ? 0x7fffffff : host::bits<uint>(x); }
inline uint __funnelshift_l(uint low, uint high, int by) { return high << by | low >> (32 - by); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
