"""Runs kernels whose thread blocks send each other messages, although the host model runs one block at a time.

The whole launch is repeated, and each block receives what the last round sent it. So after one more round than the
longest chain of messages, all of them are right. Only then does a missing or a stray message count as a fault.
"""

import functools

from tests.kernels.host_model import warps

_ROUNDS = 3
_MAILBOXES = r"""
#include <array>
#include <map>
namespace fq {
using Mailbox = std::array<uint, 5>;  // a block, a barrier, and its turn
static std::map<Mailbox, std::map<uint, float>> sent, delivered;
static std::map<std::array<uint, 6>, int> turns;  // how often each thread has sent to each address
static bool is_last;

extern "C" int next_round(int number, bool last) {
  int unread = is_last ? delivered.size() : 0;
  delivered = number ? sent : decltype(sent)(), sent.clear(), turns.clear(), is_last = last;
  return unread;
}
inline void open_mailboxes(uint64_t *, int) { __syncthreads(); }
inline void await_mailboxes() {}

template <int Count> void send(int rank, float *to, uint64_t *barrier, const float *values) {
  uint at = __cvta_generic_to_shared(to);
  uint turn = turns[{blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, uint(rank), at}]++;
  ptx::require(rank < gridDim.x && at % (4 * Count) == 0 && at + 4 * Count <= host::shared_bytes, "a stray message");
  auto &mail = sent[{uint(rank), blockIdx.y, blockIdx.z, __cvta_generic_to_shared(barrier), turn}];
  for (int i = 0; i < Count; ++i) ptx::require(mail.emplace(at + 4 * i, values[i]).second, "two messages collide");
}

inline void receive(uint64_t *barrier, int bytes, int turn) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    auto mail = delivered.extract({blockIdx.x, blockIdx.y, blockIdx.z, __cvta_generic_to_shared(barrier), uint(turn)});
    ptx::require(!is_last || (mail && 4 * mail.mapped().size() == bytes), "a warp would wait forever");
    if (mail) for (auto [at, value] : mail.mapped()) memcpy(host::shared_memory + at, &value, 4);
  }
  __syncwarp();
}
}
"""


class ClusterKernel(warps.WarpKernel):
    def _adapted(self, source):
        from fusequant.kernels.cuda.attention.whole_step import CLUSTER_HEADER

        return warps.adapted(source.replace(CLUSTER_HEADER, _MAILBOXES))

    def __call__(self, *arguments):
        next_round = self.library.next_round
        for number in range(_ROUNDS):
            next_round(number, number == _ROUNDS - 1)
            super().__call__(*arguments)
        assert next_round(0, False) == 0, "a block has ended before its messages came"


kernel = functools.cache(ClusterKernel)
