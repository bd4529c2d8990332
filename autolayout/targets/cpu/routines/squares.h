// Transposes squares of W by W elements in registers.

template <class U> INLINE void copy_square(T* to, Index to_step, const U* from, Index from_step) {
  V v[W];
  UNROLLED for (int i = 0; i < W; i++) v[i] = L::load(from + i * from_step);
  transpose<W / 2>(L{}, v);
  UNROLLED for (int i = 0; i < W; i++) L::store(to + i * to_step, v[i]);
}
