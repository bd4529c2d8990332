// Copies between any two layouts, block by block. A block's columns are the target's innermost
// dimension, and its rows the source's if that is another. Without a source, it writes zeros.

constexpr int LOOPS = 10;  // Over the blocks, the innermost first. As in copy.py.

struct Block { const From* from; To* to; Index r0, r1, c0, c1; };

// Register K of the three that W pixels of an image with three channels fill.
template <int K, class U> INLINE V interleave(Scalar<U>, V a, V b, V c) { return K == 0 ? a : K == 1 ? b : c; }
template <int K, int... I> INLINE V interleave(Real<T, I...> lanes, V a, V b, V c) {
  const V ab = lanes.template mix<((K * W + I) / 3 + W * ((K * W + I) % 3 == 1))...>(a, b);
  return lanes.template mix<((K * W + I) % 3 == 2 ? W + (K * W + I) / 3 : I)...>(ab, c);
}

static void to_three_channels(const P& p, Block b) {
  for (Index next = b.r0; next < b.r1; next += W) {
    const Index r = least(next, p.sizes[0] - W);
    const V x = L::load(b.from + r), y = L::load(b.from + r + p.source[1]), z = L::load(b.from + r + 2 * p.source[1]);
    L::store(b.to + 3 * r, interleave<0>(L{}, x, y, z));
    L::store(b.to + 3 * r + W, interleave<1>(L{}, x, y, z));
    L::store(b.to + 3 * r + 2 * W, interleave<2>(L{}, x, y, z));
  }
}

// In these two, a last register that would stick out is moved back, and copies some elements twice.
template <class Lanes> static void in_squares(const P& p, Block b) {
  constexpr Index w = Lanes::W;
  const Index from_column = p.source[1], to_row = p.target[0], rows = p.sizes[0], columns = p.sizes[1];
  // The side whose lines lie far apart is streamed, since they may all share one cache set.
  const bool along_rows = from_column > to_row;
  const Index row_turns = blocks(b.r1 - b.r0, w), column_turns = blocks(b.c1 - b.c0, w);
  for (Index i = 0; i < (along_rows ? column_turns : row_turns); i++)
    for (Index j = 0; j < (along_rows ? row_turns : column_turns); j++) {
      const Index r = least(b.r0 + w * (along_rows ? j : i), rows - w);
      const Index c = least(b.c0 + w * (along_rows ? i : j), columns - w);
      copy_square<Lanes>(b.to + r * to_row + c, to_row, b.from + c * from_column + r, from_column);
    }
}

template <class Lanes> static void in_lines(const P& p, Block b) {
  constexpr Index w = Lanes::W;
  const Index from_row = p.source[0], from_column = p.source[1], to_row = p.target[0];
  const Index to_column = w > 1 ? 1 : p.target[1], last = least(b.c1, p.sizes[1] - w);
  auto each = [&](auto read) {
    for (Index r = b.r0; r < b.r1; r++) {
      To* to = b.to + r * to_row;
      for (Index c = b.c0; c < last; c += w) Lanes::store(to + c * to_column, read(r * from_row, c));
      if (last < b.c1) Lanes::store(to + last * to_column, read(r * from_row, last));
    }
  };
  if (!b.from) each([](Index, Index) { return typename Lanes::V{}; });
  else if (from_column == 1) each([&](Index row, Index c) { return Lanes::load(b.from + row + c); });
  else each([&](Index row, Index c) { return Lanes::gather(b.from + row + c * from_column, from_column); });
}

// Picks the widest registers that the rows and the columns fill.
typedef void (*Way)(const P&, Block);
template <class U> static Way way_for(Scalar<U>, const P& p, bool in_square) {
  return in_square ? nullptr : in_lines<Scalar<U>>;
}
template <class U, int... I> static Way way_for(Real<U, I...> lanes, const P& p, bool in_square) {
  if (p.target[1] == 1 && p.sizes[1] >= lanes.W && (!in_square || p.sizes[0] >= lanes.W))
    return in_square ? in_squares<Real<U, I...>> : in_lines<Real<U, I...>>;
  if constexpr (sizeof...(I) == 16) return way_for(Real<U, 0, 1, 2, 3, 4, 5, 6, 7>{}, p, in_square);
  else if constexpr (sizeof...(I) == 8) return way_for(Real<U, 0, 1, 2, 3>{}, p, in_square);
  else return way_for(Scalar<U>{}, p, in_square);
}

static bool run(const P& p, const From* source, To* target) {
  const bool transposes = source && p.source[0] == 1 && p.source[1] != 1;
  Way way = transposes ? way_for(L{}, p, true) : nullptr;
  if (transposes && p.sizes[0] >= W && p.sizes[1] == 3 && p.target[0] == 3 && p.target[1] == 1) way = to_three_channels;
  if (!way) way = way_for(L{}, p, false);
  share(p, blocks(p.all_blocks, p.task_blocks), [&](Index, Index task, Index&) {
    const Index first = task * p.task_blocks, end = least(first + p.task_blocks, p.all_blocks);
    Index at[LOOPS] = {}, from = 0, to = 0;
    for (Index d = 0, rest = first; rest; rest /= p.turns[d++]) {
      at[d] = rest % p.turns[d];
      from += at[d] * p.source_steps[d], to += at[d] * p.target_steps[d];
    }
    for (Index block = first; block < end; block++) {
      const Index r = at[p.loops[0]] * p.block[0], c = at[p.loops[1]] * p.block[1];
      way(p, {source ? source + from : nullptr, target + to, r, least(r + p.block[0], p.sizes[0]), c, least(c + p.block[1], p.sizes[1])});
      for (int d = 0; d < LOOPS; d++) {
        from += p.source_steps[d], to += p.target_steps[d];
        if (++at[d] < p.turns[d]) break;
        from -= at[d] * p.source_steps[d], to -= at[d] * p.target_steps[d], at[d] = 0;
      }
    }
  });
  return true;
}
