// A contraction whose every loop is a table of offsets, so one kernel serves any number of labels.
// A register holds neighbours of the output C, and a tile is MR rows by NR columns of registers.

enum Reading { ABSENT, SPLAT, LOAD, PERMUTE, PICK };  // How an input fills a register.
struct Offsets { Index a, b, c; };

// The parameters, as indexed_source.py lays them out.
template <int W> struct Tables {
  Index pool, threads, blocks, rows, columns, terms;
  Index short_from, missing;  // From this block on, so many terms are left out.
  Index a_lanes[W], b_lanes[W];
  Offsets entries[];
};

template <class L, Reading HOW, class S> INLINE typename L::V read(const S* p, const Index* at) {
  if constexpr (HOW == SPLAT) return L::splat(p);
  if constexpr (HOW == LOAD) return L::load(p);
  if constexpr (HOW == PICK) return L::pick(p, at);
  if constexpr (HOW == PERMUTE) return L::permute(L::load(p), L::lanes(at));
}

// Zeros to add to. Adding to a negative one changes no number, not even the sign of a zero.
template <class V> INLINE void clear(V& sum, bool negative) { sum = negative ? -V{} : V{}; }
template <class V> INLINE void clear(Pair<V>& sum, bool negative) { clear(sum.re, negative), clear(sum.im, negative); }

// With BATCHED, the rows move through both inputs.
template <class L, Reading A, Reading B, int MR, int NR, bool BATCHED, class SA, class SB, class T>
INLINE void take_blocks(const Tables<L::W>& p, Index begin, Index end, const SA* a, const SB* b, T* c) {
  typedef typename L::V V;
  constexpr Index RUN = B == ABSENT ? 16 : 128;  // As in nests.py.
  V zero;
  clear(zero, p.terms == 1);
  const Offsets *rows = p.entries + p.blocks, *columns = rows + p.rows, *terms = columns + p.columns;
  for (const Offsets* block = p.entries + begin; block != p.entries + end; block++)
    for (const Offsets* row = rows; row != columns; row += MR)
      for (const Offsets* column = columns; column != terms; column += NR) {
        V sum[MR][NR];
        const SA* left[MR];
        const SB* right[BATCHED ? MR : NR];
#pragma GCC unroll 16
        for (int i = 0; i < MR; i++) {
          left[i] = a + block->a + row[i].a;
          if constexpr (BATCHED) right[i] = b + block->b + row[i].b + column->b;
#pragma GCC unroll 16
          for (int j = 0; j < NR; j++) sum[i][j] = zero;
        }
#pragma GCC unroll 16
        for (int j = 0; j < NR * !BATCHED; j++) right[j] = b + block->b + column[j].b;
        const Offsets *term = terms, *last_term = terms + p.terms - (block < p.entries + p.short_from ? 0 : p.missing);
        Cascade<V, MR * NR> cascade;
      next_run:
        const Offsets* stop = term + least(last_term - term, RUN);
        do {
          V y[NR];
          if constexpr (B != ABSENT && !BATCHED)
#pragma GCC unroll 16
            for (int j = 0; j < NR; j++) y[j] = read<L, B>(right[j] + term->b, p.b_lanes);
#pragma GCC unroll 16
          for (int i = 0; i < MR; i++) {
            const V x = read<L, A>(left[i] + term->a, p.a_lanes);
            if constexpr (BATCHED) y[0] = read<L, B>(right[i] + term->b, p.b_lanes);
            if constexpr (B == ABSENT) sum[i][0] = p.terms == 1 ? x : V(sum[i][0] + x);
#pragma GCC unroll 16
            for (int j = 0; j < NR * (B != ABSENT); j++) add_product(sum[i][j], x, y[j]);
          }
        } while (++term != stop);
        if (__builtin_expect(p.terms > RUN, false)) {
          if (term != last_term) {
            cascade.add((V*)sum);
#pragma GCC unroll 48
            for (int n = 0; n < MR * NR; n++) sum[n / NR][n % NR] = V{};
            goto next_run;
          }
          cascade.add_to((V*)sum);
        }
#pragma GCC unroll 16
        for (int i = 0; i < MR; i++) {
          T* out = c + block->c + row[i].c;
#pragma GCC unroll 16
          for (int j = 0; j < NR; j++) L::store(out + column[j].c, sum[i][j]);
        }
      }
}

template <class L, Reading A, Reading B, int MR, int NR, bool BATCHED, class SA, class SB, class T>
INLINE bool indexed(const Index* parameters, void** at) {
  struct Job { const Tables<L::W>& p; void** at; } job{*(const Tables<L::W>*)parameters, at};
  on_threads(parameters, [](Index first, Index last, void* given) {
    const auto [p, at] = *(Job*)given;
    const Index begin = p.blocks * first / p.threads, end = p.blocks * last / p.threads;
    take_blocks<L, A, B, MR, NR, BATCHED>(p, begin, end, (const SA*)at[0], (const SB*)at[1], (T*)at[2]);
  }, &job);
  return true;
}
