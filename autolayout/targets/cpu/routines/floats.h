// Small functions of registers of floats.

typedef VectorOf<int, W>::type Integers;

// Either gives b if that is a NaN. Compilers do not always find the one instruction for this.
template <class X> INLINE X larger(X a, X b) {
#ifdef __AVX2__
  if constexpr (sizeof(X) <= X86_BYTES) {
    asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a > b ? a : b;
}
template <class X> INLINE X smaller(X a, X b) {
#ifdef __AVX2__
  if constexpr (sizeof(X) <= X86_BYTES) {
    asm("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a < b ? a : b;
}

INLINE V magnitude(V x) { return (V)((Integers)x & 0x7fffffff); }

// What stands for a value that the plain call holds in float16: it keeps its precision, but not its range.
INLINE V in_range(V x) {
  if constexpr (__is_same(To, Half)) return magnitude(x) >= 65520.f ? x * __builtin_inff() : x;
  return x;
}

// The same, with the largest values rounded too. Masks rely on that: -65504 + 3 is -65504 in float16.
INLINE V in_half_range(V x) {
  const V rounded = ((x + 0x1.8p28f) - 0x1.8p28f) * 0x1p112f;
  return magnitude(x) >= 32768.f ? rounded * 0x1p-112f : x;
}

template <int S, int... I> INLINE float largest_lane(Real<T, I...> lanes, V v) {
  if constexpr (S == 0) return v[0];
  else return largest_lane<S / 2>(lanes, larger(v, L::mix<(I ^ S)...>(v, v)));
}
INLINE float largest_lane(V v) { return largest_lane<W / 2>(L{}, v); }

// Lane i of the result is the sum of the lanes of v[i]. It overwrites those W registers.
template <int S, int... I> INLINE V totals(Real<T, I...> lanes, V* v) {
  if constexpr (S == 0) return v[0];
  else {
    UNROLLED for (int i = 0; i < S; i++)
      v[i] = L::mix<(I & S ? W + I - S : I)...>(v[i], v[i + S]) + L::mix<(I & S ? W + I : I + S)...>(v[i], v[i + S]);
    return totals<S / 2>(lanes, v);
  }
}
INLINE V totals(V* v) { return totals<W / 2>(L{}, v); }

// The first `count` lanes, and then `other`.
template <int... I> INLINE V first_or(Real<T, I...>, V v, Index count, float other) {
  return Integers{I...} < int(least(most(count, 0), W)) ? v : all(other);
}
INLINE V first_or(V v, Index count, float other) { return first_or(L{}, v, count, other); }

// For normal numbers, by Newton's method from a guess in the exponent: the square root would need the C library.
INLINE V inverse_root(V x) {
  typedef VectorOf<double, W>::type Doubles;
  V guess = (V)(0x5f375a86 - ((Integers)x >> 1));
  for (int i = 0; i < 2; i++) guess *= 1.5f - 0.5f * x * guess * guess;
  const Doubles y = __builtin_convertvector(guess, Doubles);
  return __builtin_convertvector(y * (1.5 - 0.5 * __builtin_convertvector(x, Doubles) * y * y), V);
}

template <class X> INLINE bool is_any_less(X a, X b) {
#ifdef __AVX512F__
  if constexpr (sizeof(X) == 64) return __builtin_ia32_cmpps512_mask(a, b, 1, -1, 4);
#endif
#ifdef __AVX2__
  if constexpr (sizeof(X) == 32) return __builtin_ia32_movmskps256((X)(a < b));
#endif
  return L::total(a < b ? all(1.f) : V{}) != 0;
}

// Whether some values are all finite, given the sum of each times 0.
INLINE bool is_finite(V zero) { return L::total(zero) == 0; }

// A long sum of registers. Adding many terms of one sign to a float would drift.
struct LongSum {
  typedef VectorOf<double, W>::type Doubles;
  Doubles sum = {};
  __attribute__((always_inline)) void operator+=(V v) { sum += __builtin_convertvector(v, Doubles); }
  __attribute__((always_inline)) V rounded() const { return __builtin_convertvector(sum, V); }
};
