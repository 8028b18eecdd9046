// One vector core of an Ascend 950: its memories, its three pipes, and the flags that order them.
#pragma once
#include <cstdint>

enum Pipe { PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_COUNT };
using event_t = int;
using asc_load_l2_cache_mode = int;
using asc_store_l2_cache_mode = int;
enum Barrier { VST_VLD };

extern int block_idx;

void asc_init();
void asc_sync_notify(Pipe from, Pipe to, event_t event);
void asc_sync_wait(Pipe from, Pipe to, event_t event);
void asc_sync_pipe(Pipe pipe);
void asc_mem_bar(Barrier barrier);
void asc_copy_gm2ub_align(uint8_t* to, uint8_t* from, int64_t bursts, int64_t length, int left_pad, int right_pad,
                          bool pads, asc_load_l2_cache_mode, int64_t from_stride, int64_t to_stride);
void asc_copy_ub2gm_align(uint8_t* to, uint8_t* from, int64_t bursts, int64_t length, asc_store_l2_cache_mode,
                          int64_t to_stride, int64_t from_stride);

namespace model {

extern uint8_t unified_buffer[];

// Every access of the vector unit goes through these.
void aligned(const void* address, int alignment);
void vector_read(const void* address, int bytes);
void vector_write(void* address, int bytes);
void begin_vector_function();

// A binary floating-point format. Encoding rounds to nearest even and saturates, and makes zero of NaN.
struct Minifloat {
  int bits, mantissa_bits, least_exponent;
  float largest;
};
uint32_t encode(float value, const Minifloat& format);
float decode(uint32_t code, const Minifloat& format);

float flushed(float value);  // the special-function unit has no subnormals

}  // namespace model
