// In place of the headers' instructions that came after sm_80. Comes after those headers.
namespace fq {
template <Kind K> FQ_DEVICE uint32_t times(uint32_t, uint32_t);

// Adding minus zero changes nothing, not even a zero's sign.
template <> FQ_DEVICE uint32_t times<bf16>(uint32_t a, uint32_t b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

#if __CUDA_ARCH__ == 800
template <> FQ_DEVICE uint32_t larger_halves<bf16>(uint32_t a, uint32_t b) {
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a & 0x7fff7fff), "r"(b & 0x7fff7fff));
  return a;
}

template <> FQ_DEVICE uint32_t larger_halves<f16>(uint32_t a, uint32_t b) {
  asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(a) : "r"(a & 0x7fff7fff), "r"(b & 0x7fff7fff));
  return a;
}
#endif
} // namespace fq
