// The tokens of streamed.cuh's FP8 product. Needs casting.cuh and swiglu.cuh before it.
namespace fq {
// A thread's 32 values, or their SwiGLU with those `up` further on, as codes: the even ones, and then the odd ones.
template <Kind K, bool Gated>
FQ_DEVICE void cast_for_streaming(const void *from, int up, void *to, float *scale, bool is_there, float limit, float floor) {
  uint32_t words[16], codes[8], sorted[8];
  float values[64];
  FQ_EACH(h, 1 + Gated) load<64>(words, static_cast<const uint16_t *>(from) + h * up), unpack<K, 32>(values + 32 * h, words);
  if constexpr (Gated) swiglu<K, 32>(values, 1, 1, limit);
  float own = cast_run<true>(codes, values, floor);
  FQ_EACH(i, 8) sorted[i] = permute(codes[i % 4 * 2], codes[i % 4 * 2 + 1], i < 4 ? 0x6420 : 0x7531);
  if (is_there) store<32>(to, sorted);
  if (is_there && threadIdx.x % 4 == 0) *scale = own;
}
} // namespace fq
