// Copies the rows of a table that some indices name. It declines an index that is out of range.

static bool run(const P& p, const float* table, const Index* indices, float* out) {
  for (Index i = 0; i < p.indices; i++)
    if (indices[i] < 0 || indices[i] >= p.rows) return false;
  share(p, blocks(p.indices, p.block_rows), [&](Index, Index task, Index&) {
    const Index end = least(p.indices, (task + 1) * p.block_rows), columns = p.columns;
    for (Index i = task * p.block_rows; i < end; i++) {
      const float *from = table + indices[i] * p.row_step, *next = table + indices[least(i + 2, end - 1)] * p.row_step;
      for (Index j = 0; j < columns; j += W)
        __builtin_prefetch(next + j), store_first(out + i * columns + j, load_first(from + j, columns - j), columns - j);
    }
  });
  return true;
}
