// `limbs.h` for CPUs with VNNI and VBMI, where a lane has 8 values, as it has in FP32.
#pragma once

#include "weights.h"

struct __attribute__((may_alias)) Limbs {
  Ints bytes[3][2];  // from high to low, for the low and the high nibbles
  Ints offset;       // what the unsigned codes add to a sum; for UINT4, with a zero point of 1
  Floats unit;

  // From interleaved values.
  static Limbs of(const float* values, Element element) {
    Floats x[8], most = splat(0x1p-100f);
    UNROLL for (int v = 0; v < 8; v++) most = _mm512_max_ps(most, magnitude(x[v] = load<Floats>(values + v * LANES)));
    Limbs own = {{}, {}, Floats(Ints(most) & 0x7F800000) * 0x1p-21f};
    Floats inverse = 1 / own.unit;
    UNROLL for (int v = 0; v < 8; v++) {
      Words units = Words(_mm512_cvtps_epi32(x[v] * inverse)), digits = (units + 0x8080) ^ 0x8080;
      UNROLL for (int i = 0; i < 3; i++) own.bytes[i][v % 2] |= Ints((digits >> (16 - 8 * i) & 255) << 8 * (v / 2));
      own.offset = Ints(Words(own.offset) + units);
    }
    own.offset *= element == E2M1 ? 12 : element == INT4 ? 8 : 1;
    if (element == E2M1) own.unit /= 2;
    return own;
  }

  // E2M1 becomes twice its value, plus 12. The look-up reads six bits, so its table repeats.
  template <Element ELEMENT> INLINE __m512i low_nibbles(Words codes) {
    const __m512i table = _mm512_broadcast_i32x4(_mm_set_epi64x(0x00040608090A0B0C, 0x181412100F0E0D0C));
    return ELEMENT == E2M1 ? _mm512_permutexvar_epi8(__m512i(codes), table) : __m512i(codes & 0x0F0F0F0F);
  }

  template <class Row> INLINE Floats dot(const float* x, const float* end, Row row, Floats total) {
    for (; x < end; x += CHUNK, row.next_chunk()) {
      const Limbs& own = *reinterpret_cast<const Limbs*>(x);
      Words codes = load<Words>(row.codes), sum = {}, added = Words(own.offset);
      __m512i halves[2] = {low_nibbles<Row::ELEMENT>(codes), low_nibbles<Row::ELEMENT>(codes >> 4)};
      UNROLL for (int i = 0; i < 3; i++) {
        __m512i low = _mm512_dpbusd_epi32(__m512i(sum << 8), halves[0], __m512i(own.bytes[i][0]));
        sum = Words(_mm512_dpbusd_epi32(low, halves[1], __m512i(own.bytes[i][1])));
      }
      if constexpr (Row::ELEMENT == UINT4) added *= Words(_mm512_cvtps_epi32(row.zero_point(0)));
      total = multiply_add(as_floats(Ints(sum - added)) * own.unit, row.scale(0), total);
    }
    return total;
  }
};
static_assert(sizeof(Limbs) <= CHUNK * sizeof(float));
