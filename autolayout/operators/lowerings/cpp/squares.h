// Transposes squares of W by W elements in registers.

// Exchanges the off-diagonal blocks of S by S lanes, then those of half the size, and so on.
template <int S, int... I> INLINE void transpose(Real<T, I...> lanes, V* v) {
  UNROLLED for (int r = 0; r < W; r++) {
    if (r & S) continue;
    const V low = v[r], high = v[r + S];
    v[r] = L::mix<(I & S ? W + I - S : I)...>(low, high);
    v[r + S] = L::mix<(I & S ? W + I : I + S)...>(low, high);
  }
  if constexpr (S > 1) transpose<S / 2>(lanes, v);
}

INLINE void copy_square(T* to, Index to_step, const T* from, Index from_step) {
  V v[W];
  UNROLLED for (int i = 0; i < W; i++) v[i] = L::load(from + i * from_step);
  transpose<W / 2>(L{}, v);
  UNROLLED for (int i = 0; i < W; i++) L::store(to + i * to_step, v[i]);
}
