// Activations over registers of floats. Each keeps a NaN.

enum Activation { CLAMP, LEAKY_RELU, GELU, GELU_TANH, SILU, HARDSWISH, SIGMOID };  // As in layer.py.
typedef VectorOf<int, W>::type Integers;

// Either gives b if that is a NaN. Compilers do not always find the one instruction for this.
#if defined(__AVX512F__)
constexpr unsigned X86_BYTES = 64;
#elif defined(__AVX2__)
constexpr unsigned X86_BYTES = 32;
#else
constexpr unsigned X86_BYTES = 0;
#endif
template <class X> INLINE X larger(X a, X b) {
  if constexpr (sizeof(X) > X86_BYTES) return a > b ? a : b;
  else asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}
template <class X> INLINE X smaller(X a, X b) {
  if constexpr (sizeof(X) > X86_BYTES) return a < b ? a : b;
  else asm("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}

INLINE V clamp(V x, V low, V high) {
  return smaller(high, larger(low, x));
}

// As 2^n * e^r with |r| <= ln(2) / 2. Adding `shift` rounds to an integer, in the lowest bits.
// It gives 0 from -87.7 down, and infinity from 88.4 up.
INLINE V exponential(V given) {
  const V x = clamp(given, all(-88.f), all(89.f)), shift = all(12582912.f + 127);
  const V shifted = x * 1.44269504f + shift, n = shifted - shift;
  const V r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const V series = ((((r * 1.37528322e-03f + 8.36617381e-03f) * r + 4.16692136e-02f) * r + 0.166665423f) * r + 0.499999910f) * r + 1.f;  // A least-squares fit.
  return (series * r + 1.f) * (V)((Integers)shifted << 23);
}

// The normal distribution function, by formula 26.2.19 of Abramowitz and Stegun: within 1.5e-7.
INLINE V normal_cdf(V x) {
  const V a = (V)((Integers)x & 0x7fffffff);
  V sum = ((((a * 5.3830e-6f + 4.88906e-5f) * a + 3.80036e-5f) * a + 3.2776263e-3f) * a + 2.11410061e-2f) * a + 4.98673470e-2f;
  sum *= a, sum = sum * (sum + 2.f) + 1.f;  // The square of 1 + sum, which would round more.
  sum *= sum, sum *= sum;
  const V tail = 0.5f / (sum * sum);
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

template <int KIND> INLINE void activate_as(float slope, float* row, Index count) {
  for (Index i = 0; i < count; i += W) L::store(row + i, activated(KIND, slope, L::load(row + i)));
}

// In place, on results that are still in the cache. A clamp is applied before they are stored.
NOINLINE void activate(Index kind, float slope, float* row, Index count) {
  const Index whole = count / W * W;
  if (kind == GELU) activate_as<GELU>(slope, row, whole);
  else if (kind == SILU) activate_as<SILU>(slope, row, whole);
  else for (Index i = 0; i < whole; i += W) L::store(row + i, activated(kind, slope, L::load(row + i)));
  if (whole < count) store_first(row + whole, activated(kind, slope, load_first(row + whole, count - whole)), count - whole);
}
