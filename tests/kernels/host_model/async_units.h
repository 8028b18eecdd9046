// Barriers, TMA, WGMMA and tcgen05, as the PTX manual and CUTLASS's headers describe them. Needs ptx.h before it.
//
// Each operation happens as late as it may: when it is waited for, or when no thread can go on. A copy spoils its target
// at once. So a missing wait gives a wrong result, and a wrong count of arrivals or bytes a hang, which is reported.
namespace units {
using ptx::require;
using Queue = std::deque<std::function<void()>>;
static Queue products, copies;
static float tensor_memory[128][512];
static int allocated, next_column, last_size;
static bool has_relinquished, has_allocated;

inline bool run_one() {
  Queue &queue = products.empty() ? copies : products;
  if (queue.empty()) return false;
  queue.front()(), queue.pop_front();
  return true;
}

inline void end_block() {
  require(products.empty() && copies.empty(), "a thread block ended before its copies or products");
  require(allocated == 0, "tensor memory was not freed");
  require(has_relinquished == has_allocated, "the permit to allocate tensor memory was kept");
  products.clear(), copies.clear(), allocated = next_column = has_relinquished = has_allocated = 0;
}
static bool is_hooked = (host::when_stuck = run_one, host::after_block = end_block);

inline bool leads() { return threadIdx.x % 32 == 0; }

// The chunks of 16 bytes in each row of 128 trade places by the row's address.
inline uint swizzled(uint address, int span) { return address ^ (address >> 3 & (span - 1) & 0x70); }

enum Element { e4m3 = 0, e2m1 = 5, int8 = 8, bf16, f16 };

// Value k of a row of the operand that a descriptor names. Both generations keep these fields in the same bits.
inline float operand(uint64_t descriptor, Element kind, int row, int k) {
  static const std::vector<float> e4m3s = [] {
    std::vector<float> all;
    for (int code = 0; code < 256; ++code) all.push_back(ptx::element('e', code, 0));
    return all;
  }();
  int byte = kind == e2m1 ? k / 16 * 16 + k % 16 / 2 : kind >= bf16 ? 2 * k : k;
  uint address = (descriptor & 0x3fff) * 16 + row / 8 * (descriptor >> 32 & 0x3fff) * 16 + row % 8 * 128 + byte;
  const uchar *at = host::shared_memory + swizzled(address, 128);
  if (kind == e4m3) return e4m3s[*at];
  if (kind == int8) return int8_t(*at);
  if (kind != e2m1) return ptx::element(kind == bf16 ? 'b' : 'f', at[0] | at[1] << 8, 0);
  int code = *at >> k % 2 * 4;
  return (0xc8643210u >> (code & 7) * 4 & 15) * (code & 8 ? -.5f : .5f);
}

inline void allocate(uint *address, int columns) {
  __syncwarp();
  if (!leads()) return;
  require(columns >= 32 && !(columns & columns - 1) && next_column + columns <= 512, "tensor memory can't give that");
  require(!has_relinquished, "tensor memory was allocated without the permit");
  require(!has_allocated || columns <= last_size, "an allocation of tensor memory is larger than the one before");
  last_size = columns, *address = next_column, next_column += columns, allocated += columns, has_allocated = true;
  memset(tensor_memory, 0x7f, sizeof tensor_memory);
}

inline float read(uint address, int lane, int column) {
  lane += address >> 16, column += address & 0xffff;
  require(lane / 32 == threadIdx.x / 32 % 4 && column < next_column, "a warp read tensor memory that is not its own");
  return tensor_memory[lane % 128][column % 512];
}

// `scale(side, row)` is that of a row of weights (0) or of a token (1).
template <class Scale> void multiply(uint to, uint64_t a, uint64_t b, uint shape, bool adds, Scale scale) {
  for (uint64_t each : {a, b}) require(each >> 46 == (2 << 15 | 1), "a descriptor has another version or swizzle");
  require((shape >> 24 & 31) == 8 && !(shape >> 13 & 15), "a product has not 128 rows, or negates or transposes");
  products.push_back([=] {
    static float sides[2][256][32];
    int rows[] = {128, int(shape >> 17 & 63) * 8};
    for (int side = 0; side < 2; ++side)
      for (int row = 0; row < rows[side]; ++row)
        for (int k = 0; k < 32; ++k) sides[side][row][k] = operand(side ? b : a, Element(shape >> 7 + 3 * side & 7), row, k);
    for (int row = 0; row < rows[0]; ++row)
      for (int token = 0; token < rows[1]; ++token) {
        double sum = 0;
        for (int k = 0; k < 32; ++k) sum += sides[0][row][k] * sides[1][token][k];
        float &total = tensor_memory[row][to + token];
        total = (adds ? total : 0) + sum * scale(0, row) * scale(1, token);
      }
  });
}

// A thread's share of the WGMMAs that it has started, in groups.
static std::deque<Queue> wgmmas[1024];
static Queue open_wgmmas[1024];

template <int Tokens, int Depth, class Row> void start_wgmma(Row a, uint64_t b, Element kind, uint *sums, bool adds, bool is_transposed = false) {
  require(b >> 62 == 1, "a descriptor has another swizzle");
  int lane = threadIdx.x % 32;
  open_wgmmas[threadIdx.x].push_back([=] {
    float rows[2][Depth];
    for (int i = 0; i < 2 * Depth; ++i) rows[i / Depth][i % Depth] = a(i / Depth, i % Depth);
    for (int i = 0; i < Tokens / 2; ++i) {
      double sum = !adds ? 0 : kind == int8 ? double(int(sums[i])) : host::bits<float>(sums[i]);
      // A transposed operand has a row for each k, and its leading offset between each 64 columns.
      for (int k = 0, n = i / 4 * 8 + lane % 4 * 2 + i % 2; k < Depth; ++k)
        sum += double(rows[i / 2 % 2][k]) * (is_transposed ? operand(b + n / 64 * (b >> 16 & 0x3fff), kind, k, n % 64) : operand(b, kind, n, k));
      sums[i] = kind == int8 ? int(sum) : host::bits<uint>(float(sum));
    }
  });
}
} // namespace units

struct Barrier {
  int16_t expected, pending;
  int bytes : 31;
  uint phase : 1;

  void init(int count) { expected = pending = count, bytes = phase = 0; }
  void change(int arrivals, int more_bytes) {
    pending -= arrivals, bytes += more_bytes, ++host::progress;
    ptx::require(pending >= 0, "a barrier had too many arrivals");
    if (pending == 0 && bytes == 0) pending = expected, phase ^= 1;
  }
  void arrive() { change(1, 0); }
  void arrive_and_expect_tx(int count) { change(1, count); }
  void expect_transaction(int count) { change(0, count); }
  void wait(int parity) {
    while (phase == parity) swapcontext(&host::fibers[threadIdx.x], &host::scheduler);
    ++host::progress;
  }
};

// The arguments of cuTensorMapEncodeTiled, for three dimensions. Padded E2M1 takes 16 bytes for each 16 codes.
struct TensorMap {
  int64_t base, bits, sizes[3], strides[3], box[3], swizzle;
};

// What TileLang's own headers wrap.
namespace tl {
template <int Threads> bool tl_shuffle_elect() { return Threads ? threadIdx.x % Threads == 0 : threadIdx.x == 0; }
template <int> void warpgroup_reg_alloc() {}
template <int> void warpgroup_reg_dealloc() {}
inline void prefetch_tma_descriptor(const TensorMap *) {}
inline void fence_barrier_init() {}
inline float2 mul2(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }

inline void tma_load(const TensorMap *map, Barrier &barrier, void *to, int first_column, int first_row, int matrix = 0) {
  int span = map->swizzle ? 16 << map->swizzle : 0, row_bytes = map->box[0] * max<int>(map->bits, 8) / 8;
  uint start = __cvta_generic_to_shared(to), size = row_bytes * map->box[1];
  ptx::require(start % max(8 * span, 128) == 0 && start + size <= host::shared_bytes, "a tile is misplaced");
  ptx::require(span == 0 || span == row_bytes, "a tile's rows are not as long as its swizzle");
  memset(to, 0x7f, size);
  units::copies.push_back([=, &barrier] {
    for (int row = 0; row < map->box[1]; ++row)
      for (int byte = 0; byte < row_bytes; ++byte) {
        if (map->bits == 4 && byte % 16 >= 8) continue;
        int64_t column = first_column * map->bits / 8 + (map->bits == 4 ? byte / 16 * 8 + byte % 16 : byte);
        bool inside = column < map->sizes[0] * map->bits / 8 && first_row + row < map->sizes[1] && matrix < map->sizes[2];
        auto from = reinterpret_cast<uchar *>(map->base + matrix * map->strides[2] + (first_row + row) * map->strides[1]);
        uint address = start + row * row_bytes + byte;
        host::shared_memory[span ? units::swizzled(address, span) : address] = inside ? from[column] : 0;
      }
    barrier.change(0, -map->box[0] * map->box[1] * map->bits / 8);
  });
}

enum class CacheHintSm90 { EVICT_NORMAL, EVICT_FIRST };

template <CacheHintSm90 = CacheHintSm90::EVICT_NORMAL> void tma_load(void *to, const void *from, Barrier &barrier, int bytes) {
  ptx::require((uintptr_t(to) | uintptr_t(from) | bytes) % 16 == 0, "a bulk copy is misaligned");
  ptx::require(__cvta_generic_to_shared(to) + bytes <= host::shared_bytes, "a bulk copy is misplaced");
  memset(to, 0x7f, bytes), units::copies.push_back([=, &barrier] { memcpy(to, from, bytes), barrier.change(0, -bytes); });
}

static units::Queue own_copies[1024];

template <int Bytes> void cp_async_gs(void *to, const void *from) {
  ptx::require((uintptr_t(to) | uintptr_t(from)) % Bytes == 0, "a copy is misaligned");
  memset(to, 0x7f, Bytes), own_copies[threadIdx.x].push_back([=] { memcpy(to, from, Bytes); });
}
inline void mbarrier_cp_async_arrive_noinc(Barrier &barrier) {
  units::copies.push_back([&barrier, started = std::move(own_copies[threadIdx.x])] {
    for (auto &copy : started) copy();
    barrier.arrive();
  });
  own_copies[threadIdx.x].clear();
}
inline void mbarrier_cp_async_arrive(Barrier &barrier) { barrier.change(-1, 0), mbarrier_cp_async_arrive_noinc(barrier); }
inline void cp_async_commit() {}
template <int> void cp_async_wait() {}

enum class DataType { kFloat8_e4m3 = units::e4m3, kFloat4_e2m1fn = units::e2m1, kInt8 = units::int8, kBFloat16, kFloat16, kFloat32, kInt32 };
using GmmaDescriptor = uint64_t;
inline uint64_t fields(const void *at, uint64_t leading, uint64_t stride) {
  return __cvta_generic_to_shared(at) >> 4 | leading << 16 | stride << 32;
}

template <uint64_t Swizzle, int Leading, int Stride> void initialize_wgmma_descriptor(uint64_t &descriptor, void *at) {
  descriptor = fields(at, Leading, Stride) | Swizzle << 62;
}
inline void warpgroup_fence_operand(void *, int) {}
inline void warpgroup_arrive() {}
inline void warpgroup_commit_batch() {
  units::wgmmas[threadIdx.x].push_back(std::move(units::open_wgmmas[threadIdx.x]));
  units::open_wgmmas[threadIdx.x].clear();
}
template <int Pending> void warpgroup_wait() {
  for (auto &groups = units::wgmmas[threadIdx.x]; groups.size() > Pending; groups.pop_front())
    for (auto &product : groups.front()) product();
}
template <DataType A, DataType, DataType, int, int Tokens, int Depth, bool, bool, int, int>
void wgmma_ss(uint64_t a, uint64_t b, uint *sums, bool adds) {
  int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  auto value = [=](int half, int k) { return units::operand(a, units::Element(A), row + 8 * half, k); };
  units::start_wgmma<Tokens, Depth>(value, b, units::Element(A), sums, adds);
}
template <DataType A, DataType, DataType, int, int Tokens, int Depth, bool, bool Transposed, int, int>
void wgmma_rs(const uint *a, uint64_t b, uint *sums, bool adds) {
  static_assert(Depth == 16);
  static const uint *registers[1024];
  registers[threadIdx.x] = a;
  std::vector<uint> words;
  __syncwarp();
  for (int i = 0; i < 16; ++i) words.push_back(registers[threadIdx.x / 4 * 4 + i / 4][i % 4]);
  __syncwarp();
  auto value = [=, own = threadIdx.x % 4](int half, int k) {
    ptx::require(!memcmp(a, &words[4 * own], 16), "a WGMMA's registers changed before it had finished");
    return ptx::element(A == DataType::kBFloat16 ? 'b' : 'f', words[k % 8 / 2 * 4 + k / 8 * 2 + half], k % 2);
  };
  units::start_wgmma<Tokens, Depth>(value, b, units::Element(A), sums, adds, Transposed);
}

// This one moves by bytes.
struct Tcgen05SMemDescriptor {
  uint64_t bits;
  uint64_t operator+(int bytes) const { return bits + bytes / 16; }
};
inline void initialize_tcgen05_descriptor(Tcgen05SMemDescriptor &to, void *at, int leading, int stride, int, int, uint64_t swizzle) {
  to.bits = fields(at, leading, stride) | 1ull << 46 | swizzle << 61;
}
template <class> void increase_descriptor_offset(Tcgen05SMemDescriptor &to, int bytes) { to.bits = to + bytes; }
inline void tcgen05_before_thread_sync() {}
inline void tcgen05_after_thread_sync() {}
inline void tmem_allocate(uint *address, int columns) { units::allocate(address, columns); }
inline void tmem_deallocate(uint *, int columns) { units::allocated -= columns * units::leads(); }
inline void tcgen05_mma_arrive(Barrier *barrier) {
  if (units::leads()) units::products.push_back([=] { barrier->arrive(); });
}
inline const uchar *make_sf_smem_desc(void *at) { return static_cast<uchar *>(at); }
// 32 rows of 16 bytes, to each quarter of the lanes.
template <bool> void tcgen05_cp(const uchar *from, uint to) {
  if (units::leads())
    units::products.push_back([=] {
      for (int lane = 0; lane < 128; ++lane) memcpy(&units::tensor_memory[lane][to], from + lane % 32 * 16, 16);
    });
}
template <DataType, bool>
void tcgen05mma_blockscaled_ss(uint64_t a, uint64_t b, uint to, bool adds, uint shape, uint a_scales, uint b_scales) {
  ptx::require(shape >> 23 & 1, "the scales are not E8M0");
  if (units::leads())
    units::multiply(to, a, b, shape, adds, [=](int side, int row) {
      uint word = host::bits<uint>(units::tensor_memory[row][(side ? b_scales : a_scales) + row / 32]);
      int exponent = word >> (shape >> (side ? 4 : 29) & 3) * 8 & 255;
      return exponent == 255 ? NAN : ldexp(1., exponent - 127);
    });
}
// It names no lane, and relies on each warp getting its own.
template <int Columns, bool> void tcgen05_ld_32dp32bNx(uint from, int column, float *to) {
  for (int i = 0; i < Columns; ++i) to[i] = units::read(from, threadIdx.x % 128, column + i);
}
} // namespace tl

inline void ptx::execute_on_tensor_memory(const char *text, void **at) {
  auto has = [&](const char *part) { return strstr(text, part); };
  auto word = [&](int i) { return *static_cast<uint *>(at[i]); };
  if (has("tcgen05.alloc")) {
    units::allocate(reinterpret_cast<uint *>(host::shared_memory + word(0)), word(1));
  } else if (has("tcgen05.relinquish_alloc_permit")) {
    __syncwarp(), units::has_relinquished = true;
  } else if (has("tcgen05.dealloc")) {
    tl::tmem_deallocate(nullptr, word(1));
  } else if (has("tcgen05.mma.cta_group::1.kind::f8f6f4 [%0], %1, %2, %3, p") && has("setp.ne.b32 p, %4, 0")) {
    require((word(3) & 0x7f) == 1 << 4, "the sums are not dense FP32");
    auto descriptor = [&](int i) { return *static_cast<uint64_t *>(at[i]); };
    units::multiply(word(0), descriptor(1), descriptor(2), word(3), word(4), [](int, int) { return 1; });
  } else if (has("tcgen05.commit")) {
    units::products.push_back([barrier = host::shared_memory + word(0)] { reinterpret_cast<Barrier *>(barrier)->arrive(); });
  } else if (has("tcgen05.ld.sync.aligned.16x256b.x4.b32")) {
    for (int i = 0, lane = threadIdx.x % 32; i < 16; ++i)
      *static_cast<float *>(at[i]) = units::read(word(16), lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
  } else {
    require(has("tcgen05.fence") || has("tcgen05.wait::ld"), text);
  }
}
