// For a few rows. Only the reading of the weights takes time, and memory is fastest in a few long
// streams. The sums are [row][column].

constexpr Index STREAMS = 4, LINE = 64 / sizeof(From), AHEAD_BYTES = 2048, FEW_TERMS = 128;

// The products of R rows, from `row` on, with a column of each stream. Rows beyond the last repeat it.
// Where two such passes read the same weights, each fetches half of those that come next.
template <int R> INLINE void add_columns(const P& p, const Task& task, Index row, const From* const* from, Index ahead, bool is_one_of_two, V (&total)[R][STREAMS]) {
  const Index terms = p.terms;
  const float* x[R];
  UNROLLED for (int i = 0; i < R; i++) x[i] = task.x[least(row + i, task.rows - 1)];
  Index k = 0;
  while (k + LINE <= terms) {
    V sum[R][STREAMS] = {};
    for (const Index last = least(k + p.block_terms, terms) - LINE; k <= last; k += LINE) {
      UNROLLED for (int j = 0; j < STREAMS; j++) __builtin_prefetch(from[j] + ahead + (k >> is_one_of_two));
      UNROLLED for (int at = 0; at < LINE; at += W) {
        V left[R];
        UNROLLED for (int i = 0; i < R; i++) left[i] = L::load(x[i] + k + at);
        UNROLLED for (int j = 0; j < STREAMS; j++) {
          const V weights = L::load(from[j] + k + at);
          UNROLLED for (int i = 0; i < R; i++) add_in_place(sum[i][j], left[i], weights);
        }
      }
    }
    UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < STREAMS; j++) total[i][j] += sum[i][j];
  }
  for (; k < terms; k += W)
    UNROLLED for (int j = 0; j < STREAMS; j++) {
      const V weights = load_last_terms(from[j] + k, terms - k);
      UNROLLED for (int i = 0; i < R; i++) total[i][j] += load_first(x[i] + k, terms - k) * weights;
    }
}

// Each column's terms are adjacent. The columns are cut into parts, and the next of each is summed in turn.
template <int R> NOINLINE void stream_columns(const P& p, const Task& task, float* sums) {
  const Index each = blocks(task.columns, STREAMS);
  const bool takes_two = task.rows > R;
  for (Index turn = 0; turn < each; turn++) {
    const From* from[STREAMS];
    // Columns beyond the last repeat it.
    UNROLLED for (int j = 0; j < STREAMS; j++) from[j] = task.weights + least(j * each + turn, task.columns - 1) * task.step;
    for (Index row = 0; row < task.rows; row += R) {
      V total[R][STREAMS] = {};
      add_columns(p, task, row, from, takes_two ? task.step + (row ? p.terms / 2 : 0) : AHEAD_BYTES / sizeof(From), takes_two, total);
      if constexpr (R * STREAMS == W) {
        V flat[W];
        UNROLLED for (int i = 0; i < W; i++) flat[i] = total[i / STREAMS][i % STREAMS];
        const V all_sums = totals(flat);
        UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < STREAMS; j++) sums[(row + i) * p.task_columns + j * each + turn] = all_sums[i * STREAMS + j];
      } else {
        UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < STREAMS; j++) sums[(row + i) * p.task_columns + j * each + turn] = L::total(total[i][j]);
      }
    }
  }
}

// The same for a few terms, where adding up the lanes would take longer than the products. W columns share that.
NOINLINE void stream_short_columns(const P& p, const Task& task, const float* x, float* sums) {
  const Index terms = p.terms, step = task.step;
  for (Index column = 0; column < task.columns; column += W) {
    const Index count = task.columns - column;
    V sum[W] = {};
    for (Index k = 0; k < terms; k += W) {
      const V given = load_first(x + k, terms - k);
      const From* from = task.weights + column * step + k;
      if (k + W <= terms) UNROLLED for (int j = 0; j < W; j++) sum[j] += given * L::load(from), from += j + 1 < count ? step : 0;
      else UNROLLED for (int j = 0; j < W; j++) sum[j] += given * load_few_terms(from, terms - k), from += j + 1 < count ? step : 0;
    }
    L::store(sums + column, totals(sum));
  }
}

// Each term's columns are adjacent. A few terms at a time are added to all sums. The terms of a block have
// sums of their own, since one long sum would drift.
template <int R> NOINLINE void stream_terms(const P& p, const Task& task, float* whole) {
  const Index columns = task.columns, step = task.step, width = p.task_columns, near = least(AHEAD_BYTES / sizeof(From), columns);
  float* sums = whole + R * width;
  for (Index i = 0; i < 2 * R * width; i += W) L::store(whole + i, V{});
  for (Index k = 0; k < p.terms; k += STREAMS) {
    const From* from = task.weights + k * step;
    Index column = 0;
    if (k + STREAMS <= p.terms) {
      V x[R][STREAMS];
      UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < STREAMS; j++) x[i][j] = L::splat(task.x[least(i, task.rows - 1)] + k + j);
      for (; column + LINE <= columns; column += LINE) {
        const From* ahead = from + column + near + (column + near < columns ? 0 : STREAMS * step - columns);
        UNROLLED for (int j = 0; j < STREAMS; j++) __builtin_prefetch(ahead + j * step);
        UNROLLED for (Index at = column; at < column + LINE; at += W) {
          V weights[STREAMS];
          UNROLLED for (int j = 0; j < STREAMS; j++) weights[j] = L::load(from + j * step + at);
          UNROLLED for (int i = 0; i < R; i++) {
            V sum = L::load(sums + i * width + at);
            UNROLLED for (int j = 0; j < STREAMS; j++) sum += x[i][j] * weights[j];
            L::store(sums + i * width + at, sum);
          }
        }
      }
    }
    for (; column < columns; column += W)
      for (Index j = 0; j < least(STREAMS, p.terms - k); j++) {
        const V weights = load_last_terms(from + j * step + column, columns - column);
        float* to = sums + column;
        for (int i = 0; i < task.rows; i++, to += width) L::store(to, L::load(to) + L::splat(task.x[i] + k + j) * weights);
      }
    if ((k + STREAMS) % p.block_terms && k + STREAMS < p.terms) continue;
    for (Index i = 0; i < R * width; i += W) L::store(whole + i, L::load(whole + i) + L::load(sums + i)), L::store(sums + i, V{});
  }
}

static void by_streams(const P& p, Task& task) {
  if (p.by_terms && p.terms <= FEW_TERMS)
    for (Index row = 0; row < task.rows; row++) stream_short_columns(p, task, task.x[row], task.sums + row * p.task_columns);
  else if (p.by_terms) (task.rows == 1 ? stream_columns<1> : task.rows == 2 ? stream_columns<2> : stream_columns<W / STREAMS>)(p, task, task.sums);
  else (task.rows == 1 ? stream_terms<1> : task.rows == 2 ? stream_terms<2> : task.rows <= 4 ? stream_terms<4> : stream_terms<8>)(p, task, task.sums);
  for (Index row = 0; row < task.rows; row++)
    for (Index column = 0; column < task.columns; column += W) {
      const V sums = load_first(task.sums + row * p.task_columns + column, task.columns - column);
      finish_rows(&sums, task.to, row, 1, task.column + column, task.columns - column);
    }
}
