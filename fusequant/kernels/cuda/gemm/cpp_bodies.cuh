// What the GEMMs that are written in C++ share. Needs fragments.cuh before it.
#include <tl_templates/cuda/barrier.h>
#include <tl_templates/cuda/copy.h>

namespace fq {
FQ_DEVICE decltype(nullptr) nothing() { return nullptr; } // for an argument that is not read

// Read through a shuffle, the compiler knows that a warp agrees on a value.
template <class Value> FQ_DEVICE Value uniform(Value value) { return __shfl_sync(0xffffffff, value, 0); }

// A thread's place in a ring of stages.
template <int Stages> struct Place {
  int stage = 0, phase = 0;
  FQ_DEVICE void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }
};
} // namespace fq
