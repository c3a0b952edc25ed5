// Vectors of kLanes floats, and the functions built on them. Lanes never mix except in StripedSum,
// so results do not depend on the vector width. Part of kernels.h.

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

FASTTOK_INLINE Vec splat(float x) { return x - Vec{}; }  // x + 0 would not be free: -0 + 0 is 0

FASTTOK_INLINE Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

FASTTOK_INLINE void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

// Stores the first `count` lanes, or all if there are fewer.
FASTTOK_INLINE void store(float* to, Vec v, int count) {
  if (__builtin_expect(count >= kLanes, true)) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

FASTTOK_INLINE Ints lane_numbers() {
  Ints numbers = {};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

FASTTOK_INLINE Vec fma(Vec a, Vec b, Vec c) { return FASTTOK_FMA(a, b, c); }
FASTTOK_INLINE Vec fma(Vec a, Vec b, float c) { return fma(a, b, splat(c)); }
FASTTOK_INLINE Vec fma(Vec a, float b, Vec c) { return fma(a, splat(b), c); }
FASTTOK_INLINE Vec fma(Vec a, float b, float c) { return fma(a, splat(b), splat(c)); }
FASTTOK_INLINE Vec max(Vec a, Vec b) { return FASTTOK_MAX(a, b); }

// sum += a * b in the sum's own register. Given the choice, GCC moves sums about and spills some.
FASTTOK_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#ifdef FASTTOK_TARGET
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

FASTTOK_INLINE Vec low_bits_as_exponent(Vec x) { return (Vec)((Bits)x << 23); }

#include "../activations.h"

FASTTOK_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp(-max(x, -x));
  return (x > 0 ? splat(1) : e) / (e + 1.0f);
}

FASTTOK_INLINE Vec tanh(Vec x) {
  const Exponential e(max(x, -x) * -2.0f);
  const Vec less_one = fma(e.scale, e.excess, e.scale - 1.0f);
  return (x > 0 ? -less_one : less_one) / (less_one + 2.0f);
}

// Sums a row in 16 interleaved stripes, whatever the vector width.
class StripedSum {
 public:
  // Adds term(i), which holds the terms from i on, for a row of `count` terms.
  template <class Term>
  FASTTOK_INLINE StripedSum(int count, const Term& term) {
    for (int i = 0; i < count; i += 16) {
      FASTTOK_UNROLL
      for (int part = 0; part < 16 / kLanes; ++part) {
        const int at = i + part * kLanes;
        if (at < count) parts_[part] += lane_numbers() < count - at ? term(at) : Vec{};
      }
    }
  }

  FASTTOK_INLINE float total() const {
    float stripes[16];
    __builtin_memcpy(stripes, parts_, sizeof stripes);
    FASTTOK_UNROLL
    for (int half = 8; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) stripes[i] += stripes[i + half];
    }
    return stripes[0];
  }

 private:
  Vec parts_[16 / kLanes] = {};
};
