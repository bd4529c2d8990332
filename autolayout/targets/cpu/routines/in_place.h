// A matrix product, or a convolution of 1 by 1, that reads its weights where they lie. Up to four
// weights share one input, and their columns lie side by side in the result.
// `by_streams.h` and `by_dots.h` are for a few rows, and `by_panels.h` for all else.

constexpr Index WEIGHTS = 4;                  // As in in_place.py.
enum Way { BY_STREAMS, BY_DOTS, BY_PANELS };  // As in in_place_blocks.py.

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
    task.to = results_in(p, table, residual, {bias, scale, shift});
    task.x = table + 2 * p.block_rows;
    Index w = 0, first = number % runs * p.task_columns;
    for (task.column = 0; first >= p.columns[w]; task.column += p.columns[w++]) first -= blocks(p.columns[w], p.task_columns) * p.task_columns;
    task.column += first, task.columns = least(p.task_columns, p.columns[w] - first), task.step = p.steps[w];
    task.weights = weights[w] + first * (p.by_terms ? task.step : 1);
    if (IN_PAIRS || p.way == BY_PANELS) by_panels(p, task);
    else p.way == BY_DOTS ? by_dots(p, task) : by_streams(p, task);
    for (Index row = 0; p.activation != CLAMP && row < task.rows; row++)
      if (!activate(p.activation, p.low, task.to.out[row] + task.column, task.columns)) __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
  });
  return is_usual;
}
