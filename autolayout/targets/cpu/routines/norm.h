// Layer norm, or with `centres` off RMS norm, over rows that are contiguous.
// Several rows are taken at a time, and each has a lane of the registers that hold their statistics.

constexpr Index BLOCK = 32 * W;  // The blocks of a row are added up as doubles, so that a long sum does not drift.

// The mean of term(x - centre) for each of some rows.
template <class Term> INLINE V means_of(const P& p, const float* x, Index rows, V centres, Term term) {
  const Index count = p.columns;
  LongSum total;
  for (Index first = 0; first < count; first += BLOCK) {
    const Index end = least(count, first + BLOCK);
    V each[W];
    for (Index row = 0; row < W; row++) {
      V sums[4] = {};
      const float *from = x + row * p.row_step, centre = centres[row];
      Index i = row < rows ? first : end;
      for (; i + 4 * W <= end; i += 4 * W) UNROLLED for (int j = 0; j < 4; j++) sums[j] += term(L::load(from + i + j * W) - centre);
      for (; i + W <= end; i += W) sums[0] += term(L::load(from + i) - centre);
      if (i < end) sums[1] += term(first_or(load_first(from + i, end - i) - centre, end - i, 0));
      each[row] = sums[0] + sums[1] + (sums[2] + sums[3]);
    }
    total += totals(each);
  }
  total.sum *= 1.0 / count;
  return total.rounded();
}

static bool run(const P& p, const float* all_x, const From* weight, const From* bias, float* all_out) {
  const Index count = p.columns, most_rows = least(W, p.block_rows);
  bool is_usual = true;
  share(p, blocks(p.rows, p.block_rows), [&](Index, Index task, Index&) {
    const Index end = least(p.rows, (task + 1) * p.block_rows);
    for (Index first = task * p.block_rows; first < end; first += most_rows) {
      const Index rows = least(most_rows, end - first);
      const float* x = all_x + first * p.row_step;
      V means = {};
      // The mean of the differences from a first estimate loses nothing to a large offset.
      for (int turn = 0; p.centres && turn < 2; turn++) means += means_of(p, x, rows, means, [](V v) { return v; });
      const V variances = first_or(means_of(p, x, rows, means, [](V v) { return v * v; }) + float(p.eps), rows, 1);
      if (!is_finite(variances * 0.f) || is_any_less(variances, all(1e-30f)) || is_any_less(all(1e30f), variances))
        __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
      const V scales = inverse_root(variances);
      for (Index row = 0; row < rows; row++, x += p.row_step) {
        float* out = all_out + (first + row) * count;
        const float mean = means[row], scale = scales[row];
        for (Index i = 0; i < count; i += W) {
          V v = (load_first(x + i, count - i) - mean) * scale;
          if (weight) v *= load_first(weight + i, count - i);
          store_first(out + i, in_range(bias ? v + load_first(bias + i, count - i) : v), count - i);
        }
      }
    }
  });
  return is_usual;
}
