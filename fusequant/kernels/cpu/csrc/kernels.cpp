// The library's entry points. A kernel is a struct of 8-byte fields, which `library.py` fills in order.
#include "attention.h"
#include "linear.h"
#include "moe.h"
#include "residual.h"
#include "rope.h"

enum Status { DONE, WRONG_FIELDS, OUT_OF_MEMORY };

template <class Kernel>
Status launch(const void* fields, Int size, Int threads) {
  if (size != sizeof(Kernel)) return WRONG_FIELDS;
  try {
    load<Kernel>(fields).run(threads);
  } catch (const std::bad_alloc&) {
    return OUT_OF_MEMORY;
  }
  return DONE;
}

#define EXPORT(Kernel)                                                                                           \
  extern "C" __attribute__((visibility("default"))) int fq_##Kernel(const void* fields, Int size, Int threads) { \
    return launch<Kernel>(fields, size, threads);                                                                \
  }

EXPORT(Cast)
EXPORT(Linear)
EXPORT(Route)
EXPORT(Combine)
EXPORT(AddNorm)
EXPORT(RopeAndStore)
EXPORT(AbsorbQueries)
EXPORT(DecodeAttention)
EXPORT(PrefillAttention)
