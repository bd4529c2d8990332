// Transforms weights of 3 by 3, and packs them: [element][panel][plane][channel][column].

static bool run(const P& p, const float* weights, float* packed) {
  const Index panels = blocks(p.columns, PANEL), depth = p.planes * p.channels, step = panels * depth * PANEL;
  share(p, panels, [&](Index, Index panel, Index&) {
    for (Index term = 0; term < depth; term++)
      for (Index column = 0; column < PANEL; column += W) {
        Index at[W];  // Columns beyond the last repeat it.
        for (Index lane = 0; lane < W; lane++) at[lane] = least(panel * PANEL + column + lane, p.columns - 1) * p.strides[0];
        const float* from = weights + term % p.channels * p.strides[1] + term / p.channels * p.strides[2];
        float* to = packed + (panel * depth + term) * PANEL + column;
        transform<OfWeights>([&](int i, int j) { return L::pick(from + i * p.strides[3] + j * p.strides[4], at); },
                             [&](int i, int j, V v) { L::store(to + (i * N + j) * step, v); });
      }
  });
  return true;
}
