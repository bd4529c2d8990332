// Copies between any two layouts of seven dimensions. The last is the target's innermost, and the
// one before it is the source's if that is another. Without a source, it writes zeros.

// Register K of the three that W pixels of an image with three channels fill.
template <int K, class U> INLINE V interleave(Scalar<U>, V a, V b, V c) { return K == 0 ? a : K == 1 ? b : c; }
template <int K, int... I> INLINE V interleave(Real<T, I...> lanes, V a, V b, V c) {
  const V ab = lanes.template mix<((K * W + I) / 3 + W * ((K * W + I) % 3 == 1))...>(a, b);
  return lanes.template mix<((K * W + I) % 3 == 2 ? W + (K * W + I) / 3 : I)...>(ab, c);
}

static bool run(const P& p, const From* source, T* target) {
  const Index rows = p.sizes[5], columns = p.sizes[6];
  const Index from_row = p.source[5], from_column = p.source[6], to_row = p.target[5], to_column = p.target[6];
  const Index row_blocks = blocks(rows, p.block_rows), column_blocks = blocks(columns, p.block_columns);
  Index tasks = row_blocks * column_blocks;
  for (int d = 0; d < 5; d++) tasks *= p.sizes[d];
  share(p, tasks, [&](Index, Index task, Index&) {
    const Index c0 = task % column_blocks * p.block_columns, c1 = least(c0 + p.block_columns, columns);
    const Index r0 = task / column_blocks % row_blocks * p.block_rows, r1 = least(r0 + p.block_rows, rows);
    const From* from = source;
    T* to = target;
    task /= column_blocks * row_blocks;
    for (int d = 4; task; task /= p.sizes[d--]) {
      from += task % p.sizes[d] * p.source[d];
      to += task % p.sizes[d] * p.target[d];
    }
    // A last register that would stick out is moved back, and copies some elements twice.
    const bool in_registers = to_column == 1 && columns >= W;
    if (in_registers && (!source || from_column == 1)) {
      for (Index r = r0; r < r1; r++)
        for (Index c = c0; c < c1; c += W) {
          const Index at = least(c, columns - W);
          L::store(to + r * to_row + at, source ? L::load(from + r * from_row + at) : V{});
        }
    } else if (source && in_registers && from_row == 1 && rows >= W) {
      // The side whose lines lie far apart is streamed, since they may all share one cache set.
      const bool along_rows = from_column > to_row;
      const Index row_turns = blocks(r1 - r0, W), column_turns = blocks(c1 - c0, W);
      for (Index i = 0; i < (along_rows ? column_turns : row_turns); i++)
        for (Index j = 0; j < (along_rows ? row_turns : column_turns); j++) {
          const Index r = least(r0 + W * (along_rows ? j : i), rows - W);
          const Index c = least(c0 + W * (along_rows ? i : j), columns - W);
          copy_square(to + r * to_row + c, to_row, from + c * from_column + r, from_column);
        }
    } else if (source && columns == 3 && to_column == 1 && to_row == 3 && from_row == 1 && rows >= W) {
      for (Index next = r0; next < r1; next += W) {
        const Index r = least(next, rows - W);
        const V a = L::load(from + r), b = L::load(from + r + from_column), c = L::load(from + r + 2 * from_column);
        L::store(to + 3 * r, interleave<0>(L{}, a, b, c));
        L::store(to + 3 * r + W, interleave<1>(L{}, a, b, c));
        L::store(to + 3 * r + 2 * W, interleave<2>(L{}, a, b, c));
      }
    } else if (source && c1 - c0 < r1 - r0) {
      for (Index c = c0; c < c1; c++)
        for (Index r = r0; r < r1; r++) to[r * to_row + c * to_column] = value(from[r * from_row + c * from_column]);
    } else {
      for (Index r = r0; r < r1; r++)
        for (Index c = c0; c < c1; c++)
          to[r * to_row + c * to_column] = source ? value(from[r * from_row + c * from_column]) : T{};
    }
  });
  return true;
}
