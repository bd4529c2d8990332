// Attention of a few queries, as in a step of generation. Keys and values are read once, where they lie and in their
// own dtype, for all the heads that share them. A task has one such group and a part of the keys.
//
// For each row of queries it keeps the largest score so far, the sum of the weights and the weighted sum of the
// values. When a block of keys has a larger score, both sums are scaled down. The parts are joined in the same way.

constexpr Index BLOCK = 64, N = 4;  // Keys, and registers of a row, at a time.
constexpr int R = 3;                // Rows at a time.

struct Row { float top, total, rest[14], sums[]; };  // Its size is in few_queries.py.

INLINE Row* row_at(const P& p, float* scratch, Index task, Index row) { return (Row*)(scratch + (task * p.group * p.queries + row) * p.row_step); }

// e^x, for the difference of two largest scores.
INLINE float shrinking(float top, float new_top) { return top == MINUS_INFINITY ? 0 : scaled_weight(all(top - new_top))[0] * 0x1p-64f; }

template <bool IS_WHOLE, class U> INLINE V load_part(const U* from, Index count) { return IS_WHOLE ? L::load(from) : load_first(from, count); }

// The products of C rows with a block of keys. Those beyond `count` repeat the last one. The values are fetched meanwhile.
template <int C, bool IS_WHOLE> NOINLINE void score(const P& p, const float* const* q, const From* keys, Index count, float (*scores)[BLOCK], const From* ahead) {
  const Index depth = p.depth, step = p.k[2];
  for (Index first = 0; first < count; first += W) {
    V sums[C][W];
    for (int j = 0; j < W; j += 4) {
      const From* key[4];
      V sum[C][4] = {};
      UNROLLED for (int i = 0; i < 4; i++) key[i] = keys + least(first + j + i, count - 1) * step;
      if (ahead) UNROLLED for (int i = 0; i < 4; i++)
        for (Index f = 0; f < p.width; f += 64 / sizeof(From)) __builtin_prefetch(ahead + (first + j + i) * p.v[2] + f);
      for (Index f = 0; f < depth; f += W)
        UNROLLED for (int i = 0; i < 4; i++) {
          const V k = load_part<IS_WHOLE>(key[i] + f, depth - f);
          UNROLLED for (int r = 0; r < C; r++) sum[r][i] += load_part<IS_WHOLE>(q[r] + f, depth - f) * k;
        }
      UNROLLED for (int r = 0; r < C; r++) UNROLLED for (int i = 0; i < 4; i++) sums[r][j + i] = sum[r][i];
    }
    for (int r = 0; r < C; r++) {
      V own[W];
      UNROLLED for (int j = 0; j < W; j++) own[j] = sums[r][j];
      L::store(scores[r] + first, totals(own) * float(p.scale));
    }
  }
}

// Turns a block of scores into weights. Returns the factor for the row's earlier sums.
NOINLINE float soften(const P& p, Row& row, float* scores, const float* mask, Index count) {
  V tops = all(row.top), sum = {};
  for (Index i = 0; i < count; i += W) {
    const V score = L::load(scores + i), own = first_or(mask ? masked(p.masking, score, load_first(mask + i, count - i)) : score, count - i, MINUS_INFINITY);
    tops = larger(own, tops), L::store(scores + i, own);
  }
  const float top = largest_lane(tops), factor = top == row.top ? 1 : shrinking(row.top, top);
  for (Index i = 0; i < count; i += W) {
    const V weight = scaled_weight(L::load(scores + i) - (top == MINUS_INFINITY ? 0 : top));
    sum += weight, L::store(scores + i, weight);
  }
  row.top = top, row.total = row.total * factor + L::total(sum);
  return factor;
}

// Adds a block of values to N registers of C rows. The next keys are fetched meanwhile.
template <int C, bool IS_WHOLE>
NOINLINE void weigh(const P& p, Row* const* rows, const float* factors, float (*weights)[BLOCK], const From* values, Index count, Index first, const From* ahead) {
  const Index width = p.width - first;
  V sum[C][N] = {};
  for (Index key = 0; key < count; key++) {
    if (ahead) for (Index f = 0; f < p.depth; f += 64 / sizeof(From)) __builtin_prefetch(ahead + key * p.k[2] + f);
    UNROLLED for (int j = 0; j < N; j++) {
      const V v = load_part<IS_WHOLE>(values + key * p.v[2] + first + j * W, width - j * W);
      UNROLLED for (int r = 0; r < C; r++) sum[r][j] += L::splat(weights[r] + key) * v;
    }
  }
  UNROLLED for (int r = 0; r < C; r++) UNROLLED for (int j = 0; j < N; j++) {
    float* to = rows[r]->sums + first + j * W;
    L::store(to, L::load(to) * factors[r] + sum[r][j]);
  }
}

// Writes the result of a group from its parts. False if it is not finite.
NOINLINE bool join(const P& p, float* scratch, Index group, float* out) {
  const Index b = group / p.shared, heads = p.shared * p.group;
  V zero = {};
  for (Index r = 0; r < p.group * p.queries; r++) {
    Row& all_parts = *row_at(p, scratch, group * p.parts, r);
    for (Index part = 1; part < p.parts; part++) {
      const Row& own = *row_at(p, scratch, group * p.parts + part, r);
      const float top = own.top > all_parts.top ? own.top : all_parts.top, a = shrinking(all_parts.top, top), c = shrinking(own.top, top);
      all_parts.top = top, all_parts.total = all_parts.total * a + own.total * c;
      for (Index f = 0; f < p.width; f += W) L::store(all_parts.sums + f, L::load(all_parts.sums + f) * a + L::load(own.sums + f) * c);
    }
    float* to = out + ((b * p.queries + r % p.queries) * heads + group % p.shared * p.group + r / p.queries) * p.width;
    const float inverse = inverse_of(p.masking, all_parts.total);
    for (Index f = 0; f < p.width; f += W) {
      const V result = L::load(all_parts.sums + f) * inverse;
      zero += result * 0.f, store_first(to + f, result, p.width - f);
    }
  }
  return is_finite(zero);
}

static bool run(const P& p, const float* q, const From* all_k, const From* all_v, const float* mask, float* out, float* scratch) {
  const Index all_rows = p.group * p.queries, groups = p.batch * p.shared;
  bool finite = true;
  share(p, groups * p.parts, [&](Index, Index task, Index&) {
    const Index group = task / p.parts, b = group / p.shared, shared = group % p.shared, part = task % p.parts;
    const From *k = all_k + b * p.k[0] + shared * p.k[1], *v = all_v + b * p.v[0] + shared * p.v[1];
    for (Index r = 0; r < all_rows; r++) {
      Row* row = row_at(p, scratch, task, r);
      for (Index i = 0; i < p.row_step; i += W) L::store((float*)row + i, V{});
      row->top = MINUS_INFINITY;
    }
    for (Index first = p.keys * part / p.parts, end = p.keys * (part + 1) / p.parts; first < end; first += BLOCK)
      for (Index row = 0; row < all_rows; row += R) {
        const Index count = least(BLOCK, end - first), some = least(R, all_rows - row);
        auto offset = [&](const Index* strides, Index r) { return b * strides[0] + (shared * p.group + r / p.queries) * strides[1] + r % p.queries * strides[2]; };
        const float* queries[R];
        Row* rows[R];
        alignas(64) float scores[R][BLOCK];
        float factors[R];
        for (Index r = 0; r < some; r++) queries[r] = q + offset(p.q, row + r), rows[r] = row_at(p, scratch, task, row + r);
#define FOR_ROWS(function, is_whole) \
  (is_whole ? some == 1 ? function<1, true> : some == 2 ? function<2, true> : function<R, true> : some == 1 ? function<1, false> : some == 2 ? function<2, false> : function<R, false>)
        FOR_ROWS(score, p.depth % W == 0)(p, queries, k + first * p.k[2], count, scores, row ? 0 : v + first * p.v[2]);
        for (Index r = 0; r < some; r++) factors[r] = soften(p, *rows[r], scores[r], mask ? mask + offset(p.mask, row + r) + first : 0, count);
        for (Index f = 0; f < p.width; f += N * W)
          FOR_ROWS(weigh, f + N * W <= p.width)(p, rows, factors, scores, v + first * p.v[2], count, f, row || f ? 0 : k + (first + count) * p.k[2]);
      }
    if (p.parts == 1 && !join(p, scratch, group, out)) __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
  });
  for (Index group = 0; p.parts > 1 && group < groups; group++) finite &= join(p, scratch, group, out);
  return finite;
}
