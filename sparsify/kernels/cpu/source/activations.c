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
    Activation activation;
    int64_t adds_last; /* the residual comes after the activation */
} Epilogue;

/* A polynomial is one long chain, and processors do not look far enough ahead to overlap several.
 * So these functions work in place on a group of vectors, one operation at a time. */
#define GROUP 4
#define EACH UNROLLED for (int i = 0; i < GROUP; i++)

/* Adding it leaves an integer in the low bits, with the bias of an exponent. */
#define ROUNDER (0x1.8p23f + 127)

INLINE vec power_of_two(vec rounded) { return (vec)((words)rounded << 23); }

/* Writes e^x as power * (1 + x). The power is 0 below about -87.7, and infinite above 88.4. */
INLINE void split_exponential(vec *x, vec *power) {
    vec r[GROUP];
    EACH r[i] = at_most(at_least(x[i], -88.0f), 88.5f);
    EACH power[i] = r[i] * 1.44269504f + ROUNDER;
    EACH x[i] = power[i] - ROUNDER;
    EACH r[i] = r[i] - x[i] * 0.693359375f + x[i] * 2.12194440e-4f;
    EACH x[i] = r[i] * 0.00829031484f + 0.0418979305f; /* minimax, off by 1e-7 of e^r */
    EACH x[i] = x[i] * r[i] + 0.166676362f;
    EACH x[i] = x[i] * r[i] + 0.499991495f;
    EACH x[i] = x[i] * r[i] + 0.999999707f;
    EACH x[i] *= r[i], power[i] = power_of_two(power[i]);
}

/* e^x for x <= 0. */
INLINE void decay(vec *x) {
    vec power[GROUP];
    split_exponential(x, power);
    EACH x[i] = x[i] * power[i] + power[i];
}

/* x * sigmoid(gate). */
INLINE void gated(vec *x, const vec *gate) {
    vec e[GROUP], power[GROUP];
    EACH e[i] = -gate[i];
    split_exponential(e, power);
    EACH x[i] /= (e[i] + 1.0f) * power[i] + 1.0f;
}

INLINE void hyperbolic_tangent(vec *x) {
    vec m[GROUP], power[GROUP];
    EACH m[i] = -2.0f * magnitude(x[i]);
    split_exponential(m, power);
    EACH m[i] = m[i] * power[i] + (power[i] - 1.0f);
    EACH x[i] = (vec)((bits)magnitude(m[i] / (m[i] + 2.0f)) | ((bits)x[i] & INT32_MIN));
}

/* The normal distribution's tail is 2 to the power of a minimax polynomial: off by under 2e-7. */
INLINE void gelu(vec *x) {
    vec z[GROUP], tail[GROUP], rounded[GROUP];
    EACH z[i] = at_most(magnitude(x[i]), 7.0f);
    EACH tail[i] = z[i] * 2.65734317e-5f - 7.11012321e-4f;
    EACH tail[i] = tail[i] * z[i] + 7.88567514e-3f;
    EACH tail[i] = tail[i] * z[i] - 0.0531052156f;
    EACH tail[i] = tail[i] * z[i] - 0.459001828f;
    EACH tail[i] = tail[i] * z[i] - 1.15112768f;
    EACH tail[i] = tail[i] * z[i] - 1.0f;
    EACH rounded[i] = tail[i] + ROUNDER;
    EACH z[i] = tail[i] - (rounded[i] - ROUNDER);
    EACH tail[i] = z[i] * 1.32647274e-3f + 9.67151292e-3f;
    EACH tail[i] = tail[i] * z[i] + 0.0555073375f;
    EACH tail[i] = tail[i] * z[i] + 0.240222421f;
    EACH tail[i] = tail[i] * z[i] + 0.693146978f;
    EACH tail[i] = (tail[i] * z[i] + 1.0f) * power_of_two(rounded[i]);
    EACH x[i] *= choose(x[i] < 0.0f, (vec)((bits)tail[i] & (x[i] > -7.0f)), 1.0f - tail[i]);
}

INLINE vec hardsigmoid(vec x) { return at_most(relu(x + 3.0f), 6.0f) * (1.0f / 6); }

/* Runs statements on each group `x` of a row. The last group repeats the last vector. */
#define BY_GROUPS(to, from, vectors, ...)                                                        \
    for (int64_t v = 0; v < (vectors); v += GROUP) {                                             \
        vec x[GROUP];                                                                            \
        EACH x[i] = (from)[least(v + i, (vectors) - 1)];                                         \
        __VA_ARGS__;                                                                             \
        EACH(to)[least(v + i, (vectors) - 1)] = x[i];                                            \
    }

NOINLINE void activate(unaligned_vec *to, const unaligned_vec *from, int64_t vectors,
                       Activation activation) {
    const float alpha = activation.alpha, beta = activation.beta;
    vec gate[GROUP];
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
    case SILU: IN_GROUPS(gated(x, x));
    case SIGMOID: IN_GROUPS(EACH(gate[i] = x[i], x[i] = splat(1)); gated(x, gate));
    case TANH: IN_GROUPS(hyperbolic_tangent(x));
    case GELU: IN_GROUPS(gelu(x));
    case GELU_TANH:
        IN_GROUPS(EACH gate[i] = x[i] * (1.595769122f + 0.0713548163f * x[i] * x[i]);
                  gated(x, gate));
    }
#undef APPLY
#undef IN_GROUPS
}
