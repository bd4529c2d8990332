// A matrix product, or a convolution of 1 by 1, that reads its weights where they lie. Up to four
// weights share one input, and their columns lie side by side in the result.
// This is what both orientations of a weight share. `by_terms.h` or `by_columns.h` follows it.

constexpr Index WEIGHTS = 4;  // As in in_place.py.

// Some columns of one weight, for a block of rows.
struct Task {
  const From* weights;  // Of its first column.
  Index step;           // The weight's stride that is not 1.
  Index rows, columns, column;
  const float *const *x, *const *residual;  // A pointer to each row.
  float* const* out;
  Affine affine;
  float *sums, *room;   // The thread's own memory.
  bool has_new_rows;    // The thread's last task had others.
  bool is_usual;        // False if the routine must decline.
};

static void add_up(const P& p, Task& task);

// GCC would move the sums from register to register in an unrolled loop, and spill some.
INLINE void add_in_place(V& sum, V a, V b) {
#if defined(__FMA__) && !defined(__clang__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

INLINE void prefetch_runs(const char* first, Index step, Index count) {
  for (; count; count--, first += step) __builtin_prefetch(first, 0, 2);
}

// Asks early for what `finish` reads and writes.
INLINE void prefetch_results(const Task& task, Index row, Index rows, Index column) {
  for (Index i = row; i < row + rows; i++) {
    __builtin_prefetch(task.out[i] + task.column + column, 1);
    if (task.residual) __builtin_prefetch(task.residual[i] + task.column + column);
  }
}

// From a register of sums for each of some rows to the result.
NOINLINE void finish(const P& p, Task& task, V* sums, Index row, Index rows, Index column) {
  const Index count = task.columns - column, at = task.column + column;
  const auto adjusted = task.affine.at(at, count);
  const float* const* residual = task.residual;
  for (Index i = 0; i < rows; i++) {
    const V v = adjusted(sums[i]);
    sums[i] = residual ? in_range(v + load_first(residual[row + i] + at, count)) : v;
  }
  if (p.activation != CLAMP) task.is_usual &= activate(p.activation, p.low, (float*)sums, rows * W);
  const V low = all(p.clamps ? p.low : -__builtin_inff()), high = all(p.clamps ? p.high : __builtin_inff());
  float* const* out = task.out + row;
  for (Index i = 0; i < rows; i++) store_first(out[i] + at, clamp(sums[i], low, high), count);
}

static bool run(const P& p, const float* x, const From* w0, const From* w1, const From* w2, const From* w3, const float* bias,
                const float* scale, const float* shift, const float* residual, float* out, float* scratch) {
  const From* weights[WEIGHTS] = {w0, w1, w2, w3};
  const Index all_rows = p.pixels[0] * p.pixels[1] * p.pixels[2] * p.pixels[3];
  Index runs = 0;
  for (Index w = 0; w < WEIGHTS; w++) runs += blocks(p.columns[w], p.task_columns);
  bool is_usual = true;
  share(p, blocks(all_rows, p.block_rows) * runs, [&](Index thread, Index number, Index& held) {
    const Index block = number / runs;
    Task task;
    task.sums = scratch + thread * p.scratch_step, task.room = task.sums + p.sums;
    const float** table = (const float**)(task.room + p.room);
    task.rows = least(p.block_rows, all_rows - block * p.block_rows), task.has_new_rows = held != block;
    if (held != block) point_to_rows(p, table, block * p.block_rows, task.rows, x, out, residual, 0);
    held = block;
    task.out = (float* const*)table, task.residual = residual ? table + p.block_rows : 0, task.x = table + 2 * p.block_rows;
    Index w = 0, first = number % runs * p.task_columns;
    for (task.column = 0; first >= p.columns[w]; task.column += p.columns[w++]) first -= blocks(p.columns[w], p.task_columns) * p.task_columns;
    task.column += first, task.columns = least(p.task_columns, p.columns[w] - first), task.step = p.steps[w];
    task.weights = weights[w] + first * (p.by_terms ? task.step : 1);
    task.affine = {bias, scale, shift}, task.is_usual = true;
    add_up(p, task);
    if (!task.is_usual) __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
  });
  return is_usual;
}
