/* The fused activations. Each returns NaN for NaN. */

/* In the order of ACTIVATION_CODES in abi.py. */
enum {
    IDENTITY, RELU, HARDTANH, LEAKY_RELU, SILU, HARDSWISH, HARDSIGMOID, SIGMOID, TANH, GELU,
    GELU_TANH
};

/* e^r - 1 by its Taylor series, for |r| <= ln(2) / 2. */
INLINE vec small_expm1(vec r) {
    vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    return series * r * r + r;
}

/* e^x for x <= 0, as 2^n * e^r. Zero where the result would be subnormal. */
INLINE vec decay(vec x) {
    const float rounder = 0x1.8p23f; /* adding it leaves an integer in the low bits */
    vec bounded = at_least(x, -87.0f);
    vec shifted = bounded * 1.44269504f + rounder;
    vec n = shifted - rounder;
    vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    vec power = (vec)((((bits)shifted + 127) & 255) << 23);
    return choose(x < -87.0f, splat(0), small_expm1(r) * power + power);
}

INLINE vec sigmoid(vec x) {
    vec e = decay(-magnitude(x));
    return choose(x < 0.0f, e, splat(1)) / (1.0f + e);
}

INLINE vec hyperbolic_tangent(vec x) {
    vec exponent = -2.0f * magnitude(x);
    vec m = choose(exponent > -0.34f, small_expm1(exponent), decay(exponent) - 1.0f);
    return (vec)((bits)magnitude(m / (m + 2.0f)) | ((bits)x & INT32_MIN));
}

/* The normal distribution function, by Abramowitz and Stegun's 7.1.26: off by under 1e-7. */
INLINE vec normal_cdf(vec x) {
    vec z = magnitude(x) * 0.707106781f;
    vec t = 1.0f / (1.0f + 0.3275911f * z);
    vec series = t * 1.061405429f - 1.453152027f;
    series = series * t + 1.421413741f;
    series = series * t - 0.284496736f;
    series = series * t + 0.254829592f;
    vec tail = 0.5f * series * t * decay(-z * z);
    return choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE vec hardsigmoid(vec x) { return at_most(relu(x + 3.0f), 6.0f) * (1.0f / 6); }

NOINLINE void activate(vec *row, int vectors, int64_t activation, float alpha, float beta) {
#define APPLY(result)                                                                            \
    for (int v = 0; v < vectors; v++) {                                                          \
        vec x = row[v];                                                                          \
        row[v] = result;                                                                         \
    }                                                                                            \
    break
    switch (activation) {
    case HARDTANH: APPLY(at_most(at_least(x, alpha), beta));
    case LEAKY_RELU: APPLY(choose(x > 0.0f, x, x * alpha));
    case SILU: APPLY(x * sigmoid(x));
    case HARDSWISH: APPLY(x * hardsigmoid(x));
    case HARDSIGMOID: APPLY(hardsigmoid(x));
    case SIGMOID: APPLY(sigmoid(x));
    case TANH: APPLY(hyperbolic_tangent(x));
    case GELU: APPLY(x * normal_cdf(x));
    case GELU_TANH: APPLY(x * sigmoid(1.595769122f * (x + 0.044715f * x * x * x)));
    }
#undef APPLY
}
