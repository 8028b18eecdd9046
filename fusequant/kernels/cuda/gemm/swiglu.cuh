// SwiGLU in a GEMM's epilogue. Needs registers.cuh before it.
namespace fq {
template <Kind K, int N, bool Clamps> FQ_DEVICE void activate(float *total, float gate_scale, float up_scale, float limit) {
  FQ_EACH(i, N) {
    float pair[] = {total[i] * gate_scale, total[N + i] * up_scale};
    uint32_t word;
    pack<K, 2>(&word, pair), unpack<K, 2>(pair, &word);
    if constexpr (Clamps) pair[0] = min_nan(pair[0], limit), pair[1] = max_nan(min_nan(pair[1], limit), -limit);
    float decay, opening;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(pair[0] * -1.4426950409f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(opening) : "f"(1 + decay));
    total[i] = pair[0] * opening * pair[1];
  }
}

// Of N gates and then N ups, in place of the gates. Both are scaled and rounded to K first, as the reference's are.
template <Kind K, int N> FQ_DEVICE void swiglu(float *total, float gate_scale, float up_scale, float limit) {
  if (limit < INFINITY) activate<K, N, true>(total, gate_scale, up_scale, limit);
  else activate<K, N, false>(total, gate_scale, up_scale, limit);
}
} // namespace fq
