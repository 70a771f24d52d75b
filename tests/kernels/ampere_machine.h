// Enough of an sm_80 multiprocessor to run the kernels' own source on a CPU, from PTX's manual.
//
// Each thread is a coroutine. A warp runs as far ahead of the others as the barriers let it. An
// asynchronous copy spoils its target at once and lands as late as it may, so races show.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __host__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __builtin_assume(fact)
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

typedef unsigned word;
struct uint4 { word x, y, z, w; };
struct float2 { float x, y; };
struct { word x; } threadIdx, blockIdx;
alignas(128) char shared[256 << 10];

namespace machine {
enum State { running, waiting, done };
struct Copy { word to, group; const char* from; };
struct Thread {
  ucontext_t context;
  State state;
  word turns, groups, first, last;
  Copy copies[1024];
  char stack[1 << 16];
} *threads;
ucontext_t scheduler;
word shared_bytes, faults, offered[2][32][12];
const char* const* ranges;  // of global memory, in pairs that end with null

void yield(State state) {
  threads[threadIdx.x].state = state;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

// Each lane's words.
template <class... Words>
auto exchange(Words... words) {
  const word turn = threads[threadIdx.x].turns++ % 2, own[] = {word(words)...};
  memcpy(offered[turn][threadIdx.x % 32], own, sizeof own);
  yield(running);
  return offered[turn];
}

char* at(word address, word bytes) {
  const bool is_wrong = address % bytes || address + bytes > shared_bytes;
  faults |= is_wrong;
  return shared + (is_wrong ? 0 : address);
}

bool is_readable(const char* from, word bytes = 16) {
  for (auto range = ranges; *range; range += 2)
    if (range[0] <= from && from + bytes <= range[1] && (size_t)from % bytes == 0) return true;
  faults |= 2;
  return false;
}

template <class To, class From>
To cast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

struct f16 {
  static constexpr int bits = 16;
  static float value(word x) { return cast<_Float16>(x); }
  static word round(float x) { return cast<unsigned short>(_Float16(x)); }
};
struct bf16 {
  static constexpr int bits = 16;
  static float value(word x) { return cast<float>(x << 16); }
  static word round(float x) {
    const word all = cast<word>(x);
    return x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
};
struct s8 { static constexpr int bits = 8; static int value(word x) { return (signed char)x; } };
struct u8 { static constexpr int bits = 8; static int value(word x) { return (unsigned char)x; } };

// A lane offers four words of A, four of B, the positions, and which half of the lanes has them.
template <class A, class B, bool IS_SPARSE, class Sum>
Sum dot(const word (*lanes)[12], int row, int column) {
  constexpr int IN_A_WORD = 32 / A::bits, QUARTER = 4 * IN_A_WORD;
  Sum sum = 0;
  for (int kept = 0; kept < 2 * QUARTER; kept++) {
    const word* quad = lanes[row % 8 * 4];
    int k = kept;
    if (IS_SPARSE) {
      const int lane = A::bits == 16 ? kept / 8 + 2 * quad[9] : kept / 16 * 2 + row / 8;
      const int bit = A::bits == 16 ? row / 8 * 16 + kept % 8 * 2 : kept % 16 * 2;
      const word nibble = quad[12 * lane + 8] >> (bit & ~3) & 15;
      faults |= 4 * (nibble % 4 >= nibble / 4);
      k = kept / 2 * 4 + (nibble >> (bit & 2) & 3);
    }
    const word a = quad[kept % QUARTER / IN_A_WORD * 12 + kept / QUARTER * 2 + row / 8];
    const word b = lanes[column * 4 + k % QUARTER / IN_A_WORD][4 + k / QUARTER];
    sum += A::value(a >> kept % IN_A_WORD * A::bits) * B::value(b >> k % IN_A_WORD * A::bits);
  }
  return sum;
}

template <class A, class B, bool IS_SPARSE, class Sum>
void product(Sum* const (&sums)[4], const word (*lanes)[12]) {
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++)
    *sums[i] += dot<A, B, IS_SPARSE, Sum>(lanes, lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2);
}

// Says what went wrong: 1 for shared memory, 2 for global memory, 4 for positions, 8 for banks.
word run(void (*kernel)(), word blocks, word count, word bytes, const char* const* memory) {
  static void (*body)();
  body = kernel, shared_bytes = bytes, ranges = memory, faults = 0;
  threads = (Thread*)malloc(count * sizeof(Thread));
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(shared, 0xff, bytes);
    for (Thread* own = threads; own < threads + count; own++) {
      own->state = running, own->turns = own->groups = own->first = own->last = 0;
      getcontext(&own->context);
      own->context.uc_stack = {own->stack, 0, sizeof own->stack};
      makecontext(&own->context, [] { body(), yield(done); }, 0);
    }
    for (bool is_live = true; is_live;) {
      is_live = false;
      for (word first = 0; first < count; first += 32) {
        if (threads[first].state == done) continue;
        do {
          for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++)
            swapcontext(&scheduler, &threads[threadIdx.x].context);
        } while (threads[first].state == running);
        is_live = true;
      }
    }
  }
  free(threads);
  return faults;
}
}  // namespace machine

// ---- CUDA's own functions

inline void __syncthreads() { machine::yield(machine::waiting); }
inline word __cvta_generic_to_shared(const char* at) { return at - shared; }
inline word __shfl_sync(word, word x, int lane) { return machine::exchange(x)[lane][0]; }
template <class T>
T __ldg(const T* at) { return machine::is_readable((const char*)at, sizeof(T)) ? *at : T{}; }
inline word __float_as_uint(float x) { return machine::cast<word>(x); }
inline int __float_as_int(float x) { return machine::cast<int>(x); }
inline float __uint_as_float(word x) { return machine::cast<float>(x); }

inline word __byte_perm(word low, word high, word choices) {
  const unsigned long long all = (unsigned long long)high << 32 | low;
  word bytes = 0;
  for (int i = 0; i < 4; i++) bytes |= (all >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  return bytes;
}

// ---- Instructions, named as in PTX with an underscore for each dot

namespace ptx {
using namespace machine;

inline float max_NaN(float x, float y) { return x != x || y != y ? NAN : fmaxf(x, y); }

template <class Element>
word greater(word x, word y) {
  word result = 0;
  for (int shift = 0; shift < 32; shift += Element::bits) {
    const auto a = Element::value(x >> shift), b = Element::value(y >> shift);
    result |= (a > b || a != a ? x : y) & ((1u << Element::bits) - 1) << shift;
  }
  return result;
}

inline word pack(int high, int low, word above, int least) {
  const auto byte = [&](int x) { return int(fmin(fmax(x, least), least + 255)) & 255; };
  return above << 16 | byte(high) << 8 | byte(low);
}

inline void setp_ne_u32(bool& p, word x, word y) { p = x != y; }
inline void setp_eq_u32(bool& p, word x, word y) { p = x == y; }
inline void max_NaN_f32(float& d, float x, float y) { d = max_NaN(x, y); }
inline void min_NaN_f32(float& d, float x, float y) { d = -max_NaN(-x, -y); }
inline void ex2_approx_ftz_f32(float& d, float x) { d = exp2f(x); }
inline void rcp_approx_ftz_f32(float& d, float x) { d = 1 / x; }
inline void tanh_approx_f32(float& d, float x) { d = tanhf(x); }
inline void cvt_rni_s32_f32(int& d, float x) { d = rintf(fminf(fmaxf(x, -1e9f), 1e9f)); }
inline void cvt_pack_sat_u8_s32_b32(word& d, int a, int b, word c) { d = pack(a, b, c, 0); }
inline void cvt_pack_sat_s8_s32_b32(word& d, int a, int b, word c) { d = pack(a, b, c, -128); }
inline void prefetch_global_L2(const char*) {}
inline void ld_shared_u32(word& d, word address) { d = *(word*)at(address, 4); }

inline void ld_shared_v2_u32(word& x, word& y, word address) {
  const word* v = (word*)at(address, 8);
  x = v[0], y = v[1];
}

inline void ld_shared_v4_u32(word& x, word& y, word& z, word& w, word address) {
  const word* v = (word*)at(address, 16);
  x = v[0], y = v[1], z = v[2], w = v[3];
}

inline void st_shared_v4_u32(word address, word x, word y, word z, word w) {
  *(uint4*)at(address, 16) = {x, y, z, w};
}

inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(word& x, word& y, word& z, word& w, word own) {
  const auto lanes = exchange(own);
  const word lane = threadIdx.x % 32;
  word* matrices[] = {&x, &y, &z, &w};
  for (int i = 0; i < 4; i++) {
    *matrices[i] = ((word*)at(lanes[8 * i + lane / 4][0], 16))[lane % 4];
    word banks = 0;
    for (int row = 0; row < 8; row++) banks |= 1 << lanes[8 * i + row][0] / 16 % 8;
    faults |= 8 * (banks != 255);
  }
}

inline void cp_async_cg_shared_global_L2_128B(word to, const char* from, int, bool is_absent) {
  Thread& own = threads[threadIdx.x];
  memset(at(to, 16), 0xff, 16);
  if (is_absent || !is_readable(from)) from = nullptr;
  own.copies[own.last++ % 1024] = {to, own.groups, from};
}

inline void cp_async_commit_group() { threads[threadIdx.x].groups++; }

inline void cp_async_wait_group(word pending) {
  Thread& own = threads[threadIdx.x];
  for (; own.first < own.last; own.first++) {
    const Copy copy = own.copies[own.first % 1024];
    if (copy.group + pending >= own.groups) return;
    copy.from ? memcpy(at(copy.to, 16), copy.from, 16) : memset(at(copy.to, 16), 0, 16);
  }
}

#define FOUR(type, name) type name##0, type name##1, type name##2, type name##3
#define PRODUCTS(dense, sparse, types, Sum, A, B)                                                 \
  inline void mma_sync_aligned_##dense##_row_col_##types(FOUR(Sum&, d), FOUR(word, a), word b0,   \
                                                         word b1, FOUR(Sum, c)) {                 \
    product<A, B, false, Sum>({&d0, &d1, &d2, &d3}, exchange(a0, a1, a2, a3, b0, b1));            \
  }                                                                                               \
  inline void mma_sp_sync_aligned_##sparse##_row_col_##types(                                     \
      FOUR(Sum&, d), FOUR(word, a), FOUR(word, b), FOUR(Sum, c), word positions, int half) {       \
    product<A, B, true, Sum>({&d0, &d1, &d2, &d3},                                                \
                             exchange(a0, a1, a2, a3, b0, b1, b2, b3, positions, half));          \
  }
#define HALVES(E)                                                                                 \
  PRODUCTS(m16n8k16, m16n8k32, f32_##E##_##E##_f32, float, E, E)                                  \
  inline void max_NaN_##E##x2(word& d, word x, word y) { d = greater<E>(x, y); }                  \
  inline void cvt_f32_##E(float& d, word x) { d = E::value(x); }                                  \
  inline void cvt_rn_##E##x2_f32(word& d, float a, float b) {                                     \
    d = E::round(a) << 16 | E::round(b);                                                          \
  }                                                                                               \
  inline void cvt_rn_relu_##E##x2_f32(word& d, float a, float b) {                                \
    cvt_rn_##E##x2_f32(d, max_NaN(a, 0), max_NaN(b, 0));                                          \
  }
HALVES(f16)
HALVES(bf16)
PRODUCTS(m16n8k32, m16n8k64, s32_s8_s8_s32, int, s8, s8)
PRODUCTS(m16n8k32, m16n8k64, s32_s8_u8_s32, int, s8, u8)
}  // namespace ptx

inline word __vmaxu4(word x, word y) { return ptx::greater<machine::u8>(x, y); }
inline word __vmaxs4(word x, word y) { return ptx::greater<machine::s8>(x, y); }
