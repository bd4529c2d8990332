// Loads and stores of a register whose lanes lie `step` elements apart, and arithmetic on registers.

typedef decltype(V{} == V{}) Mask;
typedef VectorOf<int, W>::type Integers;

template <int... I> INLINE V positions(Real<T, I...>) { return V{I...}; }
INLINE Mask between(Index first, Index end) { return (positions(L{}) >= T(first)) & (positions(L{}) < T(end)); }

template <class U> NOINLINE V load_each(const U* from, Index step, Index first, Index end, V others) {
  for (Index i = first; i < end; i++) others[i] = T(from[i * step]);
  return others;
}
template <class U> NOINLINE void store_each(U* to, Index step, Index count, V v) {
  for (Index i = 0; i < count; i++) to[i * step] = U(v[i]);
}

// The lanes from `first` to `end`, among `others`. It touches no other element.
template <int STEP, class U> INLINE V load_part(const U* from, Index step, Index first, Index end, V others) {
  if constexpr (STEP == 1 && __is_same(U, T)) {
#if defined(__AVX512F__)
    const unsigned bits = (1u << end) - (1u << first);
    if constexpr (sizeof(U) == 4) return __builtin_ia32_loadups512_mask(from, (typename VectorOf<U, W>::type)others, bits);
    else return __builtin_ia32_loadupd512_mask(from, (typename VectorOf<U, W>::type)others, bits);
#elif defined(__AVX2__)
    const Mask mask = between(first, end);
    V v;
    if constexpr (sizeof(U) == 4) asm volatile("vmaskmovps (%2), %1, %0" : "=x"(v) : "x"(mask), "r"(from) : "memory");
    else asm volatile("vmaskmovpd (%2), %1, %0" : "=x"(v) : "x"(mask), "r"(from) : "memory");
    return mask ? v : others;
#else
    if (end - first == W) return L::load(from);
#endif
  }
  return load_each(from, step, first, end, others);
}

template <int STEP, class U> INLINE void store_part(U* to, Index step, Index count, V v) {
  if constexpr (STEP == 1 && __is_same(U, T)) {
#if defined(__AVX512F__)
    if constexpr (sizeof(U) == 4) return __builtin_ia32_storeups512_mask(to, (typename VectorOf<U, W>::type)v, (1u << count) - 1);
    else return __builtin_ia32_storeupd512_mask(to, (typename VectorOf<U, W>::type)v, (1u << count) - 1);
#else
    if (count == W) return L::store(to, v);
#endif
  }
  store_each(to, step, count, v);
}

// Takes the lanes that the J-th of STEP registers holds. The last one is moved back to end with the last lane.
template <int STEP, int J, int... I> INLINE V picked(Real<T, I...> lanes, const T* from, V v) {
  constexpr int last = (W - 1) * (STEP - 1), start = J * W < last ? J * W : last;
  if constexpr (J == STEP) return v;
  else return picked<STEP, J + 1>(lanes, from, L::mix<(I * STEP >= J * W ? W + (I * STEP - start) % W : J == 1 ? I * STEP : I)...>(v, L::load(from + start)));
}

// STEP is the step if that is short, and else -1.
template <int STEP, class U, int... I> INLINE V load_all(Real<T, I...> lanes, const U* from, Index step) {
  if constexpr (STEP >= 1 && __is_same(U, T)) return picked<STEP, 1>(lanes, from, L::load(from));
  else if constexpr (STEP == 1) {
    typename VectorOf<U, W>::type given;
    __builtin_memcpy(&given, from, sizeof given);
    if constexpr (sizeof(U) < 4) return __builtin_convertvector(Integers{given[I]...}, V);
    else return __builtin_convertvector(given, V);
  } else return V{T(from[I * step])...};
}

// With EDGE, only `count` lanes exist.
template <int STEP, bool EDGE, class U> INLINE V load(const U* from, Index step, Index count) {
  if (!EDGE || (STEP != 1 && count == W)) return load_all<STEP>(L{}, from, step);
  return load_part<STEP>(from, step, 0, count, V{});
}

// From the lane `cut` on, the elements lie `jump` further. Only an edge has the cut within it.
template <int STEP, bool EDGE, class U> INLINE V load(const U* from, Index step, Index count, Index cut, Index jump) {
  if (!EDGE) return load_all<STEP>(L{}, cut > 0 ? from : from + jump, step);
  cut = least(most(cut, 0), count);
  return load_part<STEP>(from + jump, step, cut, count, load_part<STEP>(from, step, 0, cut, V{}));
}
INLINE bool is_within(Index cut) { return (unsigned long long)(cut - 1) < W - 1; }

// A run of neighbours for each lane, such as the row of a tiny matrix. Register m gets the m-th of each.
NOINLINE void load_runs(V* v, const T* from, Index step, Index members, Index count) {
  V square[W];
  UNROLLED for (Index i = 0; i < W; i++) square[i] = load_part<1>(from + i * step, 1, 0, i < count ? members : 0, V{});
  transpose<W / 2>(L{}, square);
  UNROLLED for (Index i = 0; i < W; i++) v[i] = square[i];
}
NOINLINE void store_runs(T* to, Index step, Index members, Index count, const V* v) {
  V square[W];
  UNROLLED for (Index i = 0; i < W; i++) square[i] = v[i < members ? i : 0];
  transpose<W / 2>(L{}, square);
  UNROLLED for (Index i = 0; i < W; i++) store_part<1>(to + i * step, 1, i < count ? members : 0, square[i]);
}

// The K-th register of STEP interleaved ones, given the lanes of those before the J-th.
template <int STEP, int K, int J, int... I> INLINE V woven(Real<T, I...> lanes, const V* members, V v) {
  if constexpr (J == STEP) return v;
  else return woven<STEP, K, J + 1>(lanes, members, L::mix<((K * W + I) % STEP == J ? W + (K * W + I) / STEP : J == 1 ? (K * W + I) / STEP : I)...>(v, members[J]));
}
template <int STEP, int K = 0> INLINE void store_woven(T* to, const V* members) {
  L::store(to + K * W, woven<STEP, K, 1>(L{}, members, members[0]));
  if constexpr (K + 1 < STEP) store_woven<STEP, K + 1>(to, members);
}

template <int STEP, bool EDGE, class U, int MEMBERS> INLINE void store(U* to, Index step, Index count, const V (&v)[MEMBERS]) {
  if constexpr (STEP == MEMBERS && !EDGE && __is_same(U, T)) store_woven<STEP>(to, v);
  else if constexpr (MEMBERS > 1) store_runs(to, step, MEMBERS, count, v);
  else if constexpr (STEP == 1 && !EDGE && sizeof(U) == 1) {
    const auto bytes = __builtin_convertvector(__builtin_convertvector(v[0], Integers), typename VectorOf<U, W>::type);
    __builtin_memcpy(to, &bytes, sizeof bytes);
  } else store_part<STEP>(to, step, count, v[0]);
}

// A product that the compiler cannot fuse with a sum. Else `sqrt(x * x - y * y)` could be NaN for x = y.
INLINE V product(V a, V b) {
  V v = a * b;
#if defined(__aarch64__)
  asm("" : "+w"(v));
#elif defined(__AVX512F__)
  asm("" : "+v"(v));
#else
  asm("" : "+x"(v));
#endif
  return v;
}

INLINE V root(V x) {
#if defined(__aarch64__)
  if constexpr (sizeof(T) == 4) asm("fsqrt %0.4s, %0.4s" : "+w"(x));
  else asm("fsqrt %0.2d, %0.2d" : "+w"(x));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) asm("vsqrtps %0, %0" : "+v"(x));
  else asm("vsqrtpd %0, %0" : "+v"(x));
#else
  if constexpr (sizeof(T) == 4) asm("sqrtps %0, %0" : "+x"(x));
  else asm("sqrtpd %0, %0" : "+x"(x));
#endif
  return x;
}

INLINE V magnitude(V x) { return (V)((Mask)x & ~(Mask)all(T(-0.0))); }

// To the nearest integer, with ties to even. From `large` on, each number is one.
INLINE V rounded(V x) {
  const T large = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
  const V size = magnitude(x);
  return size < large ? (V)((Mask)((size + large) - large) | ((Mask)x ^ (Mask)size)) : x;
}

enum Reduction { SUM, AMAX, AMIN };
constexpr T NEUTRAL = REDUCTION == SUM ? 0 : REDUCTION == AMAX ? -__builtin_inf() : __builtin_inf();

template <class X> INLINE X reduced(X a, X b) {
  if constexpr (REDUCTION == SUM) return a + b;
  else return ((REDUCTION == AMAX ? a < b : b < a) | (b != b)) ? b : a;
}

template <bool VALUE> struct Flag { static constexpr bool value = VALUE; };
