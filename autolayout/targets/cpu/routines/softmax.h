// Softmax, or its logarithm, over rows that are contiguous.

constexpr float MINUS_INFINITY = -__builtin_inff();

// Of a positive normal number, as n * ln(2) + 2 * atanh(s). The C library is not linked.
INLINE double logarithm(double x) {
  Index bits;
  __builtin_memcpy(&bits, &x, sizeof x);
  const Index n = (bits - 0x3fe6a09e667f3bcd) >> 52;  // What remains lies between the roots of 1/2 and 2.
  bits -= n << 52;
  double rest;
  __builtin_memcpy(&rest, &bits, sizeof rest);
  const double s = (rest - 1) / (rest + 1), q = s * s;
  return n * 0.6931471805599453 + 2 * s * (1 + q * (1. / 3 + q * (1. / 5 + q * (1. / 7 + q * (1. / 9 + q / 11)))));
}

INLINE void soften(const P& p, const float* x, float* out) {
  const Index count = p.columns;
  auto score = [&](Index i) { return first_or(load_first(x + i, count - i), count - i, MINUS_INFINITY); };
  V tops = all(MINUS_INFINITY);
  for (Index i = 0; i < count; i += W) tops = larger(score(i), tops);
  const float top = largest_lane(tops);
  double total = 0;
  V weight;
  for (Index first = 0; first < count; first += 16 * W) {
    V sums = {};
    for (Index i = first; i < least(count, first + 16 * W); i += W) {
      sums += weight = scaled_weight(score(i) - top);
      if (!p.takes_logarithm && i + W < count) L::store(out + i, weight);
    }
    total += L::total(sums);
  }
  if (p.takes_logarithm) {
    const float shift = total == total ? logarithm(total * 0x1p-64) : total;
    for (Index i = 0; i < count; i += W) store_first(out + i, score(i) - top - shift, count - i);
    return;
  }
  const float share = 1 / float(total);
  Index i = 0;
  for (; i + W < count; i += W) L::store(out + i, L::load(out + i) * share);
  store_first(out + i, weight * share, count - i);
}

static bool run(const P& p, const float* x, float* out) {
  share(p, blocks(p.rows, p.block_rows), [&](Index, Index task, Index&) {
    for (Index row = task * p.block_rows; row < least(p.rows, (task + 1) * p.block_rows); row++)
      soften(p, x + row * p.row_step, out + row * p.columns);
  });
  return true;
}
