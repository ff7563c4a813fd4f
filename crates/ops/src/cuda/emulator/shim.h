// Stands in for prelude.cu and for CUDA itself, so that a kernel's own source runs on the host.
//
// A block's threads are fibers. Each warp runs as far as it can before the next starts, in one order or the
// reverse, and memory that a kernel must not read yet holds NaN, so a missing barrier changes the result.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

using std::max, std::min;

#define KERNEL(name, threads) constexpr unsigned most_threads_of_##name = threads; static void name
#define UNROLL

struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct Index { unsigned x; };
static Index threadIdx, blockIdx, blockDim, gridDim;

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float power_of_two(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }
inline float reciprocal(float value) { return 1 / value; }

inline unsigned pack_bf16(float low, float high) {
  auto round = [](float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

namespace emulator {

constexpr int STACK_BYTES = 64 << 10, GUARD_BYTES = 1024;

struct Barrier { unsigned arrived, passed; };
struct Copy { void* to; const void* from; int bytes; };

struct Fiber {
  jmp_buf resume;
  std::unique_ptr<char[]> stack;
  bool is_done;
  const Barrier* barrier;
  unsigned passed_before;
  std::vector<Copy> copies;
  // Its part in an operation of the whole warp.
  const void* row;
  unsigned given[6], received[4];
  float sums[4];
};

static Fiber fibers[1024];
static Barrier block_barrier, warp_barriers[32];
static jmp_buf scheduler;
static std::function<void()> body;
static std::vector<uint4> shared;
static size_t shared_bytes;
static const char* fault;

inline Fiber& self() { return fibers[threadIdx.x]; }
inline void yield() { if (!_setjmp(self().resume)) _longjmp(scheduler, 1); }
inline void require(bool holds, const char* otherwise) { if (!holds && !fault) fault = otherwise; }

static void live() {
  for (;;) {
    body();
    require(self().copies.empty(), "a thread ended with a copy in flight");
    self().is_done = true;
    yield();
  }
}

// Only a fiber's first start goes through ucontext, whose switches make a system call.
static void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.stack) _longjmp(fiber.resume, 1);
  fiber.stack.reset(new char[STACK_BYTES]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = STACK_BYTES};
  makecontext(&context, live, 0);
  setcontext(&context);
}

// The last to arrive does `work`.
template <class Work>
void meet(Barrier& barrier, unsigned count, Work work) {
  self().barrier = &barrier, self().passed_before = barrier.passed;
  if (++barrier.arrived == count) work(), barrier = {0, barrier.passed + 1};
  yield();
}

template <class Work>
void meet_warp(Work work) {
  meet(warp_barriers[threadIdx.x / 32], 32, [&] { work(fibers + threadIdx.x / 32 * 32); });
}

static bool run_warp(unsigned warp, bool reversed) {
  bool has_run = false;
  for (unsigned lane = 0; lane < 32; lane++) {
    threadIdx.x = 32 * warp + (reversed ? 31 - lane : lane);
    Fiber& fiber = self();
    if (fiber.is_done || (fiber.barrier && fiber.barrier->passed == fiber.passed_before)) continue;
    resume(fiber), has_run = true;
  }
  return has_run;
}

static void run_block(bool reversed) {
  memset(shared.data(), 0xff, shared.size() * 16);
  for (unsigned thread = 0; thread < blockDim.x; thread++) fibers[thread].is_done = false, fibers[thread].barrier = nullptr;
  for (bool has_run = true; std::exchange(has_run, false);)
    for (unsigned warps = blockDim.x / 32, warp = 0; warp < warps; warp++)
      while (run_warp(reversed ? warps - 1 - warp : warp, reversed)) has_run = true;
  require(std::all_of(fibers, fibers + blockDim.x, [](Fiber& fiber) { return fiber.is_done; }),
          "some threads wait at a barrier that others never reach");
  auto guard = (unsigned char*)shared.data() + shared_bytes;
  require(std::count(guard, guard + GUARD_BYTES, 0xff) == GUARD_BYTES, "shared memory was overrun");
}

inline void require_shared(const void* place, int bytes) {
  size_t offset = (const char*)place - (const char*)shared.data();
  require(offset % bytes == 0 && offset + bytes <= shared_bytes, "a shared address is misaligned or outside");
}

// As in mod.rs and driver.rs.
struct Argument { unsigned long long words[3]; size_t bytes; };
struct Launch { const Argument* arguments; size_t count, blocks, threads, shared_bytes, reversed; };

template <class Parameter>
Parameter take(const Argument& argument) {
  require(argument.bytes == sizeof(Parameter), "an argument has the wrong size");
  Parameter parameter;
  memcpy(&parameter, argument.words, sizeof parameter);
  return parameter;
}

// Returns what went wrong, if anything.
template <class... Parameters>
const char* launch(void (*kernel)(Parameters...), unsigned most_threads, const Launch& launch) {
  if (launch.count != sizeof...(Parameters)) return "the number of arguments is wrong";
  if (launch.threads % 32 || launch.threads > most_threads) return "the number of threads is wrong";
  if (launch.shared_bytes > 99 << 10) return "some Ampere GPUs have less shared memory";
  fault = nullptr, block_barrier = {}, std::fill_n(warp_barriers, 32, Barrier{});
  [&]<size_t... I>(std::index_sequence<I...>) {
    body = std::bind_front(kernel, take<Parameters>(launch.arguments[I])...);
  }(std::index_sequence_for<Parameters...>{});
  gridDim.x = launch.blocks, blockDim.x = launch.threads, shared_bytes = launch.shared_bytes;
  shared.resize((shared_bytes + GUARD_BYTES) / 16 + 1);
  for (unsigned block = 0; block < gridDim.x && !fault; block++) {
    blockIdx.x = launch.reversed ? gridDim.x - 1 - block : block;
    run_block(launch.reversed);
  }
  if (fault) for (Fiber& fiber : fibers) fiber.stack.reset(), fiber.copies.clear();
  return fault;
}

}  // namespace emulator

#define EXPORT(name) \
  extern "C" __attribute__((visibility("default"))) const char* launch_##name(const emulator::Launch* launch) { \
    return emulator::launch(name, most_threads_of_##name, *launch); \
  }

inline char* shared_memory() { return (char*)emulator::shared.data(); }
inline void __syncthreads() { emulator::meet(emulator::block_barrier, blockDim.x, [] {}); }

inline float from_lane(float value, int lane) {
  using namespace emulator;
  self().given[0] = __float_as_uint(value), self().given[1] = lane % 32u;
  meet_warp([](Fiber* lanes) {
    for (int lane = 0; lane < 32; lane++) lanes[lane].received[0] = lanes[lanes[lane].given[1]].given[0];
  });
  return __uint_as_float(self().received[0]);
}

template <int BYTES>
void start_copy(void* to, const void* from, bool present) {
  static const uint4 zeros = {};
  emulator::require_shared(to, BYTES);
  emulator::require((size_t)from % BYTES == 0, "a copy's source is misaligned");
  memset(to, 0xff, BYTES);
  emulator::self().copies.push_back({to, present ? from : &zeros, BYTES});
}

inline void finish_copies() {
  for (auto [to, from, bytes] : emulator::self().copies) memcpy(to, from, bytes);
  emulator::self().copies.clear();
}

template <bool TRANSPOSED>
void load_matrices(unsigned (&pairs)[4], const void* row) {
  using namespace emulator;
  require_shared(self().row = row, 16);
  meet_warp([](Fiber* lanes) {
    for (int matrix = 0; matrix < 4; matrix++)
      for (int lane = 0; lane < 32; lane++) {
        auto at = [&](int row, int col) -> unsigned {
          if (TRANSPOSED) std::swap(row, col);
          return ((const unsigned short*)lanes[8 * matrix + row].row)[col];
        };
        lanes[lane].received[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
      }
  });
  memcpy(pairs, self().received, sizeof pairs);
}

// The layouts are those of "Matrix Fragments for mma.m16n8k16 with floating point type" in the PTX manual.
inline void multiply_matrices(float (&sums)[4], const unsigned (&left)[4], unsigned upper, unsigned lower) {
  using namespace emulator;
  memcpy(self().given, left, sizeof left), self().given[4] = upper, self().given[5] = lower;
  memcpy(self().sums, sums, sizeof sums);
  meet_warp([](Fiber* lanes) {
    float a[16][16], b[16][8];
    for (int lane = 0; lane < 32; lane++)
      for (int half = 0; half < 2; half++) {
        auto number = [&](int word) { return __uint_as_float(lanes[lane].given[word] >> 16 * half << 16); };
        int group = lane / 4, col = lane % 4 * 2 + half;
        for (int word = 0; word < 4; word++) a[group + word % 2 * 8][col + word / 2 * 8] = number(word);
        for (int word = 0; word < 2; word++) b[col + word * 8][group] = number(4 + word);
      }
    for (int row = 0; row < 16; row++) {
      float products[8] = {};
      for (int k = 0; k < 16; k++)
        for (int col = 0; col < 8; col++) products[col] += a[row][k] * b[k][col];
      for (int col = 0; col < 8; col++) lanes[row % 8 * 4 + col / 2].sums[row / 8 * 2 + col % 2] += products[col];
    }
  });
  memcpy(sums, self().sums, sizeof sums);
}
