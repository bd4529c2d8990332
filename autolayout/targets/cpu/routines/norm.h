// Layer norm, or with `centres` off RMS norm, over rows that are contiguous.

constexpr Index BLOCK = 32 * W;  // The blocks of a row are added up as doubles, so that a long sum does not drift.

template <class Term> INLINE double sum_of(const float* x, Index count, Term term) {
  double total = 0;
  Index i = 0;
  while (i + W <= count) {
    V sums[4] = {};
    const Index end = least(count, i + BLOCK);
    for (; i + 4 * W <= end; i += 4 * W) UNROLLED for (int j = 0; j < 4; j++) sums[j] += term(L::load(x + i + j * W));
    for (; i + W <= end; i += W) sums[0] += term(L::load(x + i));
    total += L::total(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
  for (; i < count; i++) total += term(x[i]);
  return total;
}

// By Newton's method from a guess in the exponent: the square root would need the C library.
INLINE float inverse_root(double x) {
  Index bits;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = 0x5fe6eb50c7b537a9 - (bits >> 1);
  double y;
  __builtin_memcpy(&y, &bits, sizeof y);
  for (int i = 0; i < 3; i++) y *= 1.5 - 0.5 * x * y * y;
  return y;
}

static bool run(const P& p, const float* all_x, const float* weight, const float* bias, float* all_out) {
  const Index count = p.columns;
  const double share_of_each = 1.0 / count;
  bool is_usual = true;
  share(p, blocks(p.rows, p.block_rows), [&](Index, Index task, Index&) {
    for (Index row = task * p.block_rows; row < least(p.rows, (task + 1) * p.block_rows); row++) {
      const float* x = all_x + row * p.row_step;
      float* out = all_out + row * count;
      // The mean of the differences from a first estimate loses nothing to a large offset.
      const float rough = p.centres ? sum_of(x, count, [](auto v) { return v; }) * share_of_each : 0;
      const float mean = p.centres ? rough + sum_of(x, count, [&](auto v) { return v - rough; }) * share_of_each : 0;
      const double variance = sum_of(x, count, [&](auto v) { return (v - mean) * (v - mean); }) * share_of_each + p.eps;
      if (!(1e-30 < variance && variance < 1e30)) __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
      const float scale = inverse_root(variance);
      for (Index i = 0; i < count; i += W) {
        V v = (load_first(x + i, count - i) - mean) * scale;
        if (weight) v *= load_first(weight + i, count - i);
        store_first(out + i, in_range(bias ? v + load_first(bias + i, count - i) : v), count - i);
      }
    }
  });
  return is_usual;
}
