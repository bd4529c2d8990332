// Arg-reductions and scans along the middle of [outer][axis][inner], vectorised across `inner`,
// which has at least W elements. Ties and NaNs are resolved as torch does.

enum Kind { EXTREME, RUNNING_EXTREME, RUNNING_SUM };  // As in across.py.
constexpr Index STRIP = 2048;                         // Repeated there.
typedef decltype(V{} < V{}) Mask;
typedef VectorOf<Index, W>::type Indices;
typedef VectorOf<double, W>::type Doubles;

INLINE void store_indices(Index* to, Mask at) {
  const Indices wide = __builtin_convertvector(at, Indices);
  __builtin_memcpy(to, &wide, sizeof wide);
}

template <int KIND, bool LARGEST>
NOINLINE void scan(const P& p, const T* x, T* values, Index* indices, Index first, Index count) {
  V best[STRIP / W];
  Mask where[STRIP / W];
  Doubles sums[KIND == RUNNING_SUM ? STRIP / W : 1];  // Torch sums floats as doubles.
  const Index registers = blocks(count, W), last = p.inner - W, axis = p.axis, inner = p.inner;
  Mask here = {};
  for (Index row = 0; row < axis; row++, here += 1) {
    const bool stores = KIND != EXTREME || row == axis - 1;
    const Index to = KIND == EXTREME ? 0 : row * inner;
    for (Index i = 0; i < registers; i++) {
      const Index at = least(first + i * W, last);
      const V v = L::load(x + row * inner + at);
      if constexpr (KIND == RUNNING_SUM) {
        sums[i] = (row ? sums[i] : Doubles{}) + __builtin_convertvector(v, Doubles);
        L::store(values + to + at, __builtin_convertvector(sums[i], V));
      } else {
        V old = row ? best[i] : v;
        Mask takes;
        if constexpr (KIND == EXTREME) takes = (LARGEST ? v > old : v < old) | ((v != v) & (old == old));
        else takes = (LARGEST ? v >= old : v <= old) | (v != v);
        best[i] = takes ? v : old, where[i] = row ? (takes ? here : where[i]) : Mask{};
        if (stores && values) L::store(values + to + at, best[i]);
        if (stores) store_indices(indices + to + at, where[i]);
      }
    }
  }
}

static bool run(const P& p, const T* x, T* values, Index* indices) {
  const Index strips = blocks(p.inner, p.strip), written = p.inner * (p.kind == EXTREME ? 1 : p.axis);
  const auto take = p.kind == RUNNING_SUM ? scan<RUNNING_SUM, true>
                    : p.kind == EXTREME   ? (p.largest ? scan<EXTREME, true> : scan<EXTREME, false>)
                                          : (p.largest ? scan<RUNNING_EXTREME, true> : scan<RUNNING_EXTREME, false>);
  share(p, p.outer * strips, [&](Index, Index task, Index&) {
    const Index item = task / strips, first = task % strips * p.strip;
    take(p, x + item * p.axis * p.inner, values ? values + item * written : 0, indices + item * written, first,
         least(p.strip, p.inner - first));
  });
  return true;
}
