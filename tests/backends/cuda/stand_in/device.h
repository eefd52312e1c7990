// Stands in for a GPU, so that g++ can run the kernels' own source: threads, barriers, shuffles and ptx.cuh.
//
// Each thread is a fiber. One warp runs as far as it can before the next starts, in an order that flips
// from block to block, so a missing barrier gives wrong results. An access that leaves a buffer for the
// guard page beside it, or a barrier that some threads never reach, ends the launch with an error.
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace host {

struct Barrier { unsigned arrived, round; };
struct Offer { unsigned long long words[3]; int operation; };
struct Copy { unsigned* to; const unsigned* from; };
struct Fiber {
  void* resume[5];
  Barrier* barrier;
  unsigned round, exchanges, copy_count;
  bool started, done;
  Copy copies[128];
};

static Fiber fibers[THREADS];
static Barrier block_barrier, warp_barriers[THREADS / 32];
static Offer offers[2][THREADS];
static void* scheduler[5];
static unsigned* shared;
static void (*body)();
static sigjmp_buf escape;
enum Failure { NONE, BAD_ACCESS, STUCK, DIVERGED, COPY_PENDING };

[[noreturn]] inline void fail(Failure failure) { siglongjmp(escape, failure); }

// Unlike swapcontext, these make no system call.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

static void wait(Barrier& barrier, unsigned threads) {
  Fiber& self = fibers[threadIdx.x];
  self.barrier = &barrier, self.round = barrier.round;
  if (++barrier.arrived == threads) barrier.arrived = 0, ++barrier.round;
  switch_to(self.resume, scheduler);
}

// Show `value` to the warp, and return every lane's.
template <class T>
static const Offer* exchange(int operation, const T& value) {
  static_assert(sizeof(T) <= sizeof(Offer::words));
  Offer* turn = offers[fibers[threadIdx.x].exchanges++ % 2];
  turn[threadIdx.x].operation = operation;
  memcpy(turn[threadIdx.x].words, &value, sizeof(T));
  wait(warp_barriers[threadIdx.x / 32], 32);
  const Offer* lanes = turn + threadIdx.x / 32 * 32;
  if (lanes[0].operation != operation) fail(DIVERGED);
  return lanes;
}

template <class To, class From>
To bits(const From& value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

static void fiber_main() {
  for (Fiber& self = fibers[threadIdx.x];;) {
    body();
    if (self.copy_count) fail(COPY_PENDING);
    self.done = true;
    switch_to(self.resume, scheduler);
  }
}

__attribute__((noinline)) static void start_fiber() {
  alignas(16) static char stacks[THREADS][1 << 16];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, sizeof(stacks[0])};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static bool run_warp(unsigned warp, bool backwards) {
  bool moved = false;
  for (unsigned lane = 0; lane < 32; ++lane) {
    Fiber& fiber = fibers[threadIdx.x = 32 * warp + (backwards ? 31 - lane : lane)];
    if (fiber.done || (fiber.barrier && fiber.barrier->round == fiber.round)) continue;
    moved = true;
    if (std::exchange(fiber.started, true)) switch_to(scheduler, fiber.resume);
    else start_fiber();
  }
  return moved;
}

static void run_block() {
  const bool backwards = blockIdx.x % 2;
  memset(shared, 0xa5, SHARED_BYTES);
  for (Fiber& fiber : fibers) fiber.done = false, fiber.barrier = nullptr, fiber.exchanges = 0;
  for (bool moved = true; std::exchange(moved, false);)
    for (unsigned warp = 0; warp < THREADS / 32; ++warp)
      while (run_warp(backwards ? THREADS / 32 - 1 - warp : warp, backwards)) moved = true;
  for (Fiber& fiber : fibers)
    if (!fiber.done) fail(STUCK);
}

static int run_grid(unsigned blocks) {
  struct sigaction trap = {}, segv, ill;
  trap.sa_handler = [](int) { fail(BAD_ACCESS); };
  sigaction(SIGSEGV, &trap, &segv), sigaction(SIGILL, &trap, &ill);
  const int failure = sigsetjmp(escape, 1);
  if (!failure)
    for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block();
  sigaction(SIGSEGV, &segv, nullptr), sigaction(SIGILL, &ill, nullptr);
  if (failure) {
    memset(fibers, 0, sizeof(fibers)), memset(warp_barriers, 0, sizeof(warp_barriers));
    block_barrier = {};
  }
  return failure;
}

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  kernel(bits<Parameters>(*(char (*)[sizeof(Parameters)])arguments[I])...);
}

template <class... Parameters>
struct Signature {
  static constexpr size_t count = sizeof...(Parameters), sizes[] = {sizeof(Parameters)...};
  static const char* text() { return __PRETTY_FUNCTION__; }
};
template <class... Parameters>
Signature<Parameters...> signature(void (*)(Parameters...));

}  // namespace host

#define EXPORT(kernel)                                                                                   \
  using Signature = decltype(host::signature(kernel));                                                   \
  extern "C" const char* parameters() { return Signature::text(); }                                      \
  extern "C" int parameter_size(int index) { return Signature::sizes[index]; }                           \
  extern "C" int launch(unsigned blocks, unsigned* shared, void** arguments) {                           \
    static void** given;                                                                                 \
    given = arguments, host::shared = shared;                                                            \
    host::body = [] { host::call(kernel, given, std::make_index_sequence<Signature::count>()); };        \
    return host::run_grid(blocks);                                                                       \
  }

// CUDA's built-ins. The kernels use only whole-warp masks.

inline void __syncthreads() { host::wait(host::block_barrier, THREADS); }
inline void __syncwarp() { host::exchange(__LINE__, 0); }
template <class T>
T __shfl_sync(unsigned, T value, int lane) { return host::bits<T>(host::exchange(__LINE__, value)[lane % 32]); }
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) { return __shfl_sync(mask, value, threadIdx.x ^ flip); }
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned lanes) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < lanes ? 0 : lanes));
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const host::Offer* lanes = host::exchange(__LINE__, vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= (unsigned)host::bits<bool>(lanes[lane]) << lane;
  return votes;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline unsigned atomicOr(unsigned* at, unsigned value) { return std::exchange(*at, *at | value); }
inline unsigned atomicMax(unsigned* at, unsigned value) { return std::exchange(*at, *at > value ? *at : value); }
template <class T>
void atomicAdd(T* at, T value) { *at += value; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return high << by | low >> (32 - by); }
inline float __uint_as_float(unsigned value) { return host::bits<float>(value); }
inline unsigned __float_as_uint(float value) { return host::bits<unsigned>(value); }
inline double __longlong_as_double(long long value) { return host::bits<double>(value); }
template <class T>
T min(T a, T b) { return a < b ? a : b; }
template <class T>
T max(T a, T b) { return a > b ? a : b; }
template <class T>
T __ldg(const T* at) { return *at; }
#define __ffs __builtin_ffs
#define __clz __builtin_clz
#define __popc __builtin_popcount
#define fabs __builtin_fabs
#define fmax __builtin_fmax
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define copysignf __builtin_copysignf
#define rint __builtin_rint
#define rintf __builtin_rintf
#define sqrt __builtin_sqrt
#define sqrtf __builtin_sqrtf

// ptx.cuh

inline unsigned* shared_memory() { return host::shared; }
template <class T>
const T* settled(const T* pointer) { return pointer; }
inline double widened(float value) { return value; }
inline float narrowed(double value) { return value; }
inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? 0.f : value; }
inline float times(float a, float b) { return a * b; }
inline float plus(float a, float b) { return a + b; }
inline float minus(float a, float b) { return a - b; }
inline bool below(float a, float b) { return a < b; }
inline float exact_sum(float sum, float a, float b) { return sum + a * b; }
inline unsigned turned(unsigned offset, unsigned turn, float value, float cut) { return value > cut ? offset ^ turn : offset; }

inline unsigned bfloat_pair(float first, float second) {
  const auto nearest = [](unsigned bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
  return nearest(__float_as_uint(first)) | nearest(__float_as_uint(second)) << 16;
}

// The fragments of mma.m16n8k16 in the PTX manual. With g = lane / 4 and q = lane % 4, a lane holds
// A[g + 8 (r % 2)][2q + 8 (r / 2) + h] and B[2q + 8r + h][g] in half h of register r, and
// C[g + 8 (i / 2)][2q + i % 2] as sum i.
inline void multiply_add(float (&sum)[4], const unsigned (&rows)[4], uint2 normals) {
  const unsigned own[6] = {rows[0], rows[1], rows[2], rows[3], normals.x, normals.y};
  const host::Offer* lanes = host::exchange(__LINE__, own);
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) {
      const unsigned short* a = (const unsigned short*)lanes[4 * g + k % 8 / 2].words;
      const unsigned short* b = (const unsigned short*)lanes[4 * (2 * q + i % 2) + k % 8 / 2].words;
      union { unsigned bits; float value; } left{(unsigned)a[2 * (i / 2 + 2 * (k / 8)) + k % 2] << 16},
          right{(unsigned)b[2 * (4 + k / 8) + k % 2] << 16};
      sum[i] += left.value * right.value;
    }
}

// The destination is spoilt at once and filled at the last moment, as it may be on a GPU.
inline void start_copy(unsigned* to, const unsigned* from) {
  host::Fiber& self = host::fibers[threadIdx.x];
  *(uint4*)to = {0xa5a5a5a5, 0xa5a5a5a5, 0xa5a5a5a5, 0xa5a5a5a5};
  self.copies[self.copy_count++] = {to, from};
}

inline void finish_copies() {
  for (host::Fiber& self = host::fibers[threadIdx.x]; self.copy_count;) {
    const host::Copy copy = self.copies[--self.copy_count];
    *(uint4*)copy.to = *(const uint4*)copy.from;
  }
}
