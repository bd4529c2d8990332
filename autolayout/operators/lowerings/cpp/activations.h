// Activations over registers of floats. Each keeps a NaN.

enum Activation { CLAMP, LEAKY_RELU, GELU, GELU_TANH, SILU, HARDSWISH, SIGMOID };  // As in layer.py.
typedef VectorOf<int, W>::type Integers;

INLINE V clamp(V x, V low, V high) {
  x = low > x ? low : x;
  return high < x ? high : x;
}

// As 2^n * e^r with |r| <= ln(2) / 2. Adding `shift` rounds to an integer, in the lowest bits.
INLINE V exponential(V given) {
  const V x = clamp(given, all(-87.f), all(88.7228f)), shift = all(12582912.f);
  const V shifted = x * 1.44269504f + shift, n = shifted - shift;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;
  V series = r * (1.f / 5040) + 1.f / 720;
  series = ((((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f;
  // 2^128 is no float, so the largest results take their last factor of 2 apart.
  const Integers is_top = n > 127.f;
  const V whole = (series * r + 1.f) * (V)(((Integers)shifted + is_top + 127) << 23), power = is_top ? whole + whole : whole;
  return given < all(-87.f) ? V{} : given > all(88.7228f) ? all(__builtin_inff()) : power;
}

// The normal distribution function, by formula 26.2.17 of Abramowitz and Stegun: within 7.5e-8.
INLINE V normal_cdf(V x) {
  const V t = 1.f / (1.f + 0.2316419f * (x < 0.f ? -x : x));
  const V series = ((((t * 1.330274429f - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f) * t;
  const V tail = series * 0.39894228f * exponential(-0.5f * x * x);
  return x < 0.f ? tail : 1.f - tail;
}

INLINE V activated(Index kind, float slope, V x) {
  switch (kind) {
    case LEAKY_RELU: return x > 0.f ? x : x * slope;
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return x / (1.f + exponential(x * (-1.59576912f - 0.0713548163f * x * x)));
    case SILU: return x / (1.f + exponential(-x));
    case HARDSWISH: return x * clamp(x + 3.f, V{}, all(6.f)) / 6.f;
    default: return 1.f / (1.f + exponential(-x));
  }
}

// In place, on results that are still in the cache. A clamp is applied before they are stored.
NOINLINE void activate(Index kind, float slope, float* row, Index count) {
  Index i = 0;
  for (; i + W <= count; i += W) L::store(row + i, activated(kind, slope, L::load(row + i)));
  if (i < count) store_first(row + i, activated(kind, slope, load_first(row + i, count - i)), count - i);
}
