// A convolution of 3 by 3 as N N matrix products, a block of tiles at a time so that they stay in
// the cache. The planes of a third dimension count as further channels.

template <int R>
NOINLINE void multiply(const float* first, Index step, const float* panel, Index depth, float* to, Index to_step,
                       const char* ahead, Index pace) {
  V sum[R][NV];
  const float* rows[R];
  UNROLLED for (int i = 0; i < R; i++) {
    rows[i] = first + i * step;
    UNROLLED for (int j = 0; j < NV; j++) sum[i][j] = V{};
  }
  add_terms<L, true>(sum, rows, 0, 1, panel, depth, ahead, pace);
  UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < NV; j++) L::store(to + i * to_step + j * W, sum[i][j]);
}

// From a tile's products to `count` channels of its pixels. Returns what `is_finite` takes.
NOINLINE V finish_tile(const P& p, Tile tile, const float* products, Index step, Index count, const float* bias,
                       const float* residual, float* out) {
  const Index at[4] = {tile.image, tile.plane, tile.row, tile.column};
  const Index rows = least(M, p.pixels[2] - tile.row), columns = least(M, p.pixels[3] - tile.column);
  for (int d = 0; d < 4; d++) out += at[d] * p.out_strides[d], residual += residual ? at[d] * p.residual_strides[d] : 0;
  const Index out_row = p.out_strides[2], out_column = p.out_strides[3];
  const V low = all(p.clamps ? p.low : -__builtin_inff()), high = all(p.clamps ? p.high : __builtin_inff());
  V zero = {};
  for (Index c = 0; c < count; c += W) {
    const V shift = bias ? load_first(bias + c, count - c) : V{};
    V y[M][M];
    transform<OfProducts>([&](int i, int j) { return L::load(products + (i * N + j) * step + c); },
                          [&](int i, int j, V v) { y[i][j] = v; });
    for (Index i = 0; i < rows; i++) {
      V line = {};
      for (Index j = 0; j < columns; j++) {
        V v = y[i][j] + shift;
        line += y[i][j];
        if (residual) v += load_first(residual + i * p.residual_strides[2] + j * p.residual_strides[3] + c, count - c);
        store_first(out + i * out_row + j * out_column + c, clamp(v, low, high), count - c);
      }
      zero += line * 0.f;
    }
  }
  for (Index i = 0; p.activation != CLAMP && i < rows * columns; i++)
    activate(p.activation, p.low, out + i / columns * out_row + i % columns * out_column, count);
  return zero;
}

static bool run(const P& p, const float* x, const float* weights, const float* bias, const float* residual,
                float* out, float* scratch) {
  const Index all_tiles = count_tiles(p), panels = blocks(p.columns, PANEL), runs = blocks(panels, p.task_panels);
  const Index depth = p.planes * p.channels, width = p.task_panels * PANEL;
  // Both are [element][tile][channel]. A spare line keeps the elements in different cache sets.
  const Index patch_step = p.block_tiles * p.row_step + 16, product_step = p.block_tiles * width + 16;
  bool finite = true;
  share(p, blocks(all_tiles, p.block_tiles) * runs, [&](Index thread, Index task, Index& held) {
    const Index block = task / runs, first_tile = block * p.block_tiles, tiles = least(p.block_tiles, all_tiles - first_tile);
    float *patches = scratch + thread * p.scratch_step, *products = patches + N * N * patch_step;
    float* zeros = products + N * N * product_step;
    for (Index i = 0; held < 0 && i < p.channels; i += W) L::store(zeros + i, V{});
    for (Index t = 0; held != block && t < tiles; t++) {
      const Tile tile = tile_at(p, first_tile + t);
      for (Index k = 0; k < p.planes; k++)
        transform_patch(p, tile, tile.plane * p.plane_stride - p.padding[0] + k * p.plane_dilation, x, p.channels,
                        zeros, patches + t * p.row_step + k * p.channels, patch_step);
    }
    held = block;
    const Index first = task % runs * p.task_panels, last = least(first + p.task_panels, panels);
    const Index pace = least(64, blocks(4 * PANEL, blocks(tiles, MR)));
    for (Index element = 0; element < N * N; element++)
      for (Index panel = first; panel < last; panel++) {
        const float* right = weights + (element * panels + panel) * depth * PANEL;
        const char* ahead = (const char*)(right + (panel + 1 < last ? 1 : panels + first - panel) * depth * PANEL);
        const float* left = patches + element * patch_step;
        float* to = products + element * product_step + (panel - first) * PANEL;
        auto take = [&](auto rows, Index count) {
          rows(left, p.row_step, right, depth, to, width, ahead, pace);
          left += count * p.row_step, to += count * width, ahead += depth * pace;
        };
        Index rest = tiles;
        for (; rest >= MR; rest -= MR) take(multiply<MR>, MR);
        if (MR > 4 && rest >= 4) take(multiply<4>, 4), rest -= 4;
        if (rest >= 2) take(multiply<2>, 2), rest -= 2;
        if (rest) take(multiply<1>, 1);
      }
    const Index column = first * PANEL, count = least(last * PANEL, p.columns) - column;
    V zero = {};
    for (Index t = 0; t < tiles; t++)
      zero += finish_tile(p, tile_at(p, first_tile + t), products + t * width, product_step, count,
                          bias ? bias + column : 0, residual ? residual + column : 0, out + column);
    if (!is_finite(zero)) __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
  });
  return finite;
}
