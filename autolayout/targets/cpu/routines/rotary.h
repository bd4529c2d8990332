// A rotary embedding. The last dimension has two halves, and strides are for the three before it.

static bool run(const P& p, const float* all_x, const float* all_cos, const float* all_sin, float* all_out) {
  const Index half = p.half, rows = p.sizes[0] * p.sizes[1] * p.sizes[2];
  share(p, blocks(rows, p.block_rows), [&](Index, Index task, Index&) {
    Index row = task * p.block_rows, at[3] = {row / p.sizes[2] / p.sizes[1], row / p.sizes[2] % p.sizes[1], row % p.sizes[2]};
    auto offset = [&](const Index* strides) { return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]; };
    for (const Index end = least(rows, row + p.block_rows); row < end; row++) {
      const float* x = all_x + offset(p.x);
      const float *cos = all_cos + offset(p.cos), *sin = all_sin + offset(p.sin);
      float* out = all_out + row * 2 * half;
      for (Index i = 0; i < half; i += W) {
        const Index count = half - i, j = half + i;
        const V first = load_first(x + i, count), second = load_first(x + j, count);
        store_first(out + i, in_range(in_range(first * load_first(cos + i, count)) - in_range(second * load_first(sin + i, count))), count);
        store_first(out + j, in_range(in_range(second * load_first(cos + j, count)) + in_range(first * load_first(sin + j, count))), count);
      }
      for (int d = 2; d >= 0 && ++at[d] == p.sizes[d]; d--) at[d] = 0;
    }
  });
  return true;
}
