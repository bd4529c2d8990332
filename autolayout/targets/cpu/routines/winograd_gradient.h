// The gradient of weights of 3 by 3: G'[sum over tiles of (A y A') * (B' d B)]G, for M = 4 and the
// gradient y of a tile. The tiles are cut into parts, each with a result: [part][channel][tap][column].

struct OfGradient {  // A
  static constexpr int FROM = 4, TO = 6;
  INLINE void apply(const V* y, V* r) {
    const V even1 = y[0] + Q1 * y[2], odd1 = y[1] + Q1 * y[3], even2 = y[0] + Q2 * y[2], odd2 = y[1] + Q2 * y[3];
    r[0] = y[0], r[1] = even1 + P1 * odd1, r[2] = even1 - P1 * odd1, r[3] = even2 + P2 * odd2, r[4] = even2 - P2 * odd2, r[5] = y[3];
  }
};

struct OfSums {  // G'
  static constexpr int FROM = 6, TO = 3;
  INLINE void apply(const V* u, V* g) {
    const V sum1 = G1 * (u[1] + u[2]), sum2 = G2 * (u[3] + u[4]);
    g[0] = G0 * u[0] + sum1 + sum2, g[1] = G1 * P1 * (u[1] - u[2]) + G2 * P2 * (u[3] - u[4]), g[2] = u[5] + Q1 * sum1 + Q2 * sum2;
  }
};

// A transform that also raises `peak` to the largest absolute value that it reads.
template <class Of, class Read, class Write> INLINE void transform_with_peak(float* peak, Read read, Write write) {
  V tops[2] = {L::load(peak)};
  auto noted = [&](int i, int j) __attribute__((always_inline)) {
    const V v = read(i, j);
    return tops[i % 2] = larger(magnitude(v), tops[i % 2]), v;
  };
  transform<Of>(noted, write);
  L::store(peak, larger(tops[0], tops[1]));
}

// Transforms `count` channels of a tile's patch, at least W. Element (i, j) goes to `to + (i N + j) step`.
NOINLINE void transform_patch(const P& p, Tile tile, const float* x, Index count, const float* zeros, float* to, Index step,
                              float* peaks) {
  const float* patch[N][N];
  point_to_patch(p, tile, 0, x, zeros, patch);
  for (Index next = 0; next < count; next += W) {
    const Index c = least(next, count - W);
    transform_with_peak<OfInput>(peaks + c, [&](int i, int j) { return L::load(patch[i][j] + c); },
                                 [&](int i, int j, V v) { L::store(to + (i * N + j) * step + c, v); });
  }
}

// To panels: [element][panel][tile][column].
NOINLINE void transform_gradient(const P& p, Tile tile, const float* y, Index count, const float* zeros, float* to, Index step,
                                 float* peaks) {
  const float* pixels[M][M];
  y += tile.image * p.y_strides[0] + tile.row * p.y_strides[2] + tile.column * p.y_strides[3];
  for (Index i = 0; i < M; i++)
    for (Index j = 0; j < M; j++) {
      const bool inside = tile.row + i < p.pixels[2] && tile.column + j < p.pixels[3];
      pixels[i][j] = inside ? y + i * p.y_strides[2] + j * p.y_strides[3] : zeros;
    }
  for (Index c = 0; c < count; c += W) {
    float* place = to + c / PANEL * p.block_tiles * PANEL + c % PANEL;
    transform_with_peak<OfGradient>(peaks + c, [&](int i, int j) { return L::load(pixels[i][j] + c); },
                                    [&](int i, int j, V v) { L::store(place + (i * N + j) * step, v); });
  }
}

// Here a row of the product is a channel of the input, and a term is a tile.
NOINLINE void multiply(const float* first, Index step, const float* panel, Index tiles, float* to, Index to_step, bool adds) {
  V sum[MR][NV];
  const float* rows[MR];
  UNROLLED for (int i = 0; i < MR; i++) {
    rows[i] = first + i;
    UNROLLED for (int j = 0; j < NV; j++) sum[i][j] = V{}, __builtin_prefetch(to + i * to_step + j * W, 1);
  }
  add_terms<L, false>(sum, rows, 0, step, panel, tiles);
  UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int j = 0; j < NV; j++) {
    float* place = to + i * to_step + j * W;
    L::store(place, adds ? sum[i][j] + L::load(place) : sum[i][j]);
  }
}

constexpr float MOST_IN_G[N] = {G0, -G1, -G1, G2 * Q2, G2 * Q2, 1};  // The largest factor in each row of G.

// `bounds` is [part][channel][column]. With several parts, `total` takes their sum, and else it is `out`.
static bool run(const P& p, const float* x, const float* y, float* out, float* bounds, float* total, float* scratch) {
  const Index all_tiles = count_tiles(p), width = p.block_columns;
  const Index channel_blocks = blocks(p.channels, p.block_channels), column_blocks = blocks(p.columns, width);
  const Index patch_step = p.block_tiles * p.row_step + 16, y_step = p.block_tiles * width + 16, sum_step = p.row_step * width + 16;
  // The routine declines once its plain sums have taken about as long as torch would. A task that finishes its
  // filters has only their share of that, so it declines early. So does a value that is not finite, which the
  // transforms would spread.
  const Index filters = p.channels * p.columns, allowed = most(6 * all_tiles * filters / W, 1 << 20);
  Index budget = allowed;
  auto goes_on = [&] { return __atomic_load_n(&budget, __ATOMIC_RELAXED) >= 0; };
  auto decline = [&] { __atomic_store_n(&budget, -1, __ATOMIC_RELAXED); };
  share(p, p.parts * channel_blocks * column_blocks, [&](Index thread, Index task, Index& held) {
    if (!goes_on()) return;
    float *patches = scratch + thread * p.scratch_step, *ys = patches + N * N * patch_step;
    float *sums = ys + N * N * y_step, *x_peaks = sums + N * N * sum_step, *y_peaks = x_peaks + p.row_step, *zeros = y_peaks + width;
    for (float* at = x_peaks; at < zeros; at += W) L::store(at, V{});
    // Rows and columns beyond the last are multiplied too, and must not hold slow subnormal numbers.
    for (float* at = patches; held < 0 && at < sums; at += W) L::store(at, V{});
    for (Index i = 0; held < 0 && i < most(width, p.row_step); i += W) L::store(zeros + i, V{});
    held = 0;
    const Index column = task % column_blocks * width, columns = least(width, p.columns - column);
    const Index channel = task / column_blocks % channel_blocks * p.block_channels, channels = least(p.block_channels, p.channels - channel);
    const Index part = task / (column_blocks * channel_blocks), start = all_tiles * part / p.parts, end = all_tiles * (part + 1) / p.parts;
    for (Index first = start; first < end; first += p.block_tiles) {
      const Index tiles = least(p.block_tiles, end - first);
      for (Index t = 0; t < tiles; t++) {
        const Tile tile = tile_at(p, first + t);
        transform_patch(p, tile, x + channel, channels, zeros, patches + t * p.row_step, patch_step, x_peaks);
        transform_gradient(p, tile, y + column, columns, zeros, ys + t * PANEL, y_step, y_peaks);
      }
      for (Index element = 0; element < N * N; element++)
        for (Index c = 0; c < channels; c += MR)
          for (Index k = 0; k < columns; k += PANEL)
            multiply(patches + element * patch_step + c, p.row_step, ys + element * y_step + k * p.block_tiles, tiles,
                     sums + element * sum_step + c * width + k, width, first > start);
    }
    Index work = 0;
    const Sample sample = take_sample(p, x + channel, channels, y + column, columns, zeros, patches, ys);
    for (Index c = channel; c < channel + channels && goes_on(); c++) {
      V zero = {}, wanted[ROW];
      for (Index start = column; start < column + columns; start += ROW * W) {
        const Index registers = least(ROW, (column + columns - start) / W), row = part * p.channels + c;
        for (Index r = 0, k = start; r < registers; r++, k += W) {
          const float* from = sums + (c - channel) * width + k - column;
          float* to = out + row * 9 * p.columns + k;
          V taken[N] = {}, whole = {};
          auto read = [&](int i, int j) __attribute__((always_inline)) {
            const V v = L::load(from + (i * N + j) * sum_step);
            taken[j] += MOST_IN_G[i] * magnitude(v);
            return v;
          };
          transform<OfSums>(read, [&](int i, int j, V v) { L::store(to + (i * 3 + j) * p.columns, v); });
          UNROLLED for (int j = 0; j < N; j++) whole += MOST_IN_G[j] * taken[j];
          whole += 4 * x_peaks[c - channel] * L::load(y_peaks + k - column);  // Large terms may have cancelled in the sums.
          zero += whole * 0.f, wanted[r] = whole * float(p.least_share);
          if (p.parts > 1) L::store(bounds + row * p.columns + k, wanted[r]);
        }
        if (p.parts > 1) continue;
        const Sample own = {sample.count, sample.x + c - channel, sample.y + start - column};
        work += confirm(p, x + c, y + start, own, wanted, registers, out + row * 9 * p.columns + start);
      }
      if (!is_finite(zero) || work > double(allowed) / filters * channels * columns) decline();
    }
  });
  auto sum_of_parts = [&](const float* first, Index step) {
    V sum = {};
    for (Index part = 0; part < p.parts; part++) sum += L::load(first + part * step);
    return sum;
  };
  if (p.parts > 1)
    share(p, p.channels, [&](Index, Index c, Index&) {
      const Index row = c * 9 * p.columns;
      for (Index i = row; i < row + 9 * p.columns; i += W) L::store(total + i, sum_of_parts(out + i, 9 * filters));
      for (Index start = 0; start < p.columns && goes_on(); start += ROW * W) {
        const Index registers = least(ROW, (p.columns - start) / W);
        V wanted[ROW];
        for (Index r = 0; r < registers; r++) wanted[r] = sum_of_parts(bounds + c * p.columns + start + r * W, filters);
        __atomic_sub_fetch(&budget, confirm(p, x + c, y + start, {}, wanted, registers, total + row + start), __ATOMIC_RELAXED);
      }
    });
  return goes_on();
}
