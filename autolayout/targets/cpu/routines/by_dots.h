// For a few rows, and weights in which each column's terms are adjacent, as in `Linear`.
//
// A register holds four adjacent terms of each of W / 4 rows of the input. It is multiplied by the same
// four terms of one column, repeated across the register. So the weights need no packing, and only the
// four lanes of each row must be added up at the end. With W = 8, for the rows a and b and the column w:
//
//   a0 a1 a2 a3 b0 b1 b2 b3   times   w0 w1 w2 w3 w0 w1 w2 w3

constexpr int QUADS = W / 4;           // Groups of four lanes in a register.
constexpr int STRIP = W > 8 ? 8 : 4;   // Columns at a time, for three registers of rows.
constexpr int TILE = 3;                // As in in_place_blocks.py.

// Treats QUADS registers as a square of quads, and transposes it.
template <int S = QUADS / 2, int... I> INLINE void transpose_quads(Real<T, I...> lanes, V* v) {
  if constexpr (S > 0) {
    UNROLLED for (int r = 0; r < QUADS; r++) {
      if (r & S) continue;
      const V low = v[r], high = v[r + S];
      v[r] = L::mix<(I & 4 * S ? W + I - 4 * S : I)...>(low, high);
      v[r + S] = L::mix<(I & 4 * S ? W + I : I + 4 * S)...>(low, high);
    }
    transpose_quads<S / 2>(lanes, v);
  }
}

// In each quad: a0 + a1, a2 + a3, b0 + b1, b2 + b3.
template <int... I> INLINE V add_pairs(Real<T, I...>, V a, V b) {
  return L::mix<(I / 4 * 4 + I % 2 * 2 + I % 4 / 2 * W)...>(a, b) + L::mix<(I / 4 * 4 + I % 2 * 2 + I % 4 / 2 * W + 1)...>(a, b);
}

template <class U, int... I> INLINE V repeated(Real<T, I...>, const U* from) {
  if constexpr (W == 4) return L::load(from);
#ifdef __AVX2__
  typename Real<T, I...>::V v;
  if constexpr (W > 4 && sizeof v <= X86_BYTES) {
    if constexpr (sizeof v == 64) asm("vbroadcastf32x4 %1, %0" : "=v"(v) : "m"(*(const U(*)[4])from));
    else asm("vbroadcastf128 %1, %0" : "=x"(v) : "m"(*(const U(*)[4])from));
    return v;
  }
#endif
  return V{value(from[I % 4])...};
}

// The columns whose weights come from memory while a tile is summed.
struct NextStrip { const From* first; Index step, columns; };

// Each of the R registers of rows gets STRIP / 4 registers of sums, whose quads are four columns.
template <int R, class U>
NOINLINE void add_dots(const V* x, const U* const* columns, Index depth, V* sums, bool is_first, NextStrip ahead) {
  V sum[R][STRIP];
  const U* from[STRIP];
  UNROLLED for (int j = 0; j < STRIP; j++) from[j] = columns[j];
  UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < STRIP; j++) sum[i][j] = V{};
  for (Index k = 0; k < depth; k += W) {
    asm("" : "+r"(k));  // Else the compiler keeps a counter for each step, and runs out of registers.
    if (k * sizeof(From) % 64 == 0) prefetch_runs((const char*)(ahead.first + k), ahead.step * sizeof(From), ahead.columns);
    UNROLLED for (int g = 0; g < W; g += 4, x += TILE) {
      V left[R];
      UNROLLED for (int i = 0; i < R; i++) left[i] = x[i];
      UNROLLED for (int j = 0; j < STRIP; j++) {
        const V right = repeated(L{}, from[j] + k + g);
        UNROLLED for (int i = 0; i < R; i++) add_in_place(sum[i][j], left[i], right);
      }
    }
  }
  UNROLLED for (int i = 0; i < R; i++) UNROLLED for (int j = 0; j < STRIP; j += 4) {
    const V* s = sum[i] + j;
    const V four = add_pairs(L{}, add_pairs(L{}, s[0], s[1]), add_pairs(L{}, s[2], s[3]));
    V& total = sums[i * QUADS + j / 4];
    total = is_first ? four : total + four;
  }
}

// To [tile][term / 4][register]. Terms beyond the last are zeros, and rows beyond the last repeat it.
NOINLINE void pack_rows(const Task& task, Index first, Index depth, V* packed) {
  const Index steps = blocks(depth, W) * QUADS;
  for (Index r = 0; r * QUADS < task.rows; r++) {
    const float* from[QUADS];
    UNROLLED for (int i = 0; i < QUADS; i++) from[i] = task.x[least(r * QUADS + i, task.rows - 1)] + first;
    V* to = packed + r / TILE * TILE * steps + r % TILE;
    for (Index k = 0; k < depth; k += W, to += QUADS * TILE) {
      V v[QUADS];
      UNROLLED for (int i = 0; i < QUADS; i++) v[i] = load_first(from[i] + k, depth - k);
      transpose_quads(L{}, v);
      UNROLLED for (int i = 0; i < QUADS; i++) to[i * TILE] = v[i];
    }
  }
}

INLINE void finish_dots(const Task& task, const V* sums, Index row, Index rows, Index column) {
  V totals[TILE * QUADS];
  for (Index r = 0; r < rows; r += QUADS) {
    UNROLLED for (int i = 0; i < QUADS; i++) totals[r + i] = sums[r + i];
    transpose_quads(L{}, totals + r);
  }
  finish_rows(totals, task.to, row, rows, task.column + column, task.columns - column);
}

// A block of terms for all rows and a strip of columns. The sums are [register of rows][quad of columns].
template <class U>
INLINE void add_strip(const P& p, Task& task, const V* x, const U* const* columns, Index column, Index first, Index depth, NextStrip ahead) {
  constexpr Index ROWS = TILE * QUADS;
  const bool is_last = first + depth == p.terms, ends_register = (column + STRIP) % W == 0;
  const Index tiles = blocks(task.rows, ROWS), share_ahead = blocks(STRIP, tiles), padded = blocks(depth, W) * W;
  const Index kept = first || !is_last ? column / W : 0;  // Sums that are finished at once all take the same place.
  V* sums = (V*)task.sums + kept * tiles * TILE * QUADS;
  for (Index row = 0; row < task.rows; row += ROWS, x += padded / 4 * TILE, sums += TILE * QUADS) {
    const Index rows = least(ROWS, task.rows - row), now = least(share_ahead, ahead.columns);
    if (is_last && ends_register) prefetch_results(task.to, row, rows, task.column + column / W * W);
    const auto take = rows <= QUADS ? add_dots<1, U> : rows <= 2 * QUADS ? add_dots<2, U> : add_dots<3, U>;
    take(x, columns, padded, sums + column % W / 4, !first, {ahead.first, ahead.step, now});
    ahead.first += now * ahead.step, ahead.columns -= now;
    if (is_last && ends_register) finish_dots(task, sums, row, rows, column / W * W);
  }
}

// The last few terms are a block of their own. It is copied, since a whole register may not be there to read.
static void by_dots(const P& p, Task& task) {
  constexpr bool WIDENS = W > 4 && sizeof(From) < sizeof(T);  // Once for all rows, into the first-level cache.
  const Index whole = p.terms / W * W, rows = blocks(task.rows, TILE * QUADS) * TILE * QUADS;
  const Index end = blocks(task.columns, W) * W;  // Columns beyond the last repeat it.
  float* widened = task.room;
  for (Index first = 0, depth; first < p.terms; first += depth) {
    depth = first < whole ? least(p.block_terms, whole - first) : p.terms - whole;
    V* x = (V*)(widened + STRIP * (p.block_terms + W) + (p.keeps_rows ? first * rows : 0));
    if (task.has_new_rows || !p.keeps_rows) pack_rows(task, first, depth, x);
    for (Index column = 0; column < end; column += STRIP) {
      const From* columns[STRIP];
      alignas(64) From rest[STRIP][W];
      for (Index j = 0; j < STRIP; j++) {
        columns[j] = task.weights + least(column + j, task.columns - 1) * task.step + first;
        if (depth >= W) continue;
        if constexpr (sizeof(From) == sizeof(T)) L::store(rest[j], load_first(columns[j], depth));
        else for (Index k = 0; k < W; k++) rest[j][k] = k < depth ? columns[j][k] : From{};
        columns[j] = rest[j];
      }
      // After the task's last strip comes its next block, and after that most likely the next task.
      const bool turns = column + STRIP == end;
      const Index next = !turns ? (column + STRIP) * task.step + first : first + depth < whole ? first + depth : task.columns * task.step;
      const NextStrip ahead = {task.weights + next, task.step, STRIP};
      if constexpr (WIDENS) {
        const float* wide[STRIP];
        for (Index j = 0; j < STRIP; j++) {
          float* to = widened + j * (p.block_terms + W);
          const From* from = columns[j];
          _Pragma("GCC unroll 4") for (Index k = 0; k < depth; k += W) L::store(to + k, L::load(from + k));
          wide[j] = to;
        }
        add_strip(p, task, x, wide, column, first, depth, ahead);
      } else {
        add_strip(p, task, x, columns, column, first, depth, ahead);
      }
    }
  }
}
