// Messages between the thread blocks of a cluster, which lie side by side along x. A warp waits at a barrier of its
// own until so many bytes have come. That is several times faster than a barrier of the whole cluster.
namespace fq {
// Every thread calls these two, before any message is sent.
FQ_DEVICE void open_mailboxes(uint64_t *barriers, int count) {
  int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0); // a warp would set up its lanes' barriers one at a time
  FQ_EACH(i, (count + 7) / 8) if (threadIdx.x % 32 == 0 && warp < 8 && warp + 8 * i < count)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(uint32_t(__cvta_generic_to_shared(barriers + warp + 8 * i))) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

FQ_DEVICE void await_mailboxes() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

FQ_DEVICE uint32_t address_in(int rank, const void *own) {
  uint32_t address = __cvta_generic_to_shared(own);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// One, two or four values, to where `to` lies in the block of that `rank`, which must `receive` them before it ends.
template <int Count> FQ_DEVICE void send(int rank, float *to, uint64_t *barrier, const float *v) {
  uint32_t target = address_in(rank, to), counter = address_in(rank, barrier);
  if constexpr (Count == 1)
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(target), "f"(v[0]), "r"(counter) : "memory");
  else if constexpr (Count == 2)
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(target),
                 "f"(v[0]), "f"(v[1]), "r"(counter) : "memory");
  else
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target),
                 "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(counter) : "memory");
}

// `turn` counts this barrier's earlier uses.
FQ_DEVICE void receive(uint64_t *barrier, int bytes, int turn) {
  uint32_t counter = __cvta_generic_to_shared(barrier), has_come;
  if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(counter), "r"(bytes) : "memory");
  do
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(has_come) : "r"(counter), "r"(turn % 2) : "memory");
  while (!has_come);
  __syncwarp();
}
} // namespace fq
