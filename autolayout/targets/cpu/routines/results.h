// From the sums of a product to its result: the affine part, the residual and the clamp.

// Where a block of rows goes.
struct Results {
  float* const* out;  // A pointer to each row.
  const float* const* residual;
  Affine affine;
  bool is_gated, clamps;
  float low, high;
};

// For a table that `point_to_rows` has filled.
INLINE Results results_in(const P& p, const float* const* table, bool has_residual, Affine affine) {
  return {(float* const*)table, has_residual ? table + p.block_rows : 0, affine, bool(p.is_gated), bool(p.clamps), float(p.low), float(p.high)};
}

// Asks early for the cache line of some rows that holds a column.
INLINE void prefetch_results(const Results& to, Index row, Index rows, Index column) {
  for (Index i = row; i < row + rows; i++) {
    __builtin_prefetch(to.out[i] + column, 1);
    if (to.residual) __builtin_prefetch(to.residual[i] + column);
  }
}

// Of a tile of R rows by N registers.
#define EACH_SUM UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < N; j++)

template <int R, int N> INLINE void store_tile(const V (&sum)[R][N], float* const* out, Index column) {
  UNROLLED for (int i = 0; i < R; i++) {
    float* to = out[i] + column;
    UNROLLED for (int j = 0; j < N; j++) L::store(to + j * W, sum[i][j]);
  }
}

// For a whole tile in registers. It is still to be stored.
template <int R, int N> INLINE void finish_tile(V (&sum)[R][N], const Results& to, Index row, Index column) {
  const auto [bias, scale, shift] = to.affine;
  if (bias) EACH_SUM sum[i][j] += L::load(bias + column + j * W);
  EACH_SUM sum[i][j] = in_range(sum[i][j]);
  if (scale) EACH_SUM sum[i][j] = in_range(sum[i][j] * L::load(scale + column + j * W) + L::load(shift + column + j * W));
  if (to.is_gated) EACH_SUM sum[i][j] = in_range(sum[i][j] * L::load(to.residual[row + i] + column + j * W));
  else if (to.residual) EACH_SUM sum[i][j] = in_range(sum[i][j] + L::load(to.residual[row + i] + column + j * W));
  if (to.clamps) EACH_SUM sum[i][j] = clamp(sum[i][j], all(to.low), all(to.high));
}

// For a register of each of some rows, which may stick out of the result after `count` columns. It stores them.
NOINLINE void finish_rows(const V* sums, const Results& to, Index row, Index rows, Index column, Index count) {
  const auto adjusted = to.affine.at(column, count);
  const V low = all(to.clamps ? to.low : -__builtin_inff()), high = all(to.clamps ? to.high : __builtin_inff());
  const float* const* residual = to.residual;
  float* const* out = to.out;
  for (Index i = row; i < row + rows; i++) {
    V v = adjusted(*sums++);
    if (residual) {
      const V other = load_first(residual[i] + column, count);
      v = in_range(to.is_gated ? v * other : v + other);
    }
    store_first(out[i] + column, clamp(v, low, high), count);
  }
}
