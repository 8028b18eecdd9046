// The warp-level instructions of the GEMMs and of attention, as the PTX manual describes them. Needs threads.h before it.
#include <deque>

inline uint __byte_perm(uint a, uint b, uint selectors) {
  uint64_t bytes = uint64_t(b) << 32 | a;
  uint result = 0;
  for (int i = 0; i < 4; ++i) result |= uint(bytes >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
inline uint __cvta_generic_to_shared(const void *at) { return static_cast<const uchar *>(at) - host::shared_memory; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
template <class T> T __shfl_xor_sync(uint mask, T v, int lanes) { return __shfl_xor_sync(mask, v, lanes, 32); }
template <class T> T __shfl_sync(uint mask, T v, int lane) { return host::shuffle(v, lane % 32); }
inline bool __any_sync(uint mask, bool is_true) { return __reduce_max_sync(mask, is_true); }

namespace ptx {
inline void require(bool holds, const char *what) {
  if (!holds) host::fault = what;
}

inline uchar *shared_row(uint address) {
  bool is_inside = address % 16 == 0 && address + 16 <= host::shared_bytes;
  require(is_inside, "a row of shared memory is misaligned or out of bounds");
  return host::shared_memory + (is_inside ? address : 0);
}

// A copy spoils its target at once, and lands only when it is waited for.
struct Copy {
  uchar *to, bytes[16];
  int group, size = 16;
};
static std::deque<Copy> copies[1024];
static int groups[1024];

inline void land(int before_group) {
  for (auto &own = copies[threadIdx.x]; !own.empty() && own.front().group < before_group; own.pop_front())
    memcpy(own.front().to, own.front().bytes, own.front().size);
}

// Shows each lane's words to its whole warp, while `read` runs.
template <class Read> void exchange(std::initializer_list<uint> words, Read read) {
  static uint all[1024][6];
  std::copy(words.begin(), words.end(), all[threadIdx.x]);
  __syncwarp();
  read(all + threadIdx.x / 32 * 32);
  __syncwarp();
}

inline float element(char kind, uint word, int i) {
  if (kind == 's') return int8_t(word >> 8 * i);
  if (kind == 'b') return host::bits<float>(word >> 16 * i << 16);
  if (kind == 'f') return __half2float(__half(__half_raw{uint16_t(word >> 16 * i)}));
  return __half2float(__half(__nv_cvt_fp8_to_halfraw(word >> 8 * i & 255, __NV_E4M3)));
}

inline uint multiply_add(char kind, uint a, uint b, uint c) {
  uint result = 0;
  for (int i = 0; i < 2; ++i) {
    double value = double(element(kind, a, i)) * element(kind, b, i) + element(kind, c, i);
    result |= uint(kind == 'b' ? host::bits<uint16_t>(__double2bfloat16(value)) : host::bits<uint16_t>(__double2half(value))) << 16 * i;
  }
  return result;
}

inline void mma(char kind, void **at) {
  auto word = [&](int i) { return *static_cast<uint *>(at[i]); };
  exchange({word(4), word(5), word(6), word(7), word(8), word(9)}, [&](uint(*lanes)[6]) {
    for (int i = 0; i < 4; ++i) {
      int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
      double sum = kind == 's' ? double(int(word(i))) : *static_cast<float *>(at[i]);
      for (int half = 0; half < 2; ++half)
        for (int quad = 0; quad < 4; ++quad)
          for (int k = 0; k < (kind == 'e' || kind == 's' ? 4 : 2); ++k)
            sum += double(element(kind, lanes[row * 4 + quad][half * 2 + i / 2], k)) *
                   element(kind, lanes[column * 4 + quad][4 + half], k);
      *static_cast<uint *>(at[i]) = kind == 's' ? int(sum) : host::bits<uint>(float(sum));
    }
  });
}

inline void execute_on_tensor_memory(const char *text, void **at);  // in async_units.h

// `at` points to the operands, in the order in which the statement lists them.
inline void execute(const char *text, void **at) {
  auto is = [&](const char *start) { return !strncmp(text, start, strlen(start)); };
  auto word = [&](int i) -> uint & { return *static_cast<uint *>(at[i]); };
  auto pointer = [&](int i) { return *static_cast<uchar **>(at[i]); };
  int lane = threadIdx.x % 32;
  if (is("mma")) {
    mma(strstr(text, "s32.s8.s8") ? 's' : strstr(text, "e4m3") ? 'e' : strstr(text, "bf16") ? 'b' : 'f', at);
  } else if (is("ldmatrix")) {
    int count = strstr(text, ".x4") ? 4 : 2;
    exchange({word(count)}, [&](uint(*lanes)[6]) {
      auto value = [&](int row, int column) { return reinterpret_cast<uint16_t *>(shared_row(lanes[row][0]))[column]; };
      for (int i = 0, r = lane / 4, c = lane % 4 * 2; i < count; ++i)
        word(i) = strstr(text, ".trans") ? value(8 * i + c, r) | value(8 * i + c + 1, r) << 16
                                         : value(8 * i + r, c) | value(8 * i + r, c + 1) << 16;
    });
  } else if (is("movmatrix")) {
    exchange({word(0)}, [&](uint(*lanes)[6]) {
      auto value = [&](int row) { return lanes[row * 4 + lane / 8][0] >> lane / 4 % 2 * 16 & 0xffff; };
      word(0) = value(lane % 4 * 2) | value(lane % 4 * 2 + 1) << 16;
    });
  } else if (is("prmt")) {
    uint bytes = __byte_perm(word(0), word(1), word(2));
    for (int i = 0; i < 4; ++i)
      if (word(2) >> 4 * i & 8) bytes = bytes & ~(255u << 8 * i) | (bytes >> 8 * i + 7 & 1) * 255 << 8 * i;
    word(0) = bytes;
  } else if (is("lop3.b32 %0, %1, %2, 0x88008800, 0xe4")) {
    word(0) = word(1) & 0x88008800 | word(2) & ~0x88008800;
  } else if (is("lop3.b32 %0, %1, 0x000f000f, %2, 0xea")) {
    word(0) = word(1) & 0x000f000f | word(2);
  } else if (is("mul.rn.f16x2 %0, %0") || is("mul.rn.bf16x2 %0, %0")) {
    word(0) = multiply_add(text[7], word(0), word(1), 0x80008000);
  } else if (is("fma.rn.f16x2 %0, %0") || is("fma.rn.bf16x2 %0, %0")) {
    word(0) = multiply_add(text[7], word(0), word(1), word(2));
  } else if (is("ld.global")) {
    require(uintptr_t(pointer(4)) % 16 == 0, "a load is misaligned");
    for (int i = 0; i < 4; ++i) memcpy(at[i], pointer(4) + 4 * i, 4);
  } else if (is("{ .reg .pred p; setp.gt.s32 p, %3, %4; @p st.global.v2")) {
    if (int(word(3)) > int(word(4))) *reinterpret_cast<uint2 *>(pointer(0)) = {word(1), word(2)};
  } else if (is("cp.async.cg")) {
    require(uintptr_t(pointer(1)) % 16 == 0, "a copy is misaligned");
    Copy copy{shared_row(word(0)), {}, groups[threadIdx.x]};
    memcpy(copy.bytes, pointer(1), word(2)), memset(copy.to, 0x7f, 16), copies[threadIdx.x].push_back(copy);
  } else if (is("cp.async.ca.shared.global [%0], [%1], 4")) {
    require(uintptr_t(pointer(1)) % 4 == 0 && word(0) % 4 == 0 && word(2) <= 4, "a copy is misaligned");
    Copy copy{shared_row(word(0) / 16 * 16) + word(0) % 16, {}, groups[threadIdx.x], 4};
    memcpy(copy.bytes, pointer(1), word(2)), memset(copy.to, 0x7f, 4), copies[threadIdx.x].push_back(copy);
  } else if (is("cp.async.commit_group")) {
    ++groups[threadIdx.x];
  } else if (is("cp.async.wait_group")) {
    land(groups[threadIdx.x] - word(0));
  } else if (is("cp.async.wait_all")) {
    land(++groups[threadIdx.x]);
  } else if (strstr(text, "tcgen05")) {
    execute_on_tensor_memory(text, at);
  } else {
    require(!*text || is("fence.proxy.async"), text);
  }
}

template <class... Operands> void run(const char *text, Operands &&...operands) {
  void *at[] = {const_cast<void *>(static_cast<const void *>(&operands))..., nullptr};
  execute(text, at);
}
} // namespace ptx
