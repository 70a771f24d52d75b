/* Vectors of LANES floats, in the extensions that GCC and Clang share. */

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define CACHE_LINE 64
/* Of a product that keeps four sums for each. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define STRIP_VECTORS 6 /* 24 sums in 32 registers */
#else
#define STRIP_VECTORS 3 /* 12 sums in 16 */
#endif

typedef float vec __attribute__((vector_size(4 * LANES), may_alias));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t bits __attribute__((vector_size(4 * LANES), may_alias));
typedef float four __attribute__((vector_size(16)));
typedef int32_t quad __attribute__((vector_size(16), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), may_alias));

#if LANES == 4
#define LANE_NUMBERS 0, 1, 2, 3
#define EVEN_LANES 0, 2, 4, 6
#define ODD_LANES 1, 3, 5, 7
#elif LANES == 8
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#elif LANES == 16
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_LANES 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#else
#error "LANES must be 4, 8 or 16"
#endif

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t whole_vectors(int64_t floats) { return (floats + LANES - 1) & -LANES; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec x) { *(unaligned_vec *)to = x; }

#ifdef __clang__
#define SHUFFLE(indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(indices, a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif

/* Every second float, from the first or the second on. Reads 2 * LANES of them. */
INLINE vec load_phase(const float *from, const bool is_odd) {
    vec low = load(from), high = load(from + LANES);
#if LANES == 8 /* two cheap shuffles, where GCC would pick three dear ones */
    typedef int64_t pairs __attribute__((vector_size(32)));
    pairs mixed = (pairs)(is_odd ? SHUFFLE(bits, low, high, 1, 3, 9, 11, 5, 7, 13, 15)
                                 : SHUFFLE(bits, low, high, 0, 2, 8, 10, 4, 6, 12, 14));
    return (vec)SHUFFLE(pairs, mixed, mixed, 0, 2, 1, 3);
#else
    return is_odd ? SHUFFLE(bits, low, high, ODD_LANES) : SHUFFLE(bits, low, high, EVEN_LANES);
#endif
}

INLINE vec load_even(const float *from) { return load_phase(from, false); }

/* The lanes of the two in turn. */
INLINE void store_zipped(float *to, vec even, vec odd) {
#ifdef __clang__
    UNROLLED for (int i = 0; i < LANES; i++) to[2 * i] = even[i], to[2 * i + 1] = odd[i];
#else
    const bits lanes = {LANE_NUMBERS}, low = lanes / 2 + lanes % 2 * LANES;
    store(to, __builtin_shuffle(even, odd, low));
    store(to + LANES, __builtin_shuffle(even, odd, low + LANES / 2));
#endif
}

INLINE void transpose(quad rows[4]) {
    quad a = SHUFFLE(quad, rows[0], rows[1], 0, 4, 1, 5);
    quad b = SHUFFLE(quad, rows[0], rows[1], 2, 6, 3, 7);
    quad c = SHUFFLE(quad, rows[2], rows[3], 0, 4, 1, 5);
    quad d = SHUFFLE(quad, rows[2], rows[3], 2, 6, 3, 7);
    rows[0] = SHUFFLE(quad, a, c, 0, 1, 4, 5), rows[1] = SHUFFLE(quad, a, c, 2, 3, 6, 7);
    rows[2] = SHUFFLE(quad, b, d, 0, 1, 4, 5), rows[3] = SHUFFLE(quad, b, d, 2, 3, 6, 7);
}

INLINE vec choose(bits where, vec yes, vec no) {
    return (vec)((where & (bits)yes) | (~where & (bits)no));
}

/* A comparison with NaN is false, so these return a NaN in `x` as it is, and ignore one in `bound`.
 * x86 has that very instruction, which GCC does not find. */
#ifdef __AVX__
#define BOUNDED(instruction, comparison)                                                         \
    __asm__(instruction " %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));                           \
    return x
#else
#define BOUNDED(instruction, comparison) return choose(x comparison bound, bound, x)
#endif
INLINE vec raised(vec x, vec bound) { BOUNDED("vmaxps", <); }
INLINE vec lowered(vec x, vec bound) { BOUNDED("vminps", >); }
INLINE vec at_least(vec x, float low) { return raised(x, splat(low)); }
INLINE vec at_most(vec x, float high) { return lowered(x, splat(high)); }
INLINE vec relu(vec x) { return at_least(x, 0); }

/* To nearest even, below 2^22. */
INLINE vec rounded(vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

INLINE vec magnitude(vec x) { return (vec)((bits)x & INT32_MAX); }

/* Lanes that are a multiple of four apart, added up. */
INLINE four folded(vec x) {
    union {
        vec whole;
        four parts[LANES / 4];
    } lanes = {x};
    four sums = lanes.parts[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sums += lanes.parts[i];
    return sums;
}

INLINE float total(vec x) {
    four sums = folded(x);
    sums += SHUFFLE(quad, sums, sums, 2, 3, 0, 1);
    return sums[0] + sums[1];
}

/* Keeps the compiler from turning a short loop of copies into a call of memcpy. */
INLINE vec opaque(vec x) {
#ifdef __AVX__
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* NaN if either is. */
INLINE vec larger(vec a, vec b) { return (vec)((bits)raised(a, b) | (b != b)); }
INLINE vec smaller(vec a, vec b) { return (vec)((bits)lowered(a, b) | (b != b)); }

INLINE bits first_lanes(int64_t count) {
    return (bits){LANE_NUMBERS} < (int32_t)least(count, LANES);
}

/* Writes past the caches, which saves reading the line first. Arm cores do so by themselves. */
#ifdef __AVX__
INLINE void stream(vec *to, vec x) { __asm__("vmovntps %1, %0" : "=m"(*to) : "v"(x)); }
INLINE void finish_streaming(void) { __asm__ volatile("sfence" ::: "memory"); }
#else
INLINE void stream(vec *to, vec x) { *to = x; }
INLINE void finish_streaming(void) {}
#endif

/* At most a vector's bytes, in two pieces that may overlap. A call of memcpy takes longer. */
INLINE void copy_few(uint8_t *to, const uint8_t *from, int64_t count) {
    UNROLLED for (int i = 0; i < 6; i++) {
        const int piece = 32 >> i;
        if (piece > 2 * LANES || count < piece) continue;
        memcpy(to, from, piece), memcpy(to + count - piece, from + count - piece, piece);
        return;
    }
}

/* These take any address, valid or not. */
INLINE void prefetch(uintptr_t start, int bytes) {
    UNROLLED for (int at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch((const void *)(start + at));
}

INLINE void prefetch_outside_l1(uintptr_t start, int bytes) {
    UNROLLED for (int at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch((const void *)(start + at), 0, 2);
}

static void *allocate(int64_t bytes) {
    void *memory;
    return posix_memalign(&memory, CACHE_LINE, most(bytes, 1)) ? NULL : memory;
}
