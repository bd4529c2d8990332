// A block of terms of a panel is copied into the first-level cache, as [term][column], and is then
// multiplied as a packed panel is. The copy widens or rounds the weights, and transposes those of `Linear`.

constexpr Index PANEL = NV * W, UNROLL = 4, LANE_TERMS = IN_PAIRS ? 2 : 1;

// Fetches the next weights while these are summed. Memory is fast only along its lines, so this goes
// along `count` runs of `lines` cache lines at once, and then on to the next runs.
struct Ahead {
  const char* at;
  Index step, count, lines, lines_left, runs_left;

  __attribute__((always_inline)) void advance() {
    prefetch_runs(at, step, count), at += 64;
    if (--lines_left) return;
    at += count * step - 64 * lines, lines_left = lines, runs_left -= count, count = least(count, runs_left);
  }
};

// For `runs` runs of `length` weights, within about so many turns.
INLINE Ahead ahead_of(const From* first, Index step, Index runs, Index length, Index turns) {
  const Index lines = blocks(length * sizeof(From) + (Index(first) & 63), 64);
  return {(const char*)first, step * Index(sizeof(From)), blocks(runs, most(turns / lines, 1)), lines, lines, runs};
}

// A block of terms of one panel. Its depth and its first term count lanes.
struct Pass {
  const float *const *x, *panel;
  Index first, depth, column, columns;
  bool is_first, is_last;
  V* sums;  // [register of columns][row]
  Ahead ahead;
};

template <int R, int N = NV> NOINLINE void multiply(const Task& task, Pass& s, Index at) {
  V sum[R][N];
  const float *row[R], *panel = s.panel;
  EACH_SUM sum[i][j] = V{}, row[i] = s.x[at + i];
  if (s.is_last) UNROLLED for (int j = 0; j < N * W; j += 16) prefetch_results(task.to, at, R, s.column + j);
  auto add = [&](Index k) __attribute__((always_inline)) {
    V right[N];
    UNROLLED for (int j = 0; j < N; j++) right[j] = L::load(panel + j * W);
    EACH_SUM add_in_place(sum[i][j], L::splat(row[i] + k), right[j]);
    panel += PANEL;
  };
  Ahead ahead = s.ahead;
  Index k = s.first;
  for (const Index end = k + s.depth / UNROLL * UNROLL; k != end; k += UNROLL) {
    asm("" : "+r"(k));  // Else the compiler keeps a counter for each row, and runs out of registers.
    ahead.advance();
    UNROLLED for (int u = 0; u < UNROLL; u++) add(k + u);
  }
  for (; k < s.first + s.depth; k++) add(k);
  s.ahead = ahead;
  V* sums = s.sums + at;
  const Index step = task.rows, column = s.column;
  if (!s.is_first) EACH_SUM sum[i][j] += sums[j * step + i];
  if constexpr (R == MR)
    if (s.is_last && s.columns == N * W) return finish_tile(sum, task.to, at, column), store_tile(sum, task.to.out + at, column);
  EACH_SUM sums[j * step + i] = sum[i][j];
  for (Index j = 0; s.is_last && j < s.columns; j += W) finish_rows(sums + j / W * step, task.to, at, R, column + j, s.columns - j);
}

// Columns beyond the last repeat it.
NOINLINE void copy_by_terms(const From* from, Index step, Index depth, Index columns, float* to) {
  for (Index column = 0; column < PANEL; column += W)
    for (Index k = 0; k < depth; k += LANE_TERMS * W) {
      V v[W];
      if (column + W <= columns && k + LANE_TERMS * W <= depth) {
        const From* at = from + column * step + k;
        UNROLLED for (int i = 0; i < W; i++, at += step) v[i] = load_terms(at, LANE_TERMS * W);
      } else {
        V part[W];
        for (Index i = 0; i < W; i++) part[i] = load_last_terms(from + least(column + i, columns - 1) * step + k, depth - k);
        UNROLLED for (int i = 0; i < W; i++) v[i] = part[i];
      }
      transpose<W / 2>(L{}, v);
      UNROLLED for (int i = 0; i < W; i++) L::store(to + (k / LANE_TERMS + i) * PANEL + column, v[i]);
    }
}

NOINLINE void copy_by_columns(const From* from, Index step, Index depth, Index columns, float* to) {
  auto lanes = [&](const From* at, Index count, bool has_next) __attribute__((always_inline)) {
    if constexpr (!IN_PAIRS) return load_first(at, count);
    auto bits = [&](const From* each) { return sizeof(From) == 2 ? (L::Words)load_first(each, count) >> 16 : to_bfloat16((L::Words)load_first(each, count)); };
    return (V)(has_next ? bits(at) | bits(at + step) << 16 : bits(at));
  };
  for (Index k = 0; k < depth; k += LANE_TERMS, from += LANE_TERMS * step, to += PANEL) {
    if (columns == PANEL && k + LANE_TERMS <= depth) UNROLLED for (int j = 0; j < PANEL; j += W) L::store(to + j, lanes(from + j, W, true));
    else for (int j = 0; j < PANEL; j += W) L::store(to + j, lanes(from + j, columns - j, k + 1 < depth));
  }
}

// A block of terms of all rows, in pairs. Returns a table of those rows, which lies before them.
NOINLINE const float* const* round_rows(const Task& task, Index first, Index depth, float* room) {
  const float** table = (const float**)room;
  float* to = room + blocks(2 * task.rows, W) * W;
  for (Index row = 0; row < task.rows; row++) {
    table[row] = to;
    for (Index k = 0; k < depth; k += 2 * W, to += W) L::store(to, load_terms(task.x[row] + first + k, depth - k));
  }
  return table;
}

static void by_panels(const P& p, Task& task) {
  const Index rows = task.rows, step = task.step, panels = blocks(task.columns, PANEL);
  Pass s;
  s.panel = task.room;
  for (Index first = 0; first < p.terms; first += p.block_terms) {
    const Index depth = least(p.block_terms, p.terms - first);
    s.is_first = !first, s.is_last = first + depth == p.terms;
    s.first = IN_PAIRS ? 0 : first, s.depth = blocks(depth, LANE_TERMS);
    s.x = IN_PAIRS ? round_rows(task, first, depth, task.room + p.block_terms / 2 * PANEL) : task.x;
    // After the task's last block most likely comes the next task.
    const Index next_column = s.is_last ? task.columns : 0, next_term = s.is_last ? 0 : first + depth;
    const Index turns = blocks(rows, MR) * s.depth / UNROLL;
    if (!p.by_terms) s.ahead = ahead_of(task.weights + next_term * step + next_column, step, p.block_terms, task.columns, turns * panels);
    for (Index column = 0; column < task.columns; column += PANEL) {
      s.column = task.column + column, s.columns = least(PANEL, task.columns - column);
      s.sums = (V*)task.sums + (s.is_first && s.is_last ? 0 : column / W * rows);
      if (p.by_terms) {
        const Index next = column + PANEL < task.columns ? (column + PANEL) * step + first : next_column * step + next_term;
        s.ahead = ahead_of(task.weights + next, step, PANEL, p.block_terms, turns);
        copy_by_terms(task.weights + column * step + first, step, depth, s.columns, task.room);
      } else {
        copy_by_columns(task.weights + first * step + column, step, depth, s.columns, task.room);
      }
      Index row = 0;
      for (; row + MR <= rows; row += MR) s.columns > PANEL / 2 ? multiply<MR>(task, s, row) : multiply<MR, NV / 2>(task, s, row);
      if (MR > 4 && row + 4 <= rows) multiply<4>(task, s, row), row += 4;
      if (row + 2 <= rows) multiply<2>(task, s, row), row += 2;
      if (row < rows) multiply<1>(task, s, row);
    }
  }
}
