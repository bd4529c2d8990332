// Transforms weights of 3 by 3, and packs them: [element][panel][plane][channel][column]. A spare line after
// each element keeps them in different cache sets. A gain for each plane and channel follows, and the count of weak filters.
//
// A filter is the nine taps of one column and channel. Its taps are measured against the column's largest
// tap, times the channel's size, which is the most that any column gives that channel. The gain is the
// square of that size. A filter is weak if a tap is below WEAK by this measure, so that the transforms would
// put the rounding of other terms in its place. So are all filters of a column in which most are lopsided,
// as a mask of small numbers leaves them. The count is that of the column with the most weak filters.

constexpr float WEAK = 0x1p-13f;
constexpr float LOPSIDED = 64;             // A filter's largest tap over its smallest. One in five of noise has more.
constexpr float SMALLEST_SIZE = 0x1p-40f;  // Its square is still far from underflow.
constexpr float SMALLEST_TAP = 0x1p-120f;  // The transform of smaller ones may be subnormal.

// `extremes` takes the largest and the smallest tap of each filter, over the column's largest.
// False if a tap is not finite.
NOINLINE bool transform_panel(const P& p, Index panel, const From* weights, float* packed, float* extremes, Index step) {
  const Index depth = p.planes * p.channels;
  V tops[NV] = {}, lopsided[NV] = {}, zero = {};
  for (Index term = 0; term < depth; term++)
    for (Index v = 0; v < NV; v++) {
      Index at[W];  // Columns beyond the last repeat it.
      for (Index lane = 0; lane < W; lane++) at[lane] = least(panel * PANEL + v * W + lane, p.columns - 1) * p.strides[0];
      const From* from = weights + term % p.channels * p.strides[1] + term / p.channels * p.strides[2];
      const Index place = (panel * depth + term) * PANEL + v * W;
      V high = {}, low = all(__builtin_inff());
      auto read = [&](int i, int j) __attribute__((always_inline)) {
        const V tap = L::pick(from + i * p.strides[3] + j * p.strides[4], at);
        high = larger(magnitude(tap), high), low = smaller(magnitude(tap), low), zero += tap - tap;
        return tap;
      };
      transform<OfWeights>(read, [&](int i, int j, V made) { L::store(packed + (i * N + j) * step + place, made); });
      L::store(extremes + 2 * place, high), L::store(extremes + 2 * place + W, low < SMALLEST_TAP ? V{} : low);
      tops[v] = larger(high, tops[v]);
      lopsided[v] += low * LOPSIDED < high ? all(1.f) : high > 0.f ? all(-3.f) : V{};  // Above 0 for over three in four.
    }
  for (Index i = 0; i < depth * NV; i++) {  // A column of zeros gives zeros by any method, and is never weak.
    float* pair = extremes + 2 * (panel * depth * PANEL + i * W);
    const V top = tops[i % NV], high = L::load(pair);
    L::store(pair, high > 0.f ? larger(high / top, all(SMALLEST_SIZE)) : V{});
    L::store(pair + W, lopsided[i % NV] > 0.f ? V{} : top > 0.f ? L::load(pair + W) / top : all(1.f));
  }
  return is_finite(zero);
}

static bool run(const P& p, const From* weights, float* packed, float* extremes) {
  const Index panels = blocks(p.columns, PANEL), depth = p.planes * p.channels, step = panels * depth * PANEL + 16;
  bool finite = true;
  share(p, panels, [&](Index, Index panel, Index&) {
    if (!transform_panel(p, panel, weights, packed, extremes, step)) __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
  });
  float *gains = packed + N * N * step, weakest = 0;
  auto pair = [&](Index v, Index term) { return extremes + 2 * ((v / NV * depth + term) * PANEL + v % NV * W); };
  for (Index term = 0; term < depth; term++) {
    V size = {};
    for (Index v = 0; v < panels * NV; v++) size = larger(L::load(pair(v, term)), size);
    gains[term] = largest_lane(size);
  }
  for (Index v = 0; v < panels * NV; v++) {
    V weak = {};
    for (Index term = 0; term < depth; term++) weak += L::load(pair(v, term) + W) < WEAK * gains[term] ? all(1.f) : V{};
    if (largest_lane(weak) > weakest) weakest = largest_lane(weak);
  }
  for (Index term = 0; term < depth; term++) gains[term] *= gains[term];
  gains[depth] = finite ? weakest : __builtin_nanf("");
  return true;
}
