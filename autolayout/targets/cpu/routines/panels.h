// A convolution, or a matrix product, with weights that were packed into panels of PANEL columns:
// [group][panel][tap][channel][column].

constexpr Index PANEL = NV * W;
constexpr bool IN_PAIRS = M == 2;  // What is called a channel here is then two, in bfloat16.

// A block of terms of one panel, for a block of rows.
struct Pass {
  const float* const* table;  // [tap][row]
  Index table_step, taps, first_channel, channels;
  const float* panel;
  Results to;
  Index column, columns;
  bool is_first, is_last;
  const char* ahead;  // The next pass's weights, which come from memory while this one runs.
  Index pace;
  V zero;  // Some of each column's sums, times 0.
};

// The slow way, for a panel that sticks out of the result. The sums are [register][row].
NOINLINE void store_part(const Pass& s, Index row, Index rows, V* sums) {
  for (Index j = 0; j < s.columns; j += W, sums += rows) {
    const Index at = s.column + j, count = s.columns - j;
    for (Index i = 0; !s.is_first && i < rows; i++) sums[i] += load_first(s.to.out[row + i] + at, count);
    if (s.is_last) finish_rows(sums, s.to, row, rows, at, count);
    else for (Index i = 0; i < rows; i++) store_first(s.to.out[row + i] + at, sums[i], count);
  }
}

template <int R, int N = NV> NOINLINE void multiply(Pass& s, Index row) {
  V sum[R][NV];
  EACH_SUM {
    sum[i][j] = V{};
    if (j * W % 16) continue;
    __builtin_prefetch(s.to.out[row + i] + s.column + j * W, 1);
    if (s.is_last && s.to.residual) __builtin_prefetch(s.to.residual[row + i] + s.column + j * W);
  }
  for (Index tap = 0; tap < s.taps; tap++) {
    add_terms<L, true, IN_PAIRS>(sum, s.table + tap * s.table_step + row, s.first_channel, 1,
                       s.panel + tap * s.channels * PANEL, s.channels, s.ahead, s.pace);
    s.ahead += s.channels * s.pace;
  }
  UNROLLED for (int j = 0; j < NV; j++) s.zero += sum[0][j] * 0.f;
  if (s.columns < PANEL) {
    V spilled[NV * R];
    EACH_SUM spilled[j * R + i] = sum[i][j];
    return store_part(s, row, R, spilled);
  }
  const Index column = s.column;
  if (!s.is_first) EACH_SUM sum[i][j] += L::load(s.to.out[row + i] + column + j * W);
  if (s.is_last) finish_tile(sum, s.to, row, column);
  store_tile(sum, s.to.out + row, column);
}

static bool run(const P& p, const float* x, const float* weights, const float* bias, const float* scale,
                const float* shift, const float* residual, float* out, float* scratch) {
  const Index all_rows = p.pixels[0] * p.pixels[1] * p.pixels[2] * p.pixels[3], taps = p.taps[0] * p.taps[1] * p.taps[2];
  const Index per_group = blocks(p.columns, PANEL), panels = p.groups * per_group, runs = blocks(panels, p.task_panels);
  bool is_usual = true, finite = true;
  share(p, blocks(all_rows, p.block_rows) * runs, [&](Index thread, Index task, Index& held) {
    const Index block = task / runs, rows = least(p.block_rows, all_rows - block * p.block_rows);
    const float** table = (const float**)(scratch + thread * p.scratch_step);
    float* zeros = (float*)(table + (2 + taps) * p.block_rows);
    for (Index i = 0; held < 0 && i < p.zeros; i += W) L::store(zeros + i, V{});
    if (held != block) point_to_rows(p, table, block * p.block_rows, rows, x, out, residual, zeros);
    held = block;
    Pass s;
    s.table_step = p.block_rows, s.zero = V{};
    s.to = results_in(p, table, residual, {bias, scale, shift});
    s.pace = least(64, blocks(4 * PANEL, blocks(rows, MR)));
    const Index first = task % runs * p.task_panels, last = least(first + p.task_panels, panels);
    s.panel = weights + first * taps * p.channels * PANEL;
    for (Index panel = first; panel < last; panel++) {
      const Index group = panel / per_group, start = panel % per_group * PANEL;
      s.column = group * p.columns + start, s.columns = least(PANEL, p.columns - start);
      for (Index tap = 0; tap < most(taps, 1); tap += p.block_taps)
        for (Index channel = 0; channel < p.channels; channel += p.block_channels) {
          s.table = table + (2 + tap) * p.block_rows, s.taps = least(p.block_taps, taps - tap);
          s.first_channel = group * p.channels + channel, s.channels = least(p.block_channels, p.channels - channel);
          s.is_first = !tap && !channel, s.is_last = tap + s.taps == taps && channel + s.channels == p.channels;
          const float* next = s.panel + s.taps * s.channels * PANEL;
          s.ahead = (const char*)next;
          Index row = 0;
          for (; row + MR <= rows; row += MR) multiply<MR>(s, row);
          if (MR > 4 && row + 4 <= rows) multiply<4>(s, row), row += 4;
          if (row + 2 <= rows) multiply<2>(s, row), row += 2;
          if (row < rows) multiply<1>(s, row);
          s.panel = next;
        }
    }
    if (!is_finite(s.zero)) __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
    if (p.activation == CLAMP) return;
    const Index start = first / per_group * p.columns + first % per_group * PANEL;
    for (Index row = 0; row < rows; row++)
      if (!activate(p.activation, p.low, s.to.out[row] + start, s.column + s.columns - start))
        __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
  });
  // A weight that is not finite shows in every sum of its column. Whether torch multiplies it by the
  // padding depends on its kernel, so that is left to torch.
  V zero = {};
  for (Index i = 0; !finite && i < panels * taps * p.channels * PANEL; i += W) {
    const V v = L::load(weights + i);
    zero += v * 0.f + (IN_PAIRS ? (V)((L::Words)v << 16) * 0.f : V{});
  }
  return is_usual && is_finite(zero);
}
