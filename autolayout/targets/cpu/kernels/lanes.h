// Loads, stores and products over the lanes of one register, and threads.
// No system header is included, since reading one would take longer than compiling a kernel.

#define INLINE static inline __attribute__((always_inline))
typedef long long Index;

// The widest register that an instruction may name. The compiler splits a wider vector.
#ifdef __AVX512F__
constexpr unsigned X86_BYTES = 64;
#else
constexpr unsigned X86_BYTES = 32;
#endif

struct BFloat16 { unsigned short bits; };
struct Half { unsigned short bits; };
template <class T> struct Pair { T re, im; };
template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };

// Floats F from float16 in the low bits of U, for one element or a register of them.
template <class F, class U> INLINE F from_half(U bits) {
  U moved = (bits & 0x7fff) << 13, exponent = moved & 0x0f800000, small = moved + (113 << 23);
  F subnormal, wide;
  __builtin_memcpy(&subnormal, &small, sizeof small);
  subnormal -= 0x1p-14f;
  __builtin_memcpy(&small, &subnormal, sizeof small);
  moved = exponent == 0 ? small : exponent == 0x0f800000 ? moved | 0x70000000 : moved + (112 << 23);
  moved |= (bits & 0x8000) << 16;
  __builtin_memcpy(&wide, &moved, sizeof wide);
  return wide;
}

// The bits of the nearest float16 and bfloat16, with ties to even. U holds the bits of floats F.
template <class F, class U> INLINE U to_half(U given) {
  U bits = given & 0x7fffffff, small;
  F subnormal;
  __builtin_memcpy(&subnormal, &bits, sizeof bits);
  subnormal += 0.5f;  // Its last bit is now worth as much as that of the least float16.
  __builtin_memcpy(&small, &subnormal, sizeof small);
  const U normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13, infinity = U{} + 0x7c00;
  const U beyond = bits > 0x7f800000 ? infinity + 0x200 : infinity;
  return (bits >= 0x47800000 ? beyond : bits < 0x38800000 ? small - 0x3f000000 : normal) | (given >> 16 & 0x8000);
}
template <class U> INLINE U to_bfloat16(U bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? U{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> INLINE T value(T x) { return x; }
INLINE float value(Half x) { return from_half<float>(unsigned(x.bits)); }
INLINE float value(BFloat16 x) {
  unsigned bits = unsigned(x.bits) << 16;
  float wide;
  __builtin_memcpy(&wide, &bits, sizeof wide);
  return wide;
}
INLINE unsigned bits_of(float x) {
  unsigned bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  return bits;
}
INLINE Index least(Index a, Index b) { return a < b ? a : b; }

// Calls body(thread, thread + 1, job) for each of p[1] threads, or once for several. They are torch's
// own: p[0] is torch_parallel_for. So a kernel needs no OpenMP, and shares the cores with nobody.
// Within a sequence, p[0] is minus the address of its crew, which starts with a function like that one.
typedef void (*Body)(Index begin, Index end, void* job);
INLINE void on_threads(const Index* p, Body body, void* job) {
  if (p[1] == 1) return body(0, 1, job);
  typedef int (*Pool)(Index, Index, Index, Body, void*);
  p[0] < 0 ? (*(Pool*)-p[0])(-p[0], p[1], 1, body, job) : ((Pool)p[0])(0, p[1], 1, body, job);
}

template <class V> INLINE void add_product(V& sum, V a, V b) { sum += a * b; }
template <class V> INLINE void add_product(Pair<V>& sum, Pair<V> a, Pair<V> b) {
  sum.re += a.re * b.re;
  sum.im += a.re * b.im;
  sum.re -= a.im * b.im;
  sum.im += a.im * b.re;
}
template <class V> INLINE Pair<V> operator*(Pair<V> a, Pair<V> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
template <class V> INLINE Pair<V> operator+(Pair<V> a, Pair<V> b) { return {a.re + b.re, a.im + b.im}; }

template <class T, int N> INLINE T lane_sum(typename VectorOf<T, N>::type v) {
  if constexpr (N == 2) {
    return v[0] + v[1];
  } else {
    typename VectorOf<T, N / 2>::type low, high;
    __builtin_memcpy(&low, &v, sizeof low);
    __builtin_memcpy(&high, (char*)&v + sizeof low, sizeof high);
    return lane_sum<T, N / 2>(low + high);
  }
}

// One element, real or complex.
template <class T> struct Scalar {
  typedef T V;
  static constexpr int W = 1;
  template <class S> INLINE V splat(const S* p) { return value(*p); }
  template <class S> INLINE V load(const S* p) { return value(*p); }
  template <class S> INLINE V gather(const S* p, Index) { return value(*p); }
  INLINE void store(T* p, V v) { *p = v; }
  INLINE void store(BFloat16* p, V v) { p->bits = to_bfloat16(bits_of(v)); }
  INLINE void store(Half* p, V v) { p->bits = to_half<float>(bits_of(v)); }
};

// As many real numbers as there are indices I: 0, 1, 2 and so on.
template <class T, int... I> struct Real {
  static constexpr int W = sizeof...(I);
  typedef typename VectorOf<T, W>::type V;
  template <class S> INLINE V splat(const S* p) { T x = value(*p); return V{((void)I, x)...}; }
  template <class S> INLINE V gather(const S* p, Index step) { return V{value(p[I * step])...}; }
  template <class S> INLINE V pick(const S* p, const Index* at) { return V{value(p[at[I]])...}; }
  INLINE V load(const T* p) { V v; __builtin_memcpy(&v, p, sizeof v); return v; }
  typedef typename VectorOf<unsigned short, W>::type Shorts;
  typedef typename VectorOf<unsigned, W>::type Words;
  INLINE Shorts shorts(const void* p) { Shorts bits; __builtin_memcpy(&bits, p, sizeof bits); return bits; }
  INLINE Words widened(Shorts bits) { return Words{bits[I]...}; }
  INLINE V load(const BFloat16* p) { return (V)(widened(shorts(p)) << 16); }
  INLINE V load(const Half* p) {
    V v;
#if defined(__F16C__)
    if constexpr (W >= 8 && sizeof(V) <= X86_BYTES) { asm("vcvtph2ps %1, %0" : "=v"(v) : "m"(*(const Half(*)[W])p)); return v; }
#elif defined(__aarch64__)
    if constexpr (W == 4) { asm("fcvtl %0.4s, %1.4h" : "=w"(v) : "w"(shorts(p))); return v; }
#endif
    return from_half<V>(widened(shorts(p)));
  }
  INLINE void store_narrow(void* p, Words words) {
    const Shorts bits = __builtin_convertvector(words, Shorts);
    __builtin_memcpy(p, &bits, sizeof bits);
  }
  INLINE void store(BFloat16* p, V v) { store_narrow(p, to_bfloat16((Words)v)); }
  INLINE void store(Half* p, V v) {
#if defined(__F16C__)
    if constexpr (W >= 8 && sizeof(V) <= X86_BYTES) { asm("vcvtps2ph $0, %1, %0" : "=m"(*(Half(*)[W])p) : "v"(v)); return; }
#endif
    store_narrow(p, to_half<V>((Words)v));
  }
  // Lane i gets lane at[i].
  typedef decltype(V{} == V{}) Lanes;
  INLINE Lanes lanes(const Index* at) {
    Lanes found;
    return ((found[I] = at[I]), ...), found;
  }
  INLINE V permute(V v, Lanes at) {
#ifdef __clang__
    return V{v[at[I]]...};
#else
    return __builtin_shuffle(v, at);
#endif
  }
  INLINE void store(T* p, V v) { __builtin_memcpy(p, &v, sizeof v); }
  INLINE void scatter(T* p, Index step, V v) { ((p[I * step] = v[I]), ...); }
  INLINE T total(V v) { return lane_sum<T, W>(v); }
  // The lanes J of a and b, which are numbered through.
  template <int... J> INLINE V mix(V a, V b) {
#if defined(__clang__) || __GNUC__ >= 12
    return __builtin_shufflevector(a, b, J...);
#else
    return V{(J < W ? a : b)[J % W]...};
#endif
  }
};

// Transposes the square of registers at v, for S = W / 2. It exchanges the off-diagonal blocks of
// S by S lanes, then those of half the size, and so on.
template <int S, class T, int... I> INLINE void transpose(Real<T, I...> lanes, typename Real<T, I...>::V* v) {
  constexpr int W = sizeof...(I);
#pragma GCC unroll 16
  for (int r = 0; r < W; r++) {
    if (r & S) continue;
    const auto low = v[r], high = v[r + S];
    v[r] = lanes.template mix<(I & S ? W + I - S : I)...>(low, high);
    v[r + S] = lanes.template mix<(I & S ? W + I : I + S)...>(low, high);
  }
  if constexpr (S > 1) transpose<S / 2>(lanes, v);
}

// As many complex numbers, with the real parts in one register and the imaginary in another.
template <class T, int... I> struct Complex {
  typedef Real<T, I...> R;
  typedef typename R::V Part;
  typedef Pair<Part> V;
  static constexpr int W = R::W;
  template <int... J> INLINE Part mix(Part a, Part b) { return R::template mix<J...>(a, b); }
  INLINE V splat(const Pair<T>* p) { return {R::splat(&p->re), R::splat(&p->im)}; }
  INLINE V gather(const Pair<T>* p, Index step) { return {Part{p[I * step].re...}, Part{p[I * step].im...}}; }
  INLINE V pick(const Pair<T>* p, const Index* at) { return {Part{p[at[I]].re...}, Part{p[at[I]].im...}}; }
  typedef typename R::Lanes Lanes;
  INLINE Lanes lanes(const Index* at) { return R::lanes(at); }
  INLINE V permute(V v, Lanes at) { return {R::permute(v.re, at), R::permute(v.im, at)}; }
  INLINE V load(const Pair<T>* p) {
    Part low = R::load((const T*)p), high = R::load((const T*)p + W);
    return {mix<(2 * I)...>(low, high), mix<(2 * I + 1)...>(low, high)};
  }
  INLINE void store(Pair<T>* p, V v) {
    R::store((T*)p, mix<(I / 2 + I % 2 * W)...>(v.re, v.im));
    R::store((T*)p + W, mix<(W / 2 + I / 2 + I % 2 * W)...>(v.re, v.im));
  }
  INLINE void scatter(Pair<T>* p, Index step, V v) { ((p[I * step] = Pair<T>{v.re[I], v.im[I]}), ...); }
  INLINE Pair<T> total(V v) { return {R::total(v.re), R::total(v.im)}; }
};
