// What comes before each of the CUDA kernels. There is no #include, so that NVRTC needs no
// toolkit. ELEMENT is "f16" or "bf16".

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__

// Divides numbers below 2^31 in two instructions. A true division costs a lone thread over a
// hundred cycles, which bounds the rate of small tiles.
struct Divisor { u32 value, multiplier, shift; };
DEVICE u32 operator/(u32 n, Divisor d) { return (u64)n * d.multiplier >> d.shift; }
DEVICE u32 operator%(u32 n, Divisor d) { return n - n / d * d.value; }

// ---- Elementwise operations. All keep a NaN, which fmaxf would drop.

enum class Activation {
  identity, relu, hardtanh, leaky_relu, silu, hardswish, hardsigmoid, sigmoid, tanh, gelu, gelu_tanh
};

DEVICE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

DEVICE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Of two pairs of elements.
DEVICE u32 maximum(u32 x, u32 y) {
  asm("max.NaN." ELEMENT "x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

DEVICE float clamp(float x, float low, float high) { return minimum(maximum(x, low), high); }

// One instruction each. CUDA's own functions spend three more on subnormal numbers.
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float logistic(float x) {
  x = 1.0f + power_of_two(x * -1.44269504f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The normal distribution's tail is 2 to the power of a polynomial: off by under 2e-7, as erff is.
DEVICE float gelu(float x) {
  const float z = fminf(fabsf(x), 7.0f);
  float tail = z * 2.65734317e-5f - 7.11012321e-4f;
  tail = (tail * z + 7.88567514e-3f) * z - 0.0531052156f;
  tail = ((tail * z - 0.459001828f) * z - 1.15112768f) * z - 1.0f;
  return maximum(x, 0.0f) - z * power_of_two(tail);
}

DEVICE float activate(float x, Activation activation, float alpha, float beta) {
  switch (activation) {
    case Activation::relu: return maximum(x, 0.0f);
    case Activation::hardtanh: return clamp(x, alpha, beta);
    case Activation::leaky_relu: return x < 0.0f ? x * alpha : x;
    case Activation::silu: return x * logistic(x);
    case Activation::hardswish: return x * clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f);
    case Activation::hardsigmoid: return clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f);
    case Activation::sigmoid: return logistic(x);
    case Activation::tanh: return tanhf(x);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return x * logistic(1.59576912f * (x + 0.044715f * x * x * x));
    default: return x;
  }
}

// Activates two values and rounds them into one word. ReLU comes free with the rounding.
DEVICE u32 round_pair(float low, float high, Activation activation = Activation::identity,
                      float alpha = 0, float beta = 0) {
  u32 pair;
  if (activation == Activation::relu)
    asm("cvt.rn.relu." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair)
        : "f"(activate(high, activation, alpha, beta)),
          "f"(activate(low, activation, alpha, beta)));
  return pair;
}

DEVICE float widen(u16 element) {
  float x;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(x) : "h"(element));
  return x;
}

// ---- Bytes

enum class Type { none, half, u8, s8 };

__host__ __device__ constexpr bool is_byte(Type type) { return type > Type::half; }
__host__ __device__ constexpr u32 itemsize(Type type) { return is_byte(type) ? 1 : 2; }

// Rounds to nearest even and saturates, into the two low bytes; `above` moves up to make room.
// From sm_86 on, the assembler makes one instruction of the three.
DEVICE u32 round_bytes(Type type, float low, float high, u32 above = 0) {
#define ROUND_BYTES(name)                                                                      \
  asm("{.reg .s32 low, high; cvt.rni.s32.f32 low, %1; cvt.rni.s32.f32 high, %2;"               \
      "cvt.pack.sat." name ".s32.b32 %0, high, low, %0;}" : "+r"(above) : "f"(low), "f"(high))
  if (type == Type::u8) ROUND_BYTES("u8");
  else ROUND_BYTES("s8");
  return above;
}

// One byte of a word, less its zero point. It becomes the last bits of 2^23, which `zero` includes:
// a true conversion runs at an eighth of the rate.
DEVICE float widen_byte(Type type, u32 word, int index, float zero) {
  if (type == Type::s8) word ^= 0x80808080;
  return __uint_as_float(__byte_perm(word, __float_as_uint(zero), 0x7650 + index)) - zero;
}

// Of two words of elements.
DEVICE u32 maximum(Type type, u32 x, u32 y) {
  return type == Type::u8 ? __vmaxu4(x, y) : type == Type::s8 ? __vmaxs4(x, y) : maximum(x, y);
}

// ---- From sums to results. finishing.py makes the constants, and folds the scales into them.

// Known when compiling.
struct Recipe {
  Activation activation;
  Type residual, output;
  bool adds_last;       // the residual comes after the activation
  bool has_offsets;     // an input has a zero point
  bool has_gain;        // the output's scale could not be moved before the activation
  bool has_zero_point;  // the output has
  bool is_coarse;       // the output's steps hide the error of the hardware's tanh
};

struct Numbers { float alpha, beta, gain, zero_point, residual_zero; };

// One filter's column of the vectors, whose rows are `filters` apart. Unused ones are not loaded.
struct Filter {
  float bias, factor, scale;
  int offset;

  // Layer 1 is an 8-bit shortcut, which has a scale and an offset of its own.
  static DEVICE Filter at(const float* column, u32 filters, int layer = 0) {
    const auto row = [&](int number) { return __ldg(column + number * filters); };
    return {row(0), row(1), row(2 + 2 * layer), __float_as_int(row(3 + 2 * layer))};
  }
};

// `base` is the bias, or the scaled sum of another layer.
DEVICE float scaled(Recipe recipe, Filter filter, int sum, float base) {
  return fmaf(float(recipe.has_offsets ? sum + filter.offset : sum), filter.scale, base);
}

DEVICE float scaled(Recipe recipe, Filter filter, float sum, float base) {
  return is_byte(recipe.output) ? fmaf(sum, filter.scale, base) : sum + base;
}

// What `finished` leaves to `round_pair`, which does it for free.
DEVICE Activation left_to_rounding(Recipe recipe) {
  const bool is_last = recipe.output == Type::half && !recipe.adds_last;
  return is_last && recipe.activation == Activation::relu ? Activation::relu : Activation::identity;
}

// From a scaled sum to what only needs rounding.
DEVICE float finished(Recipe recipe, const Numbers& n, float x, float residual, float factor) {
  if (recipe.residual != Type::none && !recipe.adds_last)
    x = is_byte(recipe.residual) || is_byte(recipe.output) ? fmaf(residual, factor, x)
                                                           : x + residual;
  if (recipe.is_coarse) {  // a SiLU, with one special function instead of two
    float slope;
    asm("tanh.approx.f32 %0, %1;" : "=f"(slope) : "f"(0.5f * x));
    x *= fmaf(slope, 0.5f * n.gain, 0.5f * n.gain);
  } else if (left_to_rounding(recipe) == Activation::identity) {
    x = activate(x, recipe.activation, n.alpha, n.beta);
    if (recipe.has_gain) x *= n.gain;
  }
  if (recipe.adds_last) x += residual * factor;
  // Rounded first, since an odd zero point would send ties the other way.
  constexpr float WHOLE = 12582912.0f;
  return recipe.has_zero_point ? (x + WHOLE) - (WHOLE - n.zero_point) : x;
}

// Two neighbouring elements, from the low end of a word and back.
DEVICE float2 widen_residuals(Recipe recipe, const Numbers& n, u32 word) {
  if (!is_byte(recipe.residual)) return {widen(word), widen(word >> 16)};
  return {widen_byte(recipe.residual, word, 0, n.residual_zero),
          widen_byte(recipe.residual, word, 1, n.residual_zero)};
}

DEVICE u32 round_results(Recipe recipe, float low, float high) {
  return is_byte(recipe.output) ? round_bytes(recipe.output, low, high)
                                : round_pair(low, high, left_to_rounding(recipe));
}
