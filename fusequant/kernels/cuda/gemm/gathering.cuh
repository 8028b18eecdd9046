// Gathers a tile's 16-bit tokens into a stage's two panels, which TMA can't. Needs fragments.cuh before it.
namespace fq {
// Three warps copy twelve rows at a time, eight threads to a row.
template <int Tokens> constexpr int gathered_rows = (Tokens + 11) / 12;

FQ_DEVICE uint32_t gatherer() { return threadIdx.x % 128 - 32; }

// The tokens of this thread's rows, or -1 past `count`.
template <int Tokens> FQ_DEVICE void find_tokens(int *tokens, const int *row_tokens, int count) {
  FQ_EACH(i, gathered_rows<Tokens>) {
    int row = 12 * i + gatherer() / 8;
    tokens[i] = row < count ? row_tokens[row] : -1;
  }
}

// `x` is where the first token has this stage's values. Other rows stay as they were, which reaches no result that is kept.
template <int Tokens> FQ_DEVICE void start_gathering(void *panels, const void *x, uint32_t row_bytes, const int *tokens) {
  uint32_t first = gatherer() / 8, block = threadIdx.x % 8, address = __cvta_generic_to_shared(panels);
  FQ_EACH(i, gathered_rows<Tokens>) {
    uint32_t to = address + swizzled_byte<128>(first + i % 2 * 12, block) + i / 2 * 24 * 128;
    const char *from = static_cast<const char *>(x) + 16 * block + uint64_t(opaque(tokens[i])) * row_bytes;
    asm volatile("{ .reg .pred p; setp.ge.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;"
                 "@p cp.async.cg.shared.global [%0 + %3], [%1 + 128], 16; }" ::"r"(to), "l"(from), "r"(tokens[i]),
                 "n"(Tokens * 128) : "memory");
  }
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Makes all but the `Later` latest stages visible to WGMMA.
template <int Later> FQ_DEVICE void end_gathering() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Later) : "memory");
  publish_to_async_units();
}
} // namespace fq
