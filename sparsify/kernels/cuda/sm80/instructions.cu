// The instructions of sm_80 that convolve.cu is built from. Addresses in shared memory are u32.

#if INT8
typedef int Sum;
DEVICE u32 bits_of(Sum sum) { return sum; }
DEVICE Sum as_sum(u32 bits) { return bits; }
#else
typedef float Sum;
DEVICE u32 bits_of(Sum sum) { return __float_as_uint(sum); }
DEVICE Sum as_sum(u32 bits) { return __uint_as_float(bits); }
#endif

// Makes the compiler compute `x` here, and once.
DEVICE void keep(float& x) { asm volatile("" : "+f"(x)); }
DEVICE void keep(u32& x) { asm volatile("" : "+r"(x)); }
DEVICE void keep(char*& x) {
  asm volatile("" : "+l"(x));
  __builtin_assume(__isGlobal(x));
}

DEVICE u32 shared_start() {
  extern __shared__ __align__(128) char shared[];
  return __cvta_generic_to_shared(shared);
}

// The compiler then knows that a warp's threads agree on it.
DEVICE u32 own_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Starts to copy 16 bytes, or to write zeros where they do not exist.
DEVICE void copy_if(bool condition, u32 to, const char* from, bool exists = true) {
  asm volatile("{.reg .pred p, absent; setp.ne.u32 p, %0, 0; setp.eq.u32 absent, %3, 0;"
               "@p cp.async.cg.shared.global.L2::128B [%1], [%2], 16, absent;}"
               ::"r"((u32)condition), "r"(to), "l"(from), "r"((u32)exists));
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Until no more than `PENDING` of the block's commits are in flight.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  __syncthreads();
}

DEVICE void prefetch(const char* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE u32 load_word(u32 at) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(at));
  return word;
}

DEVICE uint4 load_vector(u32 at) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at));
  return v;
}

template <int COUNT>
DEVICE void load_words(u32 at, u32 (&words)[COUNT]) {
  if constexpr (COUNT == 1) {
    words[0] = load_word(at);
  } else if constexpr (COUNT == 2) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(at));
  } else {
    const uint4 v = load_vector(at);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  }
}

DEVICE void store_vector(u32 at, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"r"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// Thread `8 * i + j` gives the address of the i-th 16 bytes of pixel j.
DEVICE uint4 load_pixels(u32 at) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at));
  return v;
}

// The promise that each pair of positions ascends makes the product faster after sm_90.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define MMA_SP "mma.sp::ordered_metadata.sync.aligned."
#else
#define MMA_SP "mma.sp.sync.aligned."
#endif

#define SUMS(kind) kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])
#define WORDS(v) "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
#if SPARSE
#define PRODUCT(kind, dense_shape, sparse_shape, types)                                     \
  asm volatile(MMA_SP sparse_shape ".row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}," \
               "{%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"                            \
               : SUMS(kind) : WORDS(values), WORDS(pixels), "r"(positions), "n"(HALF))
#else
#define PRODUCT(kind, dense_shape, sparse_shape, types)                                     \
  asm volatile("mma.sync.aligned." dense_shape ".row.col." types " {%0, %1, %2, %3},"       \
               "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                              \
               : SUMS(kind) : WORDS(values), "r"(HALF ? pixels.z : pixels.x),               \
                 "r"(HALF ? pixels.w : pixels.y))
#endif

// 16 filters by 8 pixels. A dense product takes one `half` of each pixel's 64 bytes. A sparse one
// takes all, and in 16 bits, the positions of that half of the threads.
template <bool IS_UNSIGNED, int HALF = 0>
DEVICE void multiply(Sum (&sums)[4], uint4 values, u32 positions, uint4 pixels, int half) {
  if constexpr (HALF == 0 && !(SPARSE && INT8))
    if (half) return multiply<IS_UNSIGNED, 1>(sums, values, positions, pixels, half);
#if INT8
  if (IS_UNSIGNED) PRODUCT("+r", "m16n8k32", "m16n8k64", "s32.s8.u8.s32");
  else PRODUCT("+r", "m16n8k32", "m16n8k64", "s32.s8.s8.s32");
#else
  PRODUCT("+f", "m16n8k16", "m16n8k32", "f32." ELEMENT "." ELEMENT ".f32");
#endif
}
