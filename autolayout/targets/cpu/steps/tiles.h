// A batch of matrix products over arbitrary strides: C[batch, m, n] = sum over k of A * B.
// Each of the four indices stands for any number of dimensions, reached through tables of
// offsets. Blocks are packed while they are in the cache, so no operand is ever copied whole.

// These three are repeated in tiles_source.py.
constexpr Index BLOCK_ROWS = 48, MAX_DEPTH = 384, MAX_COLUMNS = 2048;
enum Side { A = 1, B = 2, C = 3 };
enum { IN_PLACE, PACKED_BY_ROW, PACKED_BY_DEPTH };

// The number of dimensions, their total size, then for each, innermost first: size and strides.
struct Group {
  const Index* data;
  Index size() const { return data[1]; }
  Group next() const { return {data + 2 + 4 * data[0]}; }

  __attribute__((noinline)) void offsets(Side side, Index start, Index count, Index* out) const {
    const Index rank = data[0], *dims = data + 2;
    Index at[64], offset = 0;
    for (Index d = 0; d < rank; start /= dims[4 * d++]) {
      at[d] = start % dims[4 * d];
      offset += at[d] * dims[4 * d + side];
    }
    for (Index i = 0; i < count; i++) {
      out[i] = offset;
      for (Index d = 0; d < rank; d++) {
        offset += dims[4 * d + side];
        if (++at[d] < dims[4 * d]) break;
        offset -= at[d] * dims[4 * d + side];
        at[d] = 0;
      }
    }
  }
};

// Marks the registers of a table whose lanes are adjacent in memory. Lanes past the end repeat
// the last offset, so that reading them is safe.
__attribute__((noinline)) static void find_runs(Index* at, Index count, Index padded, int width, bool* runs) {
  for (Index i = count; i < padded; i++) at[i] = at[count - 1];
  for (Index i = 0; i < padded; i += width) {
    bool run = true;
    for (int lane = 1; lane < width; lane++) run &= at[i + lane] == at[i] + lane;
    runs[i / width] = run;
  }
}

// As `pack`, for lines that are adjacent in memory: squares of W by W are turned in registers.
template <class L, class T, class S>
INLINE void pack_squares(T* to, Index span, const S* from, Index lines, const Index* at, Index padded) {
  constexpr int W = L::W;
  for (Index i = 0; i < padded; i += W) {
    T* out = to + i / span * span * lines + i % span;
    const Index* next = at + least(i + W, padded - W);
    for (Index first = 0; first < lines; first += W) {
      const Index l = least(first, lines - W);
      typename L::V v[W];
#pragma GCC unroll 16
      for (int j = 0; j < W; j++) {
        __builtin_prefetch(from + next[j] + l, 0, 2);
        v[j] = L::load(from + at[i + j] + l);
      }
      transpose<W / 2>(L{}, v);
#pragma GCC unroll 16
      for (int j = 0; j < W; j++) L::store(out + (l + j) * span, v[j]);
    }
  }
}

// Copies `lines` by `count` elements into panels that are `span` elements wide.
template <class L, class T, class S>
__attribute__((noinline)) static void pack(T* to, Index span, const S* from, const Index* line_at,
                                           Index lines, Index* at, Index count) {
  constexpr int W = L::W;
  constexpr Index LINES_AT_ONCE = 8;  // More may fall into one set of a cache, and evict each other.
  bool runs[MAX_COLUMNS / W];
  const Index padded = (count + span - 1) / span * span;
  find_runs(at, count, padded, W, runs);
  bool is_across = lines >= W && !runs[0];
  for (Index l = 1; l < lines && is_across; l++) is_across = line_at[l] == line_at[0] + l;
  if (is_across) return pack_squares<L>(to, span, from + line_at[0], lines, at, padded);
  for (Index first = 0; first < lines; first += LINES_AT_ONCE) {
    const Index last = least(lines, first + LINES_AT_ONCE);
    for (Index panel = 0; panel < padded; panel += span)
      for (Index i = panel; i < panel + span; i += W) {
        T* out = to + panel * lines + (i - panel);
        if (runs[i / W])
          for (Index l = first; l < last; l++) {
            __builtin_prefetch(from + line_at[least(l + LINES_AT_ONCE, lines - 1)] + at[i], 0, 2);
            L::store(out + l * span, L::load(from + line_at[l] + at[i]));
          }
        else
          for (Index l = first; l < last; l++) L::store(out + l * span, L::pick(from + line_at[l], at + i));
      }
  }
}

// Complex products run as real ones of twice the depth and twice the columns. Each line of B is
// packed twice, and this multiplies the second copy by i.
template <class T, int... I>
INLINE void turn_odd_lines(Real<T, I...> lanes, T* panels, Index span, Index count) {
  for (Index line = span; line < count; line += 2 * span)
    for (Index i = line; i < line + span; i += lanes.W) {
      auto v = lanes.load(panels + i);
      lanes.store(panels + i, decltype(v){v[I ^ 1]...} * decltype(v){(I % 2 ? T(1) : T(-1))...});
    }
}

// MR rows by all the columns of a block, NV registers of columns at a time.
template <class L, int MR, int NV, class T>
__attribute__((noinline)) static void multiply_rows(const T* const* rows, Index step, const T* panels, Index depth,
                                                    T* c, const Index* row_at, Index row_count,
                                                    const Index* column_at, const bool* runs, Index columns, bool add) {
  typedef typename L::V V;
  constexpr int W = L::W;
  for (Index n = 0; n < columns; n += NV * W) {
    V sum[MR][NV];
#pragma GCC unroll 16
    for (int i = 0; i < MR; i++) {
      __builtin_prefetch(c + row_at[i] + column_at[n], 1);
      __builtin_prefetch(c + row_at[i] + column_at[n + NV * W - 1], 1);
#pragma GCC unroll 16
      for (int j = 0; j < NV; j++) sum[i][j] = V{};
    }
    add_terms<L, false>(sum, rows, 0, step, panels + n * depth, depth);
    bool whole = row_count == MR;
    for (int j = 0; j < NV; j++) whole &= runs[n / W + j];
    if (whole) {
#pragma GCC unroll 16
      for (int i = 0; i < MR; i++)
#pragma GCC unroll 16
        for (int j = 0; j < NV; j++) {
          T* out = c + row_at[i] + column_at[n + j * W];
          L::store(out, add ? L::load(out) + sum[i][j] : sum[i][j]);
        }
      continue;
    }
    T spilled[MR][NV * W];
#pragma GCC unroll 16
    for (int i = 0; i < MR; i++)
#pragma GCC unroll 16
      for (int j = 0; j < NV; j++) L::store(spilled[i] + j * W, sum[i][j]);
    for (Index j = 0; j < least(NV * W, columns - n); j += W)
      for (Index i = 0; i < row_count; i++) {
        T* out = c + row_at[i];
        if (runs[(n + j) / W]) {
          out += column_at[n + j];
          L::store(out, add ? L::load(out) + L::load(spilled[i] + j) : L::load(spilled[i] + j));
        } else {
          for (Index lane = j; lane < least(j + W, columns - n); lane++) {
            T& element = out[column_at[n + lane]];
            element = add ? element + spilled[i][lane] : spilled[i][lane];
          }
        }
      }
  }
}

// REALS is the number of real numbers in an element.
template <class L, int MR, int NV, Index REALS, class SA, class SB, class T>
INLINE void take_tasks(const Index* p, Index thread, Index* next, const SA* all_a, const SB* all_b, T* all_c, T* all_scratch) {
  constexpr int W = L::W;
  const Index threads = p[0], parts = p[1], part_stride = p[2], task_rows = p[3], task_columns = p[4];
  const Index block_depth = p[5], reading = p[6], scratch_stride = p[7];
  const Group batch{p + 8}, ms = batch.next(), ns = ms.next(), ks = ns.next();
  const Index row_tasks = (ms.size() + task_rows - 1) / task_rows;
  const Index column_tasks = (ns.size() + task_columns - 1) / task_columns;
  const Index tasks = batch.size() * parts * row_tasks * column_tasks;
  const Index at_once = 1 + tasks / (16 * threads);
  for (Index task = 0, end = 0;; task++) {
    if (task == end) end = (task = __atomic_fetch_add(next, at_once, __ATOMIC_RELAXED)) + at_once;
    if (task >= tasks) return;
    const Index n0 = task % column_tasks * task_columns, columns = least(task_columns, ns.size() - n0);
    const Index m0 = task / column_tasks % row_tasks * task_rows, m1 = least(m0 + task_rows, ms.size());
    const Index part = task / (column_tasks * row_tasks) % parts, item = task / (column_tasks * row_tasks * parts);
    const Index terms = ks.size() / REALS, k0 = terms * part / parts * REALS, k1 = terms * (part + 1) / parts * REALS;
    Index base[4], a_rows[BLOCK_ROWS + 2 * MR], c_rows[BLOCK_ROWS], a_depth[MAX_DEPTH], b_depth[MAX_DEPTH];
    Index b_columns[MAX_COLUMNS], c_columns[MAX_COLUMNS];
    bool runs[MAX_COLUMNS / W];
    for (int side = A; side <= C; side++) batch.offsets(Side(side), item, 1, base + side);
    const SA* a = all_a + base[A];
    T* c = all_c + base[C] + part * part_stride;
    T* packed_a = all_scratch + thread * scratch_stride;
    T* packed_b = packed_a + BLOCK_ROWS * ((block_depth + W - 1) / W * W);
    ns.offsets(B, n0, columns, b_columns);
    ns.offsets(C, n0, columns, c_columns);
    const Index padded = (columns + NV * W - 1) / (NV * W) * (NV * W);
    find_runs(c_columns, columns, padded, W, runs);

    for (Index k = k0; k < k1; k += block_depth) {
      const Index depth = least(block_depth, k1 - k), row_span = (depth + W - 1) / W * W;
      ks.offsets(A, k, depth, a_depth);
      ks.offsets(B, k, depth, b_depth);
      pack<L>(packed_b, NV * W, all_b + base[B], b_depth, depth, b_columns, columns);
      if constexpr (REALS == 2) turn_odd_lines(L{}, packed_b, NV * W, padded * depth);
      for (Index m = m0; m < m1; m += BLOCK_ROWS) {
        const Index count = least(BLOCK_ROWS, m1 - m);
        const Index known = least(count + 2 * MR, m1 - m);
        ms.offsets(A, m, known, a_rows);
        ms.offsets(C, m, count, c_rows);
        for (Index i = count; i < BLOCK_ROWS; i++) c_rows[i] = c_rows[count - 1];
        Index step = 1;
        if (reading == PACKED_BY_ROW) {
          pack<L>(packed_a, row_span, a, a_rows, count, a_depth, depth);
        } else if (reading == PACKED_BY_DEPTH) {
          step = (count + W - 1) / W * W;
          pack<L>(packed_a, step, a, a_depth, depth, a_rows, count);
        } else if (depth > 1) {
          step = a_depth[1] - a_depth[0];
        }
        const bool is_scattered = reading == IN_PLACE && step == 1 && depth * sizeof(T) <= 512 && known > 1 && a_rows[1] - a_rows[0] > depth;
        for (Index i = 0; i < count; i += MR) {
          const T* rows[MR];
          for (int r = 0; r < MR; r++) {
            const Index row = least(i + r, count - 1);
            rows[r] = reading == IN_PLACE ? (const T*)(a + a_rows[row] + a_depth[0])
                                          : packed_a + row * (reading == PACKED_BY_ROW ? row_span : 1);
          }
          // The hardware does not foresee short rows that lie apart.
          for (int r = 0; is_scattered && r < MR; r++) {
            const char* ahead = (const char*)(a + a_rows[least(i + 2 * MR + r, known - 1)] + a_depth[0]);
            for (Index line = 0; line < depth * Index(sizeof(T)); line += 64) __builtin_prefetch(ahead + line, 0, 2);
          }
          multiply_rows<L, MR, NV>(rows, step, packed_b, depth, c, c_rows + i, least(MR, count - i),
                                   c_columns, runs, columns, k != k0);
        }
      }
    }
  }
}

template <class L, int MR, int NV, Index REALS, class... Pointers> INLINE void tiles(const Index* p, Pointers... pointers) {
  Index next = 0;
  auto work = [&](Index thread) { take_tasks<L, MR, NV, REALS>(p + 1, thread, &next, pointers...); };
  on_threads(p, [](Index thread, Index, void* job) { (*(decltype(work)*)job)(thread); }, &work);
}
