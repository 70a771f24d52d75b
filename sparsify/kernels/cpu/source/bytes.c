/* Vectors of bytes: what each instruction set multiplies them with, and their conversions.
 *
 * A vector of bytes holds the pixels of four vectors of floats or sums. A *word* is one pixel of
 * four rows, or their four weights.
 */

#define BYTE_LANES (4 * LANES)

typedef uint8_t bytes __attribute__((vector_size(BYTE_LANES), may_alias));
typedef uint8_t unaligned_bytes __attribute__((vector_size(BYTE_LANES), aligned(1), may_alias));
typedef int16_t shorts __attribute__((vector_size(BYTE_LANES), may_alias));

/* Mirrors abi.py, and is all zeros for floats. Byte b stands for `scale * ((b ^ flip) - zero)`. */
typedef struct {
    int32_t is_byte, flip, zero;
    float scale;
} Format;

#define FLOATS ((Format){0})

INLINE int64_t size_of(Format format) { return format.is_byte ? 1 : sizeof(float); }

INLINE void *element(const void *start, int64_t index, Format format) {
    return (char *)start + index * size_of(format);
}

/* Shuffles work within each 128 bits. */
#if LANES == 4
#define EACH_PART(X) X(0)
#elif LANES == 8
#define EACH_PART(X) X(0), X(1)
#else
#define EACH_PART(X) X(0), X(1), X(2), X(3)
#endif
#define FOUR(X, i) X(i), X(i + 1), X(i + 2), X(i + 3)
#define EIGHT(X, i) FOUR(X, i), FOUR(X, i + 4)
#define SIXTEEN(X, part) EIGHT(X, 16 * part), EIGHT(X, 16 * part + 8)

#define SAME(i) i
#define DOUBLE(i) 2 * (i)
#define BYTE_NUMBERS(part) SIXTEEN(SAME, part)
#define EVEN_BYTES(part) SIXTEEN(DOUBLE, part)

INLINE bytes splat_byte(int32_t x) { return (uint8_t)x + (bytes){0}; }
INLINE bytes load_bytes(const uint8_t *from) { return *(const unaligned_bytes *)from; }

INLINE bytes even_bytes(bytes low, bytes high) {
    return SHUFFLE(bytes, low, high, EACH_PART(EVEN_BYTES));
}

/* Reads 2 * BYTE_LANES of them. */
INLINE bytes load_even_bytes(const uint8_t *from) {
    return even_bytes(load_bytes(from), load_bytes(from + BYTE_LANES));
}

INLINE bits bytes_between(int64_t begin, int64_t end) {
    const bytes lane = {EACH_PART(BYTE_NUMBERS)};
    return (bits)((lane >= (uint8_t)least(most(begin, 0), BYTE_LANES)) &
                  (lane < (uint8_t)least(most(end, 0), BYTE_LANES)));
}

/* Deals fours of pixels out to the parts, so that `interleave` leaves them in order. */
#define DEALT(part) part, part + LANES / 4, part + LANES / 2, part + 3 * LANES / 4
#define PLACE(i) (i) % (LANES / 4) * 4 + (i) / (LANES / 4)
#define COLLECTED(part) FOUR(PLACE, 4 * part) /* which undoes that */
INLINE bytes dealt(bytes x) { return (bytes)SHUFFLE(bits, (bits)x, (bits)x, EACH_PART(DEALT)); }

#define BOTH_BYTES(i) i, i + BYTE_LANES
#define BOTH_SHORTS(i) i, i + BYTE_LANES / 2
#define LOW_BYTES(part) EIGHT(BOTH_BYTES, 16 * part)
#define HIGH_BYTES(part) EIGHT(BOTH_BYTES, 16 * part + 8)
#define LOW_SHORTS(part) FOUR(BOTH_SHORTS, 8 * part)
#define HIGH_SHORTS(part) FOUR(BOTH_SHORTS, 8 * part + 4)

/* The words of four dealt rows. */
INLINE void interleave(bytes *x, bytes a, bytes b, bytes c, bytes d) {
#define ZIP(half, to)                                                                            \
    {                                                                                            \
        shorts ab = (shorts)SHUFFLE(bytes, a, b, EACH_PART(half));                               \
        shorts cd = (shorts)SHUFFLE(bytes, c, d, EACH_PART(half));                               \
        (to)[0] = (bytes)SHUFFLE(shorts, ab, cd, EACH_PART(LOW_SHORTS));                         \
        (to)[1] = (bytes)SHUFFLE(shorts, ab, cd, EACH_PART(HIGH_SHORTS));                        \
    }
    ZIP(LOW_BYTES, x)
    ZIP(HIGH_BYTES, x + 2)
#undef ZIP
}

#define X86(instruction, out, a, b) __asm__(instruction " %2, %1, %0" : "=v"(out) : "v"(a), "v"(b))

INLINE bytes larger_bytes(bytes a, bytes b) {
#ifdef __AVX2__
    X86("vpmaxub", a, a, b);
    return a;
#else
    return (bytes)choose((bits)(a > b), (vec)a, (vec)b);
#endif
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#define HAS_DOT 1
#else
#define HAS_DOT 0
#endif

/* Arm multiplies signed pixels, and all others unsigned ones. */
#ifdef __ARM_FEATURE_DOTPROD
#define PANEL_FLIP 128
#else
#define PANEL_FLIP 0
#endif

/* Without VNNI, x86 adds each pair of products in 16 bits, and saturates. The weights are then
 * packed so that no pair's sum passes 128 either way, which no pixels can overflow. */
#if defined(__AVX2__) && !HAS_DOT
#define PAIRS_SATURATE 1
#else
#define PAIRS_SATURATE 0
#endif

INLINE words splat_word(uint32_t word) { return word + (words){0}; }

/* Adds the four products in each word. */
INLINE words dot(words sum, bytes x, words weights) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(weights));
#elif defined(__ARM_FEATURE_DOTPROD)
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(weights));
#elif PAIRS_SATURATE
    words pairs; /* in one piece, or the compiler starts too many and spills the sums */
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(pairs)
            : "v"(x), "v"(weights), "v"((shorts){0} + 1));
#else
    typedef uint16_t halves __attribute__((vector_size(BYTE_LANES)));
    const halves even = ((halves)x & 255) * (halves)((shorts)((halves)weights << 8) >> 8);
    const halves odd = ((halves)x >> 8) * (halves)((shorts)weights >> 8);
    sum += (words)(((bits)((words)even << 16) >> 16) + ((bits)even >> 16) +
                   ((bits)((words)odd << 16) >> 16) + ((bits)odd >> 16));
#endif
    return sum;
}

/* For two words whose pairs may be added in 16 bits as well, which saves a multiplication. */
#if PAIRS_SATURATE
INLINE words double_dot(words sum, const bytes *x, words first, const bytes *y, words second) {
    words pairs, others;
    __asm__("vmovups %3, %1\n\tvmovups %5, %2\n\tvpmaddubsw %4, %1, %1\n\tvpmaddubsw %6, %2, %2\n\t"
            "vpaddw %2, %1, %1\n\tvpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(pairs), "=&v"(others)
            : "m"(*x), "v"(first), "m"(*y), "v"(second), "v"((shorts){0} + 1));
    return sum;
}
#endif

/* Each of LANES bytes in a word of its own. */
INLINE bits widened(const uint8_t *from) {
#ifdef __AVX2__
    bits x;
    __asm__("vpmovzxbd %1, %0" : "=v"(x) : "m"(*(const uint8_t(*)[LANES])from));
    return x;
#else
    int32_t word;
    memcpy(&word, from, sizeof word);
    bytes x[4];
    interleave(x, (bytes)(bits){word}, (bytes){0}, (bytes){0}, (bytes){0});
    return (bits)x[0];
#endif
}

/* Each of 2 * LANES bytes in a short of its own. */
INLINE shorts widened_to_shorts(const uint8_t *from) {
    shorts x = {0};
#ifdef __AVX2__
    __asm__("vpmovzxbw %1, %0" : "=v"(x) : "m"(*(const uint8_t(*)[2 * LANES])from));
    return x;
#else
    memcpy(&x, from, 2 * LANES);
    return (shorts)SHUFFLE(bytes, (bytes)x, (bytes){0}, LOW_BYTES(0));
#endif
}

/* As `widened`, of every second byte, from the first or the second on. Reads 2 * LANES of them. */
INLINE bits widened_phase(const uint8_t *from, const bool is_odd) {
    bits x;
#ifdef __AVX2__
    __asm__("vpmovzxwd %1, %0" : "=v"(x) : "m"(*(const uint8_t(*)[2 * LANES])from));
#else
    shorts pairs = {0};
    memcpy(&pairs, from, 2 * LANES);
    x = (bits)SHUFFLE(shorts, pairs, (shorts){0}, LOW_SHORTS(0));
#endif
    return (x >> 8 * is_odd) & (is_odd ? -1 : 255);
}

INLINE vec as_floats(bits x) { return __builtin_convertvector(x, vec); }

/* How many steps widened bytes are from zero. A byte fits in the low bits of 2^23. */
INLINE vec steps_of(bits x, Format format) {
    return (vec)(x ^ (0x4b000000 | format.flip)) - (0x1p23f + format.zero);
}

INLINE float steps_at(const void *start, int64_t index, Format format) {
    if (!format.is_byte) return ((const float *)start)[index];
    return (((const uint8_t *)start)[index] ^ format.flip) - format.zero;
}

/* Rounds four vectors of steps to nearest even, adds `zero`, and saturates at 255 and at `low`,
 * which is 0 without `has_low`. Steps are below 2^31, and below 256 - zero unless `zero` is 0. */
INLINE bytes narrowed(const vec *steps, int32_t zero, int32_t low, const bool has_low) {
#ifdef __AVX2__
    bits whole[4];
    shorts halves[2];
    bytes x;
    UNROLLED for (int i = 0; i < 4; i++) __asm__("vcvtps2dq %1, %0" : "=v"(whole[i]) : "v"(steps[i]));
    UNROLLED for (int i = 0; i < 2; i++) {
        X86("vpackssdw", halves[i], whole[2 * i], whole[2 * i + 1]);
        halves[i] += (int16_t)zero;
    }
    X86("vpackuswb", x, halves[0], halves[1]);
    if (has_low) x = larger_bytes(x, splat_byte(low));
    return (bytes)SHUFFLE(bits, (bits)x, (bits)x, EACH_PART(COLLECTED));
#else
    shorts whole[4];
    UNROLLED for (int i = 0; i < 4; i++)
        whole[i] = (shorts)(at_most(at_least(steps[i], low - zero), 255) + 0x1.8p23f);
    const bytes first = (bytes)SHUFFLE(shorts, whole[0], whole[1], EIGHT(DOUBLE, 0));
    const bytes second = (bytes)SHUFFLE(shorts, whole[2], whole[3], EIGHT(DOUBLE, 0));
    return SHUFFLE(bytes, first, second, EVEN_BYTES(0)) + (uint8_t)zero;
#endif
}
