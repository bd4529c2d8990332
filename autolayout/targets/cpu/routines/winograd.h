// A convolution of 3 by 3 as N N matrix products, a block of tiles at a time so that they stay in
// the cache. The planes of a third dimension count as further channels. Channels and columns are those of one group.
// A tile that is not even, in the sense of winograd_tiles.h, is summed directly from the nine taps.

constexpr Index MAX_TILES = 64;  // In a block. Repeated in winograd.py.
constexpr Index MAX_TERMS = 256;  // In a row. A longer sum of one sign would drift.

// The even tiles of a block come first.
struct Block { Index tiles, even; Tile tile[MAX_TILES]; };

template <int R>
NOINLINE void multiply(const float* first, Index step, const float* panel, Index depth, float* to, Index to_step,
                       const char* ahead, Index pace) {
  const float* rows[R];
  UNROLLED for (int i = 0; i < R; i++) rows[i] = first + i * step;
  for (Index k = 0; k < depth; k += MAX_TERMS) {
    V sum[R][NV];
    UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < NV; j++) sum[i][j] = V{};
    add_terms<L, true>(sum, rows, k, 1, panel + k * PANEL, least(MAX_TERMS, depth - k), ahead + k * pace, pace);
    if (k) UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < NV; j++) sum[i][j] += L::load(to + i * to_step + j * W);
    UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < NV; j++) L::store(to + i * to_step + j * W, sum[i][j]);
  }
}

NOINLINE void pack_tap(const P& p, const From* weights, Index first_column, Index tap, float* panel) {
  weights += tap / 9 * p.strides[2] + tap % 9 / 3 * p.strides[3] + tap % 3 * p.strides[4];
  for (Index j = 0; j < PANEL; j += W) {
    Index at[W];  // Columns beyond the last repeat it.
    for (Index lane = 0; lane < W; lane++) at[lane] = least(first_column + j + lane, p.columns - 1) * p.strides[0];
    for (Index c = 0; c < p.channels; c++) L::store(panel + c * PANEL + j, L::pick(weights + c * p.strides[1], at));
  }
}

// The sums of one panel for the uneven tiles. A tile's pixel (i, j) takes the place of its element (i, j).
NOINLINE void sum_directly(const P& p, const Block& block, const float* x, const float* zeros, const From* weights,
                           Index column, float* panel, float* products, Index step, Index width) {
  for (Index tap = 0; tap < 9 * p.planes; tap++) {
    pack_tap(p, weights, column, tap, panel);
    const float* rows[MR];
    float* to[MR];
    Index count = 0;
    auto add = [&] {
      for (Index i = count; i < MR; i++) rows[i] = zeros;
      for (Index k = 0; k < p.channels; k += MAX_TERMS) {
        V sum[MR][NV];
        UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int j = 0; j < NV; j++) sum[i][j] = V{};
        add_terms<L, false>(sum, rows, k, 1, panel + k * PANEL, least(MAX_TERMS, p.channels - k));
        UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int j = 0; j < NV; j++)
          if (i < count) L::store(to[i] + j * W, tap || k ? sum[i][j] + L::load(to[i] + j * W) : sum[i][j]);
      }
      count = 0;
    };
    for (Index t = block.even; t < block.tiles; t++) {
      const Tile tile = block.tile[t];
      const Index plane = plane_of(p, tile, tap / 9), top = tile.row + tap % 9 / 3, left = tile.column + tap % 3;
      for (Index i = 0; i < least(M, p.pixels[2] - tile.row); i++)
        for (Index j = 0; j < least(M, p.pixels[3] - tile.column); j++) {
          rows[count] = pixel_at(p, x, zeros, tile.image, plane, top + i - p.padding[1], left + j - p.padding[2]);
          to[count] = products + (i * N + j) * step + t * width;
          if (++count == MR) add();
        }
    }
    if (count) add();
  }
}

// From a tile's products to `count` channels of its pixels. False if the routine must decline.
NOINLINE bool finish_tile(const P& p, Tile tile, bool is_even, const float* products, Index step, Index column,
                          Index count, const Affine& affine, const float* residual, float* out) {
  const Index at[4] = {tile.image, tile.plane, tile.row, tile.column};
  const Index rows = least(M, p.pixels[2] - tile.row), columns = least(M, p.pixels[3] - tile.column);
  for (int d = 0; d < 4; d++) out += at[d] * p.out_strides[d], residual += residual ? at[d] * p.residual_strides[d] : 0;
  const Index out_row = p.out_strides[2], out_column = p.out_strides[3];
  const V low = all(p.clamps ? p.low : -__builtin_inff()), high = all(p.clamps ? p.high : __builtin_inff());
  V zero = {};
  for (Index c = 0; c < count; c += W) {
    const auto adjusted = affine.at(column + c, count - c);
    auto product = [&](int i, int j) { return L::load(products + (i * N + j) * step + c); };
    V y[M][M];
    if (is_even) transform<OfProducts>(product, [&](int i, int j, V v) { y[i][j] = v; });
    for (Index i = 0; !is_even && i < rows * columns; i++) y[i / columns][i % columns] = product(i / columns, i % columns);
    for (Index i = 0; i < rows; i++) {
      V line = {};
      for (Index j = 0; j < columns; j++) {
        V v = adjusted(y[i][j]);
        line += y[i][j];
        if (residual) v = in_range(v + load_first(residual + i * p.residual_strides[2] + j * p.residual_strides[3] + c, count - c));
        store_first(out + i * out_row + j * out_column + c, clamp(v, low, high), count - c);
      }
      zero += line * 0.f;
    }
  }
  bool is_usual = !is_even || is_finite(zero);  // The transforms may overflow where the sum does not.
  for (Index i = 0; p.activation != CLAMP && i < rows * columns; i++)
    is_usual &= activate(p.activation, p.low, out + i / columns * out_row + i % columns * out_column, count);
  return is_usual;
}

static bool run(const P& p, const float* all_x, const float* all_transformed, const From* all_weights, const float* bias,
                const float* scale, const float* shift, const float* residual, float* out, float* scratch) {
  const Index all_tiles = count_tiles(p), panels = blocks(p.columns, PANEL), runs = blocks(panels, p.task_panels);
  const Index depth = p.planes * p.channels, width = p.task_panels * PANEL, element_step = panels * depth * PANEL + 16;
  // Both are [element][tile][channel]. A spare line keeps the elements in different cache sets.
  const Index patch_step = p.block_tiles * p.row_step + 16, product_step = p.block_tiles * width + 16;
  const Index gains_at = N * N * element_step, tile_blocks = blocks(all_tiles, p.block_tiles);
  for (Index group = 0; group < p.groups; group++)  // Whether torch multiplies such a weight by the padding depends on its kernel.
    if (const float weak = all_transformed[group * p.group_steps[0] + gains_at + depth]; weak != weak) return false;
  bool is_usual = true;
  share(p, p.groups * tile_blocks * runs, [&](Index thread, Index task, Index& held) {
    const Index group = task / runs / tile_blocks, first_tile = task / runs % tile_blocks * p.block_tiles;
    const float *x = all_x + group * p.channels, *transformed = all_transformed + group * p.group_steps[0], *gains = transformed + gains_at;
    const From* weights = all_weights + group * p.group_steps[1];
    const bool is_masked = 4 * gains[depth] > depth;  // Then no output may depend on a pixel that it does not read.
    Block& block = *(Block*)(scratch + thread * p.scratch_step);
    float *patches = (float*)&block + blocks(sizeof block, 64) * 16, *products = patches + N * N * patch_step;
    float *zeros = products + N * N * product_step, *room = zeros + blocks(p.channels, 16) * 16;
    for (Index i = 0; held < 0 && i < p.channels; i += W) L::store(zeros + i, V{});
    if (held != task / runs) {
      held = task / runs;
      block.tiles = least(p.block_tiles, all_tiles - first_tile), block.even = 0;
      for (Index t = 0, uneven = block.tiles; t < block.tiles; t++) {
        const Tile tile = tile_at(p, first_tile + t);
        float* to = patches + block.even * p.row_step;
        const bool is_even = !is_masked && transform_if_even(p, tile, x, zeros, gains, to, patch_step, room);
        block.tile[is_even ? block.even++ : --uneven] = tile;
      }
    }
    const Index first = task % runs * p.task_panels, last = least(first + p.task_panels, panels);
    const Index pace = least(64, blocks(4 * PANEL, blocks(most(block.even, 1), MR)));
    for (Index element = 0; element < N * N; element++)
      for (Index panel = first; panel < last; panel++) {
        const float* right = transformed + element * element_step + panel * depth * PANEL;
        const char* ahead = (const char*)(right + (panel + 1 < last ? depth * PANEL : element_step + (first - panel) * depth * PANEL));
        const float* left = patches + element * patch_step;
        float* to = products + element * product_step + (panel - first) * PANEL;
        auto take = [&](auto rows, Index count) {
          rows(left, p.row_step, right, depth, to, width, ahead, pace);
          left += count * p.row_step, to += count * width, ahead += depth * pace;
        };
        Index rest = block.even;
        for (; rest >= MR; rest -= MR) take(multiply<MR>, MR);
        if (MR > 4 && rest >= 4) take(multiply<4>, 4), rest -= 4;
        if (rest >= 2) take(multiply<2>, 2), rest -= 2;
        if (rest) take(multiply<1>, 1);
      }
    for (Index panel = first; block.even < block.tiles && panel < last; panel++)
      sum_directly(p, block, x, zeros, weights, panel * PANEL, room, products + (panel - first) * PANEL, product_step, width);
    const Index column = group * p.columns + first * PANEL, count = least(last * PANEL, p.columns) - first * PANEL;
    for (Index t = 0; t < block.tiles; t++)
      if (!finish_tile(p, block.tile[t], t < block.even, products + t * width, product_step, column, count,
                       {bias, scale, shift}, residual ? residual + column : 0, out + column))
        __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
  });
  return is_usual;
}
