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
  constexpr Index ROWS = KIND == EXTREME ? 4 : 1;  // A short axis then stays in registers.
  for (Index top = 0; top < axis; top += ROWS) {
    const Index bottom = least(top + ROWS, axis);
    for (Index i = 0; i < registers; i++) {
      const Index at = least(first + i * W, last);
      if constexpr (KIND == RUNNING_SUM) {
        Doubles sum = top ? sums[i] : Doubles{};
        for (Index row = top; row < bottom; row++) {
          sum += __builtin_convertvector(L::load(x + row * inner + at), Doubles);
          L::store(values + row * inner + at, __builtin_convertvector(sum, V));
        }
        sums[i] = sum;
      } else {
        V old = top ? best[i] : L::load(x + at);
        Mask place = top ? where[i] : Mask{}, here = Mask{} + int(top);
        for (Index row = top; row < bottom; row++, here += 1) {
          const V v = L::load(x + row * inner + at);
          Mask takes;
          if constexpr (KIND == EXTREME) takes = (LARGEST ? v > old : v < old) | ((v != v) & (old == old));
          else takes = (LARGEST ? v >= old : v <= old) | (v != v);
          old = takes ? v : old, place = takes ? here : place;
          if (KIND != EXTREME) L::store(values + row * inner + at, old), store_indices(indices + row * inner + at, place);
        }
        if (bottom < axis) {
          best[i] = old, where[i] = place;
        } else if (KIND == EXTREME) {
          if (values) L::store(values + at, old);
          store_indices(indices + at, place);
        }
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
