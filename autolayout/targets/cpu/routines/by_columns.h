// For weights in which each term's columns are adjacent, as in GPT-2's `Conv1D`. A block of terms of
// a panel is copied into the cache, widened if need be, and is then multiplied as a packed panel is.

constexpr Index PANEL = NV * W, UNROLL = 4;

// Fetches the next block of weights while this one is summed. Memory is fast only along its lines, so
// this goes across all of a task's columns for `count` terms, and then on to the next terms.
struct Ahead {
  const char* at;
  Index step, count, lines, lines_left, terms_left;

  __attribute__((always_inline)) void advance() {
    prefetch_runs(at, step, count), at += 64;
    if (--lines_left) return;
    at += count * step - 64 * lines, lines_left = lines, terms_left -= count, count = least(count, terms_left);
  }
};

// The sums are [register of columns][row].
template <int R>
NOINLINE void multiply(const float* const* rows, Index first, Index depth, const float* panel, V* sums, Index step, Ahead& given) {
  V sum[R][NV];
  const float* row[R];
  UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < NV; j++) sum[i][j] = V{}, row[i] = rows[i];
  auto add = [&](Index k) __attribute__((always_inline)) {
    V right[NV];
    UNROLLED for (int j = 0; j < NV; j++) right[j] = L::load(panel + j * W);
    UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < NV; j++) add_in_place(sum[i][j], L::splat(row[i] + k), right[j]);
    panel += PANEL;
  };
  Ahead ahead = given;
  Index k = first;
  for (const Index end = first + depth / UNROLL * UNROLL; k != end; k += UNROLL) {
    asm("" : "+r"(k));  // Else the compiler keeps a counter for each row, and runs out of registers.
    ahead.advance();
    UNROLLED for (int u = 0; u < UNROLL; u++) add(k + u);
  }
  for (; k < first + depth; k++) add(k);
  given = ahead;
  if (first) UNROLLED for (int j = 0; j < NV; j++) UNROLLED for (int i = 0; i < R; i++) sum[i][j] += sums[j * step + i];
  UNROLLED for (int j = 0; j < NV; j++) UNROLLED for (int i = 0; i < R; i++) sums[j * step + i] = sum[i][j];
}

NOINLINE void copy_panel(const From* from, Index step, Index depth, Index columns, float* to) {
  for (Index k = 0; k < depth; k++, from += step, to += PANEL) {
    if (columns >= PANEL) UNROLLED for (int j = 0; j < PANEL; j += W) L::store(to + j, L::load(from + j));
    else for (int j = 0; j < PANEL; j += W) L::store(to + j, load_first(from + j, columns - j));
  }
}

static void add_up(const P& p, Task& task) {
  const Index rows = task.rows, lines = blocks(task.columns * sizeof(From), 64) + 1;
  const Index at_once = blocks(UNROLL * lines, blocks(rows, MR) * blocks(task.columns, PANEL));
  for (Index first = 0; first < p.terms; first += p.block_terms) {
    const Index depth = least(p.block_terms, p.terms - first);
    const bool is_last = first + depth == p.terms;
    // After the task's last block most likely comes the next task.
    const From* next = task.weights + (is_last ? task.columns : (first + depth) * task.step);
    Ahead ahead = {(const char*)next, task.step * Index(sizeof(From)), at_once, lines, lines, p.block_terms};
    for (Index column = 0; column < task.columns; column += PANEL) {
      const Index columns = least(PANEL, task.columns - column);
      copy_panel(task.weights + first * task.step + column, task.step, depth, columns, task.room);
      V* sums = (V*)task.sums + column / W * rows;
      for (Index row = 0, count; row < rows; row += count) {
        const Index rest = rows - row;
        count = rest >= MR ? MR : rest >= 4 ? 4 : least(rest, 2);
        for (Index j = 0; is_last && j < columns; j += 16) prefetch_results(task, row, count, column + j);
        const auto take = count == MR ? multiply<MR> : count == 4 ? multiply<4> : count == 2 ? multiply<2> : multiply<1>;
        take(task.x + row, first, depth, task.room, sums + row, rows, ahead);
        for (Index j = 0; is_last && j < columns; j += W) finish(p, task, sums + j / W * rows + row, row, count, column + j);
      }
    }
  }
}
