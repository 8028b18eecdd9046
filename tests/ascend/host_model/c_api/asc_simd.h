// The part of CANN's register-level C API that the tests reach. TileLang's own simd_inst.h is compiled on top of it.
// A register is 256 bytes. A mask has a bit for each byte, and a lane is on if its first byte's bit is. Lanes that are
// off give zero.
#pragma once
#include <cstdint>
#include <type_traits>

#include "core.h"

struct half {
  uint16_t code;
};
struct float8_e4m3_t {
  uint8_t code;
};
struct float4_e2m1x2_t {
  uint8_t codes;
};
struct bfloat16_t {
  uint16_t code;
  bfloat16_t() = default;
  bfloat16_t(float x) {
    uint32_t bits = __builtin_bit_cast(uint32_t, x);
    code = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(code) << 16); }
};
using fp8_e4_t = float8_e4m3_t;
// simd_inst.h names these, but no kernel here uses them.
struct fp8_e5_t;
struct float8_e5m2_t;
struct float8_e8m0_t;
struct float4_e1m2x2_t;
using vector_f8e5m2 = void;
using vector_f8e8m0 = void;
using vector_f4e1m2x2 = void;

template <class T> constexpr int LANES = 256 / sizeof(T);
template <class T> struct Register {
  T lane[LANES<T>];
};
struct vector_bool {
  bool bit[256];
};
using Mask = const vector_bool&;

using vector_f32 = Register<float>;
using vector_f16 = Register<half>;
using vector_bf16 = Register<bfloat16_t>;
using vector_f8e4m3 = Register<float8_e4m3_t>;
using vector_f4e2m1x2 = Register<float4_e2m1x2_t>;
using vector_u8 = Register<uint8_t>;
using vector_s8 = Register<int8_t>;
using vector_u16 = Register<uint16_t>;
using vector_s16 = Register<int16_t>;
using vector_u32 = Register<uint32_t>;
using vector_s32 = Register<int32_t>;
using vector_u64 = Register<uint64_t>;
using vector_s64 = Register<int64_t>;
using vector_uint16_t = vector_u16;
using vector_uint32_t = vector_u32;

template <int N> using Tag = std::integral_constant<int, N>;
constexpr Tag<0> MODE_ZEROING, ROUND_R, RS_ENABLE, INC_ORDER, POS_LOWEST, PART_EVEN, PART_P0, DINTLV_B16, Bin_N0;
constexpr Tag<1> POS_HIGHEST, PART_ODD, PART_P1, HIGHER;
constexpr Tag<2> PART_P2;
constexpr Tag<3> PART_P3;
enum Pattern { PAT_VL1 = 1, PAT_VL2 = 2, PAT_VL8 = 8, PAT_VL32 = 32, PAT_VL64 = 64, PAT_ALL = 256 };

#define EACH_LANE(T) for (int i = 0; i < LANES<T>; ++i)
#define IS_ON(T) mask.bit[i * sizeof(T)]

// Masks

template <class T> vector_bool first_lanes(int count) {
  vector_bool mask{};
  EACH_LANE(T) IS_ON(T) = i < count;
  return mask;
}
inline vector_bool asc_create_mask_b8(Pattern count) { return first_lanes<uint8_t>(count); }
inline vector_bool asc_create_mask_b16(Pattern count) { return first_lanes<uint16_t>(count); }
inline vector_bool asc_create_mask_b32(Pattern count) { return first_lanes<uint32_t>(count); }
inline void asc_not(vector_bool& out, Mask a, Mask mask) {
  EACH_LANE(bool) out.bit[i] = mask.bit[i] && !a.bit[i];
}
inline void asc_or(vector_bool& out, Mask a, Mask b, Mask mask) {
  EACH_LANE(bool) out.bit[i] = mask.bit[i] && (a.bit[i] || b.bit[i]);
}

// Lane by lane. Operands come by value, since a result may replace one of them.

#define UNARY(name, result)                                                  \
  template <class T> void name(Register<T>& out, Register<T> x, Mask mask) { \
    EACH_LANE(T) {                                                           \
      T a = x.lane[i];                                                       \
      out.lane[i] = IS_ON(T) ? T(result) : T{};                              \
    }                                                                        \
  }
#define BINARY(name, result)                                                                                     \
  template <class T, class U> void name(Register<T>& out, Register<T> x, Register<U> y, Mask mask) {             \
    static_assert(sizeof(T) == sizeof(U));                                                                       \
    EACH_LANE(T) {                                                                                               \
      T a = x.lane[i], b = y.lane[i];                                                                            \
      out.lane[i] = IS_ON(T) ? T(result) : T{};                                                                  \
    }                                                                                                            \
  }                                                                                                              \
  template <class T> void name##_scalar(Register<T>& out, Register<T> x, std::type_identity_t<T> b, Mask mask) { \
    EACH_LANE(T) {                                                                                               \
      T a = x.lane[i];                                                                                           \
      out.lane[i] = IS_ON(T) ? T(result) : T{};                                                                  \
    }                                                                                                            \
  }
#define COMPARISON(name, op)                                                                                     \
  template <class T> void name(vector_bool& out, Register<T> x, Register<T> y, Mask mask) {                      \
    out = {};                                                                                                    \
    EACH_LANE(T) out.bit[i * sizeof(T)] = IS_ON(T) && x.lane[i] op y.lane[i];                                    \
  }                                                                                                              \
  template <class T> void name##_scalar(vector_bool& out, Register<T> x, std::type_identity_t<T> b, Mask mask) { \
    out = {};                                                                                                    \
    EACH_LANE(T) out.bit[i * sizeof(T)] = IS_ON(T) && x.lane[i] op b;                                            \
  }

UNARY(asc_abs, __builtin_fabsf(a))
UNARY(asc_neg, -a)
UNARY(asc_sqrt, __builtin_sqrtf(model::flushed(a)))
BINARY(asc_add, a + b)
BINARY(asc_sub, a - b)
BINARY(asc_mul, a* b)
BINARY(asc_div, model::flushed(model::flushed(a) / model::flushed(b)))
BINARY(asc_exp_sub, model::flushed(__builtin_expf(a - b)))
BINARY(asc_max, a > b ? a : b)
BINARY(asc_min, a < b ? a : b)
BINARY(asc_and, a& b)
BINARY(asc_or, a | b)
BINARY(asc_xor, a ^ b)
BINARY(asc_shiftleft, a << b)
BINARY(asc_shiftright, a >> b)
COMPARISON(asc_eq, ==)
COMPARISON(asc_lt, <)
COMPARISON(asc_gt, >)
COMPARISON(asc_ge, >=)

// These two round once.
inline void vmula(vector_f32& sum, vector_f32 x, vector_f32 y, Mask mask, Tag<0>) {
  EACH_LANE(float) sum.lane[i] = IS_ON(float) ? __builtin_fmaf(x.lane[i], y.lane[i], sum.lane[i]) : 0;
}
inline void asc_madd(vector_f32& x, vector_f32 y, vector_f32 addend, Mask mask) {
  EACH_LANE(float) x.lane[i] = IS_ON(float) ? __builtin_fmaf(x.lane[i], y.lane[i], addend.lane[i]) : 0;
}

template <class T> void asc_select(Register<T>& out, Register<T> on, Register<T> off, Mask mask) {
  EACH_LANE(T) out.lane[i] = IS_ON(T) ? on.lane[i] : off.lane[i];
}
template <class T> void asc_duplicate_scalar(Register<T>& out, std::type_identity_t<T> value, Mask mask) {
  EACH_LANE(T) out.lane[i] = IS_ON(T) ? value : T{};
}
template <class T> void asc_arange(Register<T>& out, T first) {
  EACH_LANE(T) out.lane[i] = first + i;
}

// Across lanes

template <class T> void asc_duplicate(Register<T>& out, Register<T> x, Mask mask) {
  asc_duplicate_scalar(out, x.lane[0], mask);
}
template <class T> void asc_duplicate_highest(Register<T>& out, Register<T> x, Mask mask) {
  asc_duplicate_scalar(out, x.lane[LANES<T> - 1], mask);
}
template <class T, class Index> void asc_gather(Register<T>& out, Register<T> x, Register<Index> from) {
  EACH_LANE(T) out.lane[i] = x.lane[from.lane[i] % LANES<T>];
}
template <class T> void asc_intlv(Register<T>& low, Register<T>& high, Register<T> x, Register<T> y) {
  EACH_LANE(T) {
    low.lane[i] = (i % 2 ? y : x).lane[i / 2];
    high.lane[i] = (i % 2 ? y : x).lane[(i + LANES<T>) / 2];
  }
}
template <class T> void asc_deintlv(Register<T>& even, Register<T>& odd, Register<T> x, Register<T> y) {
  EACH_LANE(T) {
    const T* pair = (2 * i < LANES<T> ? x : y).lane + 2 * i % LANES<T>;
    even.lane[i] = pair[0], odd.lane[i] = pair[1];
  }
}

// The maximum of each run of lanes, packed into the first lanes.
template <class T> void maxima_of_runs(Register<T>& out, const Register<T>& x, Mask mask, int run) {
  out = {};
  int last_run = -1;
  EACH_LANE(T)
    if (IS_ON(T)) {
      if (i / run != last_run || x.lane[i] > out.lane[i / run]) out.lane[i / run] = x.lane[i];
      last_run = i / run;
    }
}
template <class T> void asc_reduce_max(Register<T>& out, Register<T> x, Mask mask) {
  maxima_of_runs(out, x, mask, LANES<T>);
}
template <class T> void asc_reduce_max_datablock(Register<T>& out, Register<T> x, Mask mask) {
  maxima_of_runs(out, x, mask, 32 / sizeof(T));
}
inline void asc_reduce_sum(vector_f32& out, vector_f32 x, Mask mask) {
  out = {};
  EACH_LANE(float)
    if (IS_ON(float)) out.lane[0] += x.lane[i];
}

// Conversions. `part` says which of the narrow lanes under a wide one is meant.

constexpr model::Minifloat FP16{16, 10, -14, 65504}, E4M3{8, 3, -6, 448}, E2M1{4, 1, 0, 6};
inline float widened(half x) { return model::decode(x.code, FP16); }
inline float widened(float8_e4m3_t x) { return model::decode(x.code, E4M3); }
inline float widened(bfloat16_t x) { return x; }
inline void narrow(half& out, float x) { out.code = model::encode(x, FP16); }
inline void narrow(float8_e4m3_t& out, float x) { out.code = model::encode(x, E4M3); }
inline void narrow(bfloat16_t& out, float x) { out = x; }

template <class T> void vcvt(vector_f32& out, Register<T> x, Mask mask, int part, Tag<0>) {
  EACH_LANE(float) out.lane[i] = mask.bit[4 * i + part * sizeof(T)] ? widened(x.lane[4 * i / sizeof(T) + part]) : 0;
}
template <class T> void vcvt(Register<T>& out, vector_f32 x, Mask mask, Tag<0>, Tag<0>, int part, Tag<0>) {
  out = {};
  EACH_LANE(float)
    if (IS_ON(float)) narrow(out.lane[4 * i / sizeof(T) + part], x.lane[i]);
}
inline void vcvt(vector_bf16& out, vector_f4e2m1x2 x, Mask mask, int part, Tag<0>) {
  EACH_LANE(bfloat16_t) {
    int byte = i / 2 * 4 + part;
    out.lane[i] = mask.bit[byte] ? model::decode(x.lane[byte].codes >> i % 2 * 4 & 15, E2M1) : 0;
  }
}
inline void vcvt(vector_f4e2m1x2& out, vector_bf16 x, Mask mask, Tag<0>, int part, Tag<0>) {
  out = {};
  EACH_LANE(bfloat16_t)
    if (IS_ON(bfloat16_t)) out.lane[i / 2 * 4 + part].codes |= model::encode(x.lane[i], E2M1) << i % 2 * 4;
}

// The unified buffer

// Each element goes to the low end of `spread` lanes.
template <class T> void load_spread(Register<T>& out, const T* from, int spread) {
  model::aligned(from, 32);
  model::vector_read(from, 256 / spread);
  EACH_LANE(T) out.lane[i] = i % spread ? T{} : from[i / spread];
}
template <class T> void asc_loadalign(Register<T>& out, T* from, int offset) { load_spread(out, from + offset, 1); }
template <class T> void asc_loadalign_unpack(Register<T>& out, T* from, int offset) {
  load_spread(out, from + offset, 2);
}
template <class T> void asc_loadalign_unpack4(Register<T>& out, T* from, int offset) {
  load_spread(out, from + offset, 4);
}

template <class T> T element_at(const T* address) {
  model::aligned(address, sizeof(T));
  model::vector_read(address, sizeof(T));
  return *address;
}
template <class T> void asc_loadalign_brc_elem(Register<T>& out, T* from, int offset) {
  T value = element_at(from + offset);
  EACH_LANE(T) out.lane[i] = value;
}
template <class T> void asc_loadalign_brc_elem2datablock(Register<T>& out, T* from, int offset) {
  model::aligned(from + offset, 8 * sizeof(T));
  EACH_LANE(T) out.lane[i] = element_at(from + offset + i * sizeof(T) / 32);
}
template <class T, class Index> void asc_gather(Register<T>& out, T* base, Register<Index> offsets, Mask mask) {
  EACH_LANE(T) out.lane[i] = IS_ON(T) ? element_at(base + offsets.lane[i]) : T{};
}

// The low `bytes` of each lane, packed.
template <class T> void store_packed(void* to, const Register<T>& x, Mask mask, int bytes) {
  model::aligned(to, 32);
  EACH_LANE(T)
    if (IS_ON(T)) {
      model::vector_write(static_cast<uint8_t*>(to) + i * bytes, bytes);
      __builtin_memcpy(static_cast<uint8_t*>(to) + i * bytes, &x.lane[i], bytes);
    }
}
template <class T> void asc_storealign(T* to, Register<T> x, int offset, Mask mask) {
  store_packed(to + offset, x, mask, sizeof(T));
}
template <class T> void asc_storealign_pack(T* to, Register<T> x, int offset, Mask mask) {
  store_packed(to + offset, x, mask, sizeof(T) / 2);
}
template <class T> void asc_storealign_pack_quarter(T* to, Register<T> x, int offset, Mask mask) {
  store_packed(to + offset, x, mask, 1);
}
template <class T> void asc_storealign_1st(T* to, Register<T> x, int offset) {
  model::aligned(to + offset, sizeof(T));
  model::vector_write(to + offset, sizeof(T));
  to[offset] = x.lane[0];
}

// Not modelled: simd_inst.h needs these declared, and a kernel that used one would not load.
void vmadd(...), asc_and(vector_bool&, ...), asc_xor(vector_bool&, ...), asc_select(vector_bool&, ...);
void asc_loadalign(vector_bool&, ...), asc_loadalign_upsample(...), asc_loadalign_downsample(...);
void asc_storealign(uint32_t*, vector_bool, int), asc_storealign_pack(uint32_t*, vector_bool, int);
void asc_storealign_intlv(...), asc_intlv_b8(...), asc_intlv_b16(...), asc_intlv_b32(...);
void asc_deintlv_b8(...), asc_deintlv_b16(...), asc_deintlv_b32(...);
void asc_pack_to_high(...), asc_pack_to_low(...), asc_unpack_upper(...), asc_unpack_lower(...);
void asc_frequency_histogram_bin0(...), asc_frequency_histogram_bin1(...);
void asc_cumulative_histogram_bin0(...), asc_cumulative_histogram_bin1(...);
vector_bool asc_update_mask_b8(...), asc_update_mask_b16(...), asc_update_mask_b32(...);
