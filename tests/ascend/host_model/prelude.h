// Stands for the includes at the top of a generated kernel.
#define __NPU_ARCH__ 3510
#define __gm__
#define __ubuf__
#define __global__
#define __vector__
#define __simd_vf__
#define __simd_callee__

#include <tl_templates/ascend/simd_inst.h>

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
