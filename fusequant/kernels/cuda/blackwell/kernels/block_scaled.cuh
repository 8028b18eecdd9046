// sm_120a's block-scaled products, a warp at a time. Needs decoding.cuh before it.
namespace fq {
// A row's scales come from the first of its four lanes, and those of the row eight below from the second. A token's
// come from its first lane. NVFP4 uses all four bytes for 64 of K, and MX the lowest for 32.
template <Weights W>
FQ_DEVICE void multiply_scaled(float *total, const uint32_t *a, const uint32_t *b, uint32_t a_scales, uint32_t b_scales) {
#define FQ_SCALED_MMA(kind, vector, shape, types, scale)                                                               \
  asm("mma.sync.aligned.kind::" kind ".block_scale.scale_vec::" vector "." shape ".row.col.f32." types ".f32." scale   \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0, 0}, %11, {0, 0};"                               \
      : "+f"(total[0]), "+f"(total[1]), "+f"(total[2]), "+f"(total[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales))
#ifdef FQ_SCALED_STAND_IN
  FQ_SCALED_STAND_IN<W>(total, a, b, a_scales, b_scales);
#else
  if constexpr (W == nvfp4) FQ_SCALED_MMA("mxf4nvf4", "4X", "m16n8k64", "e2m1.e2m1", "ue4m3");
  else if constexpr (W == mxfp4) FQ_SCALED_MMA("mxf8f6f4", "1X", "m16n8k32", "e2m1.e4m3", "ue8m0");
  else FQ_SCALED_MMA("mxf8f6f4", "1X", "m16n8k32", "e4m3.e4m3", "ue8m0");
#endif
}

// Four packed E2M1 codes, each in the middle of a byte of its own.
FQ_DEVICE uint32_t e2m1_in_bytes(uint32_t codes) {
  uint32_t pairs = permute(codes, 0, 0x4140);
  return ((pairs | pairs << 4) & 0x0f0f0f0f) << 2;
}

// Adds a stage's product for 16 weight rows and 128 tokens. Each side has one atom of scales, or two for NVFP4.
template <Weights W>
FQ_DEVICE void add_scaled_stage(float *total, const void *w, const void *x, const void *w_atoms, const void *x_atoms,
                                int first_row) {
  constexpr int steps = W == nvfp4 ? 2 : 4, row_bytes = 32 * steps;
  int lane = threadIdx.x % 32;
  auto scales_of = [](const void *atoms, int row, int step) {
    const uint32_t *word = static_cast<const uint32_t *>(atoms) + row % 32 * 4 + row / 32;
    return W == nvfp4 ? word[128 * step] : *word >> 8 * step & 255;
  };
  uint32_t a[4 * steps], a_scales[steps];
  FQ_EACH(step, steps) {
    a_scales[step] = scales_of(w_atoms, first_row + lane / 4 + lane % 2 * 8, step);
    if constexpr (W == mxfp4) {
      FQ_EACH(i, 4) {
        int byte = swizzled_byte<64>(first_row + lane / 4 + i % 2 * 8, step) + i / 2 * 8 + lane % 4 * 2;
        a[4 * step + i] = e2m1_in_bytes(static_cast<const uint16_t *>(w)[byte / 2]);
      }
    } else {
      load_blocks<row_bytes>(a + 4 * step, w, first_row + lane % 16, 2 * step + lane / 16);
    }
  }
  FQ_EACH(j, 16) FQ_EACH(pair, steps / 2) {
    uint32_t b[4];
    load_blocks<row_bytes>(b, x, 8 * j + lane % 8, 4 * pair + lane / 8);
    FQ_EACH(i, 2) {
      int step = 2 * pair + i;
      multiply_scaled<W>(total + 4 * j, a + 4 * step, b + 2 * i, a_scales[step],
                         scales_of(x_atoms, 8 * j + lane / 4, step));
    }
  }
}
} // namespace fq
