// Instructions run at once, in kernel order. On the chip the pipes run side by side, so each has a vector clock, and
// an access is a fault unless the flags put it after every conflicting access of the other pipes.
#include "core.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int64_t CAPACITY = 248 * 1024, BLOCK = 32, MOST_BURSTS = 4095;
constexpr int EVENTS = 8;
constexpr uint8_t POISON = 0xFF;  // NaN in every floating-point type

using Clock = std::array<uint32_t, PIPE_COUNT>;
Clock clocks[PIPE_COUNT];
std::optional<Clock> flags[PIPE_COUNT][PIPE_COUNT][EVENTS];
uint32_t read_at[PIPE_COUNT][CAPACITY], written_at[PIPE_COUNT][CAPACITY];

// Within a vector function, loads may overtake stores unless a barrier stands between them.
uint32_t barriers, stored_after[CAPACITY];

struct Tensor {
  uint8_t* start;
  int64_t size;
  std::vector<bool> written;
};
std::vector<Tensor> tensors;
int64_t allocated;

void require(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(fault);
}

uint32_t latest(const uint32_t* times, int64_t count) {
  uint32_t result = 0;
  for (int64_t i = 0; i < count; ++i) result = std::max(result, times[i]);
  return result;
}

int64_t access(Pipe pipe, const void* address, int64_t bytes, bool writes) {
  int64_t offset = static_cast<const uint8_t*>(address) - model::unified_buffer;
  require(offset >= 0 && offset + bytes <= (writes ? allocated : CAPACITY), "out of bounds in the unified buffer");
  for (int other = 0; other < PIPE_COUNT; ++other) {
    if (other == pipe) continue;
    require(latest(written_at[other] + offset, bytes) <= clocks[pipe][other], "race with another pipe's write");
    require(!writes || latest(read_at[other] + offset, bytes) <= clocks[pipe][other], "race with another pipe's read");
  }
  std::fill_n((writes ? written_at : read_at)[pipe] + offset, bytes, clocks[pipe][pipe]);
  return offset;
}

void access_global(const uint8_t* address, int64_t bytes, bool writes) {
  for (Tensor& tensor : tensors) {
    int64_t offset = address - tensor.start;
    if (offset < 0 || offset + bytes > tensor.size) continue;
    if (!writes) return;
    tensor.written.resize(tensor.size);
    auto first = tensor.written.begin() + offset;
    require(std::find(first, first + bytes, true) == first + bytes, "global memory is written twice, in no set order");
    std::fill_n(first, bytes, true);
    return;
  }
  require(false, "out of bounds in global memory");
}

// On chip, bursts either start on blocks or follow each other with no gap.
void check_bursts(const uint8_t* on_chip, int64_t bursts, int64_t length, int64_t pitch) {
  require(bursts >= 0 && bursts <= MOST_BURSTS && length >= 0, "a copy's size is out of range");
  model::aligned(on_chip, BLOCK);
  require(bursts <= 1 || pitch == length || (pitch > length && pitch % BLOCK == 0), "misaligned bursts");
}

std::optional<Clock>& flag(Pipe from, Pipe to, event_t event) {
  require(event >= 0 && event < EVENTS, "there is no such flag");
  return flags[from][to][event];
}

}  // namespace

int block_idx;
alignas(256) uint8_t model::unified_buffer[CAPACITY];

void asc_init() {}
void asc_sync_pipe(Pipe) {}  // one pipe's instructions are already in order here
void asc_mem_bar(Barrier) { ++barriers; }

void asc_sync_notify(Pipe from, Pipe to, event_t event) {
  require(!flag(from, to, event), "a flag is set twice");
  flag(from, to, event) = clocks[from];
  ++clocks[from][from];
}

void asc_sync_wait(Pipe from, Pipe to, event_t event) {
  std::optional<Clock>& sent = flag(from, to, event);
  require(sent.has_value(), "deadlock: a wait for a flag that is not set");
  for (int pipe = 0; pipe < PIPE_COUNT; ++pipe) clocks[to][pipe] = std::max(clocks[to][pipe], (*sent)[pipe]);
  sent.reset();
}

void asc_copy_gm2ub_align(uint8_t* to, uint8_t* from, int64_t bursts, int64_t length, int left_pad, int right_pad,
                          bool pads, asc_load_l2_cache_mode, int64_t from_stride, int64_t to_stride) {
  require(!left_pad && !right_pad && !pads, "padded copies are not modelled");
  check_bursts(to, bursts, length, to_stride);
  for (int64_t i = 0; i < bursts && length; ++i) {
    uint8_t* start = to + i * to_stride;
    // The rest of a burst's last block is overwritten too.
    int64_t spilled = to_stride == length && i + 1 < bursts ? 0 : -(start + length - to) & (BLOCK - 1);
    access_global(from + i * from_stride, length, false);
    access(PIPE_MTE2, start, length + spilled, true);
    std::memcpy(start, from + i * from_stride, length);
    std::memset(start + length, POISON, spilled);
  }
}

void asc_copy_ub2gm_align(uint8_t* to, uint8_t* from, int64_t bursts, int64_t length, asc_store_l2_cache_mode,
                          int64_t to_stride, int64_t from_stride) {
  check_bursts(from, bursts, length, from_stride);
  for (int64_t i = 0; i < bursts && length; ++i) {
    access_global(to + i * to_stride, length, true);
    access(PIPE_MTE3, from + i * from_stride, length, false);
    std::memcpy(to + i * to_stride, from + i * from_stride, length);
  }
}

namespace model {

void aligned(const void* address, int alignment) {
  require((static_cast<const uint8_t*>(address) - unified_buffer) % alignment == 0, "misaligned address");
}

void begin_vector_function() { ++barriers; }

void vector_read(const void* address, int bytes) {
  int64_t offset = access(PIPE_V, address, bytes, false);
  require(latest(stored_after + offset, bytes) < barriers, "a load follows a store with no mem_bar");
}

void vector_write(void* address, int bytes) {
  std::fill_n(stored_after + access(PIPE_V, address, bytes, true), bytes, barriers);
}

uint32_t encode(float value, const Minifloat& format) {
  if (std::isnan(value)) return 0;
  float size = std::min(std::fabs(value), format.largest);
  int exponent = std::max(size > 0 ? std::ilogb(size) : format.least_exponent, format.least_exponent);
  uint32_t steps = std::nearbyint(std::ldexp(size, format.mantissa_bits - exponent));
  return (((exponent - format.least_exponent) << format.mantissa_bits) + steps) | std::signbit(value)
                                                                                      << (format.bits - 1);
}

float decode(uint32_t code, const Minifloat& format) {
  uint32_t one = 1u << format.mantissa_bits, sign = 1u << (format.bits - 1);
  int field = (code & (sign - 1)) >> format.mantissa_bits, mantissa = code & (one - 1);
  float size = std::ldexp(float(mantissa + (field ? one : 0)),
                          std::max(field - 1, 0) + format.least_exponent - format.mantissa_bits);
  if (size > format.largest) size = mantissa ? NAN : INFINITY;
  return code & sign ? -size : size;
}

float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value; }

}  // namespace model

// Runs `kernel` on each core in turn, and gives the first fault or null. `extents` holds each tensor's address and
// size.
extern "C" const char* run_cores(void (*kernel)(const int64_t*), const int64_t* arguments, int cores,
                                 int64_t buffer_bytes, const int64_t* extents, int tensor_count) {
  static std::string fault;
  tensors.clear();
  for (int i = 0; i < tensor_count; ++i)
    tensors.push_back({reinterpret_cast<uint8_t*>(extents[2 * i]), extents[2 * i + 1], {}});
  allocated = buffer_bytes;
  try {
    require(allocated <= CAPACITY, "the buffers exceed the capacity of the unified buffer");
    for (block_idx = 0; block_idx < cores; ++block_idx) {
      std::memset(model::unified_buffer, POISON, CAPACITY);
      std::fill_n(&flags[0][0][0], PIPE_COUNT * PIPE_COUNT * EVENTS, std::nullopt);
      for (int pipe = 0; pipe < PIPE_COUNT; ++pipe) {  // all that went before is over
        for (Clock& clock : clocks) clock[pipe] = clocks[pipe][pipe];
        ++clocks[pipe][pipe];
      }
      kernel(arguments);
      require(std::none_of(&flags[0][0][0], &flags[0][0][0] + PIPE_COUNT * PIPE_COUNT * EVENTS,
                           [](auto& f) { return f.has_value(); }),
              "a flag is left set for the next kernel");
    }
  } catch (const std::runtime_error& error) {
    return (fault = error.what()).c_str();
  }
  return nullptr;
}
