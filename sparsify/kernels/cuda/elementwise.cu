// What comes before each of the CUDA kernels. There is no #include, so that NVRTC needs no
// toolkit. ELEMENT is "f16" or "bf16".

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__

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
