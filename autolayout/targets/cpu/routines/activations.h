// Activations over registers of floats. Each keeps a NaN.

enum Activation { CLAMP, LEAKY_RELU, GELU, GELU_TANH, SILU, HARDSWISH, SIGMOID };  // As in layer.py.

INLINE V clamp(V x, V low, V high) {
  return smaller(high, larger(low, x));
}

// e^x times 2^SHIFT, as 2^n * e^r with |r| <= ln(2) / 2. Adding `shift` rounds to an integer, in the lowest bits.
// It gives 0 where that is below 2^-126.5, and infinity from 2^127.5 up.
template <int SHIFT = 0> INLINE V exponential(V given) {
  const V x = clamp(given, all(-88.f - SHIFT * 0.693147f), all(89.f - SHIFT * 0.693147f)), shift = all(12582912.f + 127 + SHIFT);
  const V shifted = x * 1.44269504f + shift, n = shifted - shift;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const V series = ((((r * 1.37528322e-03f + 8.36617381e-03f) * r + 4.16692136e-02f) * r + 0.166665423f) * r + 0.499999910f) * r + 1.f;  // A least-squares fit.
  return (series * r + 1.f) * (V)((Integers)shifted << 23);
}

// For a softmax: e^x times 2^64, where x is at most 0. So even the least that torch keeps makes no slow subnormal product.
INLINE V scaled_weight(V x) { return x < -104.f ? V{} : exponential<64>(larger(all(-105.f), x)); }

// 1 + e^x, which overflows no earlier than it must.
INLINE V one_plus_exponential(V x) { return exponential<-1>(x) * 2.f + 1.f; }

// Near zero the closed form would cancel.
INLINE V hyperbolic_tangent(V x) {
  const V square = x * x, far = 1.f - 2.f / (exponential(x + x) + 1.f);
  const V near = x * (1.f + square * (((square * (62.f / 2835) - 17.f / 315) * square + 2.f / 15) * square - 1.f / 3));
  return square < 0.0625f ? near : far;
}

// The normal distribution function, by formula 26.2.19 of Abramowitz and Stegun: within 1.5e-7.
// Far below the mean it is exactly zero, as torch's is, and so never subnormal.
INLINE V normal_cdf(V x) {
  const V a = smaller(all(8.f), magnitude(x));
  V sum = ((((a * 5.3830e-6f + 4.88906e-5f) * a + 3.80036e-5f) * a + 3.2776263e-3f) * a + 2.11410061e-2f) * a + 4.98673470e-2f;
  sum *= a, sum = sum * (sum + 2.f) + 1.f;  // The square of 1 + sum, which would round more.
  sum *= sum, sum *= sum;
  const V bulk = 1.f - 0.5f / (sum * sum);
  return x < 0.f ? 1.f - bulk : bulk;
}

INLINE V activated(Index kind, float slope, V x) {
  switch (kind) {
    case LEAKY_RELU: return x > 0.f ? x : x * slope;
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: {  // Its tail is zero too.
      const V divisor = one_plus_exponential(x * (-1.59576912f - 0.0713548163f * x * x));
      return x / (divisor > 0x1p26f ? all(__builtin_inff()) : divisor);
    }
    case SILU: return x / one_plus_exponential(-x);
    case HARDSWISH: return x * clamp(x + 3.f, V{}, all(6.f)) / 6.f;
    default: return 1.f / one_plus_exponential(-x);
  }
}

// Near the end of the range, torch's kernels for GELU give x, infinity or NaN, depending on the layout.
constexpr float LARGEST_FOR_GELU = 1e38f;  // Repeated in layer.py.

// Returns the largest of the arguments, lane by lane.
template <int KIND> INLINE V activate_as(float slope, const float* from, float* to, Index count) {
  V top = {};
  for (Index i = 0; i < count; i += W) {
    const V x = L::load(from + i);
    top = larger(x, top), L::store(to + i, activated(KIND, slope, x));
  }
  return top;
}

// It may work in place. False if the routine must decline.
NOINLINE bool activate(Index kind, float slope, const float* from, float* to, Index count) {
  const Index whole = count / W * W;
  V top = {};
  if (kind == GELU) top = activate_as<GELU>(slope, from, to, whole);
  else if (kind == SILU) activate_as<SILU>(slope, from, to, whole);
  else for (Index i = 0; i < whole; i += W) L::store(to + i, activated(kind, slope, L::load(from + i)));
  if (whole < count) {
    const V x = load_first(from + whole, count - whole);
    top = larger(x, top), store_first(to + whole, activated(kind, slope, x), count - whole);
  }
  return kind != GELU || largest_lane(top) < LARGEST_FOR_GELU;
}

// On a layer's results, while they are still in the cache. A clamp is applied before they are stored.
INLINE bool activate(Index kind, float slope, float* row, Index count) { return activate(kind, slope, row, row, count); }
