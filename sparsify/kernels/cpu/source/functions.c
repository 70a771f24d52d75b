/* Exponentials and logarithms over the whole range of floats, on groups as in activations.c. */

/* Squaring reaches the largest and the subnormal results, which one power of two cannot. */
INLINE void exponential(vec *x, const int n) {
    vec power[WIDE_GROUP];
    EACH x[i] *= 0.5f;
    split_exponential(x, power, n);
    EACH x[i] = (x[i] + 1.0f) * power[i];
    EACH x[i] *= x[i];
}

INLINE void exponential_less_one(vec *x, const int n) {
    vec large[WIDE_GROUP], small[WIDE_GROUP], power[WIDE_GROUP];
    EACH large[i] = small[i] = x[i];
    exponential(large, n);
    split_exponential(small, power, n);
    EACH x[i] = choose(x[i] > 20.0f, large[i], small[i] * power[i] + (power[i] - 1.0f));
}

/* Of 2^n * m with m near 1, by the series of atanh((m - 1) / (m + 1)). */
INLINE vec logarithm(vec x) {
    const uint32_t root_half = 0x3f3504f3;
    bits is_tiny = x < 0x1p-126f;
    words shifted = (words)choose(is_tiny, x * 0x1p23f, x) - root_half;
    vec n = __builtin_convertvector(((bits)shifted >> 23) - (is_tiny & 23), vec);
    vec m = (vec)((shifted & 0x7fffff) + root_half);
    vec s = (m - 1.0f) / (m + 1.0f), square = s * s;
    vec series = ((square * (2.0f / 9) + 2.0f / 7) * square + 2.0f / 5) * square + 2.0f / 3;
    vec finite = n * 0.693147181f + (series * square * s + 2.0f * s);
    vec other = choose(x == 0.0f, splat(-__builtin_inff()), (vec)((bits)x | (x < 0.0f)));
    return choose((x > 0.0f) & (x < __builtin_inff()), finite, other);
}

/* Adds back what rounding 1 + x loses. */
INLINE vec logarithm_of_one_plus(vec x) {
    vec sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
    return logarithm(sum) + (vec)((bits)lost & (sum > 0.0f) & (sum < 0x1p24f));
}

INLINE vec square_root(vec x) {
#ifdef __AVX__
    __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#else
    UNROLLED for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
    return x;
}
