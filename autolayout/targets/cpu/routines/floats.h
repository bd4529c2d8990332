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
