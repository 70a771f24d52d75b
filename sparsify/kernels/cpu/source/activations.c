/* The fused activations. Each returns NaN for NaN. */

/* In the order of ACTIVATION_CODES in abi.py. */
enum {
    IDENTITY, RELU, HARDTANH, LEAKY_RELU, SILU, HARDSWISH, HARDSIGMOID, SIGMOID, TANH, GELU,
    GELU_TANH
};

typedef struct {
    int64_t code;
    float alpha, beta;
} Activation;

typedef struct {
    vec low, high;
} Bounds;

INLINE bool is_clamp(Activation activation) { return activation.code <= HARDTANH; }

INLINE Bounds bounds_of(Activation clamp) {
    if (clamp.code == HARDTANH) return (Bounds){splat(clamp.alpha), splat(clamp.beta)};
    return (Bounds){splat(clamp.code == RELU ? 0 : -__builtin_inff()), splat(__builtin_inff())};
}

/* A polynomial is one long chain, and processors do not look far enough ahead to overlap several.
 * So these functions work in place on a group of `n` vectors, one operation at a time. */
#define GROUP 4
#define WIDE_GROUP 7
#define EACH_OF(n) UNROLLED for (int i = 0; i < (n); i++)
#define EACH EACH_OF(n)

/* Adding it leaves an integer in the low bits, with the bias of an exponent. */
#define ROUNDER (0x1.8p23f + 127)
#define LOG2_E 1.44269504f

INLINE vec power_of_two(vec rounded) { return (vec)((words)rounded << 23); }

/* (2^f - 1) / f for |f| <= 1/2: minimax, and off by 1e-7 of 2^f. */
INLINE void slope_of_power(vec *slope, const vec *f, const int n) {
    EACH slope[i] = f[i] * 1.32647274e-3f + 9.67151292e-3f;
    EACH slope[i] = slope[i] * f[i] + 0.0555073375f;
    EACH slope[i] = slope[i] * f[i] + 0.240222421f;
    EACH slope[i] = slope[i] * f[i] + 0.693146978f;
}

/* Writes e^x as power * (1 + x). The power is 0 below about -87.7, and infinite above 88.4. */
INLINE void split_exponential(vec *x, vec *power, const int n) {
    vec r[WIDE_GROUP];
    EACH r[i] = at_most(at_least(x[i], -88.0f), 88.5f);
    EACH power[i] = r[i] * LOG2_E + ROUNDER;
    EACH x[i] = power[i] - ROUNDER, power[i] = power_of_two(power[i]);
    EACH r[i] = (r[i] - x[i] * 0.693359375f + x[i] * 2.12194440e-4f) * LOG2_E;
    slope_of_power(x, r, n);
    EACH x[i] *= r[i];
}

/* e^(sign * x) + addend. Its error grows with x, up to 1e-6 where the result is about to vanish. */
INLINE void quick_exponential(vec *x, const float sign, const float addend, const int n) {
    vec f[WIDE_GROUP], power[WIDE_GROUP];
    EACH f[i] = at_most(at_least(x[i], sign > 0 ? -88.0f : -88.5f), sign > 0 ? 88.5f : 88.0f);
    EACH x[i] = f[i] * (sign * LOG2_E) + ROUNDER;
    EACH power[i] = power_of_two(x[i]), x[i] -= ROUNDER;
    EACH f[i] = f[i] * (sign * LOG2_E) - x[i];
    slope_of_power(x, f, n);
    EACH x[i] = x[i] * f[i] + 1.0f;
    EACH x[i] = x[i] * power[i] + addend;
}

/* e^x for x <= 0. */
INLINE void decay(vec *x, const int n) { quick_exponential(x, 1, -0.0f, n); }

/* x * sigmoid(gate), which spoils the gate. */
INLINE void gated(vec *x, vec *gate, const int n) {
    quick_exponential(gate, -1, 1, n);
    EACH x[i] /= gate[i];
}

INLINE void hyperbolic_tangent(vec *x, const int n) {
    vec m[WIDE_GROUP], power[WIDE_GROUP];
    EACH m[i] = -2.0f * magnitude(x[i]);
    split_exponential(m, power, n);
    EACH m[i] = m[i] * power[i] + (power[i] - 1.0f);
    EACH x[i] = (vec)((bits)magnitude(m[i] / (m[i] + 2.0f)) | ((bits)x[i] & INT32_MIN));
}

/* The normal distribution's tail is 2 to the power of a minimax polynomial: off by under 2e-7.
 * At the bound on z, that power is 0. */
INLINE void gelu(vec *x, const int n) {
    vec z[WIDE_GROUP], tail[WIDE_GROUP], size[WIDE_GROUP];
    EACH z[i] = at_most(magnitude(x[i]), 13.5f);
    EACH tail[i] = z[i] * 2.65734317e-5f - 7.11012321e-4f;
    EACH tail[i] = tail[i] * z[i] + 7.88567514e-3f;
    EACH tail[i] = tail[i] * z[i] - 0.0531052156f;
    EACH tail[i] = tail[i] * z[i] - 0.459001828f;
    EACH tail[i] = tail[i] * z[i] - 1.15112768f;
    EACH tail[i] = tail[i] * z[i] - 1.0f;
    EACH {
        vec rounded = tail[i] + ROUNDER;
        size[i] = raised(z[i], -x[i]) * power_of_two(rounded);
        z[i] = tail[i] - (rounded - ROUNDER);
    }
    slope_of_power(tail, z, n);
    EACH tail[i] = tail[i] * z[i] + 1.0f;
    EACH x[i] = relu(x[i]) - tail[i] * size[i];
}

INLINE vec hardsigmoid(vec x) { return at_most(relu(x + 3.0f), 6.0f) * (1.0f / 6); }

#define ON_GROUP(size, index, to, from, ...)                                                     \
    {                                                                                            \
        const int n = size;                                                                      \
        vec x[WIDE_GROUP];                                                                       \
        EACH x[i] = (from)[index];                                                               \
        __VA_ARGS__;                                                                             \
        EACH(to)[index] = x[i];                                                                  \
    }

/* Runs statements on each group `x` of a row. The last group repeats the last vector. */
#define BY_GROUPS(to, from, vectors, ...)                                                        \
    {                                                                                            \
        int64_t v = 0;                                                                           \
        for (; v + WIDE_GROUP <= (vectors); v += WIDE_GROUP)                                     \
            ON_GROUP(WIDE_GROUP, v + i, to, from, __VA_ARGS__)                                   \
        for (; v < (vectors); v += GROUP)                                                        \
            ON_GROUP(GROUP, least(v + i, (vectors) - 1), to, from, __VA_ARGS__)                  \
    }

NOINLINE void activate(unaligned_vec *to, const unaligned_vec *from, int64_t vectors,
                       Activation activation) {
    const float alpha = activation.alpha, beta = activation.beta;
    vec gate[WIDE_GROUP];
#define APPLY(result)                                                                            \
    for (int64_t v = 0; v < vectors; v++) {                                                      \
        vec x = from[v];                                                                         \
        to[v] = result;                                                                          \
    }                                                                                            \
    break
#define IN_GROUPS(...) BY_GROUPS(to, from, vectors, __VA_ARGS__) break
    switch (activation.code) {
    case IDENTITY: APPLY(x);
    case RELU: APPLY(relu(x));
    case HARDTANH: APPLY(at_most(at_least(x, alpha), beta));
    case LEAKY_RELU: APPLY(choose(x > 0.0f, x, x * alpha));
    case HARDSWISH: APPLY(x * hardsigmoid(x));
    case HARDSIGMOID: APPLY(hardsigmoid(x));
    case SILU: IN_GROUPS(EACH gate[i] = x[i]; gated(x, gate, n));
    case SIGMOID: IN_GROUPS(EACH(gate[i] = x[i], x[i] = splat(1)); gated(x, gate, n));
    case TANH: IN_GROUPS(hyperbolic_tangent(x, n));
    case GELU: IN_GROUPS(gelu(x, n));
    case GELU_TANH:
        IN_GROUPS(EACH gate[i] = x[i] * (1.595769122f + 0.0713548163f * x[i] * x[i]);
                  gated(x, gate, n));
    }
#undef APPLY
#undef IN_GROUPS
}
