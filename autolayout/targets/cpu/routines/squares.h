// Transposes a square of as many elements each way as a register has lanes.

template <class Lanes = L, class S, class U> INLINE void copy_square(S* to, Index to_step, const U* from, Index from_step) {
  typename Lanes::V v[Lanes::W];
  UNROLLED for (int i = 0; i < Lanes::W; i++) v[i] = Lanes::load(from + i * from_step);
  transpose<Lanes::W / 2>(Lanes{}, v);
  UNROLLED for (int i = 0; i < Lanes::W; i++) Lanes::store(to + i * to_step, v[i]);
}
