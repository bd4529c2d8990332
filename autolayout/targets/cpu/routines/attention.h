// softmax(Q K' * scale + mask) V. A thread packs the keys and values of a head once, and then takes
// MR queries at a time, whose scores stay in the cache. Strides are for the batch, head and row.

constexpr Index PANEL = NV * W, BLOCK = 128;

// To [panel][feature][key] and [panel][key][feature].
NOINLINE void pack_head(const P& p, const float* k, const float* v, float* keys, float* values) {
  for (Index first = 0; first < blocks(p.keys, PANEL) * PANEL; first += W) {
    float* to = keys + first / PANEL * p.depth * PANEL + first % PANEL;
    Index f = 0;
    for (; first + W <= p.keys && f + W <= p.depth; f += W) copy_square(to + f * PANEL, PANEL, k + first * p.k[2] + f, p.k[2]);
    for (; f < p.depth; f += W) {
      V square[W];
      UNROLLED for (int i = 0; i < W; i++) square[i] = first + i < p.keys ? load_first(k + (first + i) * p.k[2] + f, p.depth - f) : V{};
      if (first < p.keys) transpose<W / 2>(L{}, square);
      UNROLLED for (int i = 0; i < W; i++) if (f + i < p.depth) L::store(to + (f + i) * PANEL, square[i]);
    }
  }
  for (Index key = 0; key < p.keys; key++)
    for (Index f = 0; f < blocks(p.width, PANEL) * PANEL; f += W)
      L::store(values + (f / PANEL * p.keys + key) * PANEL + f % PANEL, load_first(v + key * p.v[2] + f, p.width - f));
}

// A block of terms at a time, as torch sums them: one long sum would drift.
NOINLINE void multiply(const float* const* rows, const float* panel, Index depth, float* to, Index step, const float* scales) {
  for (Index first = 0; first < depth; first += BLOCK) {
    V sum[MR][NV];
    UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int j = 0; j < NV; j++) sum[i][j] = V{};
    add_terms<L, false>(sum, rows, first, 1, panel + first * PANEL, least(BLOCK, depth - first));
    if (first) UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int j = 0; j < NV; j++) sum[i][j] += L::load(to + i * step + j * W);
    if (first + BLOCK >= depth) UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int j = 0; j < NV; j++) sum[i][j] *= scales[i];
    UNROLLED for (int i = 0; i < MR; i++) UNROLLED for (int j = 0; j < NV; j++) L::store(to + i * step + j * W, sum[i][j]);
  }
}

// Turns the scores of some rows into weights, and gives what normalises each row. A row sees its first `seen`
// scores, and the next one `more` more. The rest up to `count` become zeros.
NOINLINE void soften(const P& p, float* scores, Index step, const float* mask, Index rows, Index seen, Index more, Index count, float* scales) {
  const Index masking = p.masking;
  float tops[MR];
  for (Index r = 0; r < rows; r++) {
    float* row = scores + r * step;
    const Index own = least(seen + r * more, count);
    V top = all(MINUS_INFINITY);
    for (Index i = 0; i < count; i += W) {
      V score = L::load(row + i);
      if (mask) score = masked(masking, score, load_first(mask + r * p.mask[2] + i, count - i));
      if (i + W > own) score = first_or(score, own - i, MINUS_INFINITY);
      top = larger(score, top), L::store(row + i, score);
    }
    tops[r] = largest_lane(top);
  }
  for (Index r = 0; r < rows; r++) {
    float* row = scores + r * step;
    const float top = tops[r] == MINUS_INFINITY ? 0 : tops[r];
    double total = 0;
    for (Index first = 0; first < count; first += 16 * W) {
      V sums = {};
      for (Index i = first; i < least(count, first + 16 * W); i += W) {
        const V weight = scaled_weight(L::load(row + i) - top);
        sums += weight, L::store(row + i, weight);
      }
      total += L::total(sums);
    }
    scales[r] = inverse_of(masking, total);
  }
}

static bool run(const P& p, const float* q, const float* k, const float* v, const float* mask, float* out, float* scratch) {
  const Index runs = blocks(p.queries, p.block_queries), span = blocks(p.keys, PANEL) * PANEL;
  bool finite = true;
  share(p, p.batch * p.heads * runs, [&](Index thread, Index task, Index& held) {
    const Index b = task / runs / p.heads, h = task / runs % p.heads, shared = h / p.group;
    float *keys = scratch + thread * p.scratch_step, *values = keys + span * p.depth;
    float* scores = values + p.keys * blocks(p.width, PANEL) * PANEL;
    if (held != b * p.heads + shared) pack_head(p, k + b * p.k[0] + shared * p.k[1], v + b * p.v[0] + shared * p.v[1], keys, values);
    held = b * p.heads + shared;
    V zero = {};
    for (Index first = task % runs * p.block_queries; first < least(p.queries, (task % runs + 1) * p.block_queries); first += MR) {
      const Index rows = least(MR, p.queries - first), count = p.is_causal ? least(p.keys, first + rows) : p.keys;
      const float* left[MR];
      float scales[MR], made[MR * PANEL];
      for (Index i = 0; i < MR; i++) left[i] = q + b * p.q[0] + h * p.q[1] + (first + least(i, rows - 1)) * p.q[2], scales[i] = p.scale;
      for (Index key = 0; key < count; key += PANEL) multiply(left, keys + key * p.depth, p.depth, scores + key, span, scales);
      const float* own = mask ? mask + b * p.mask[0] + h * p.mask[1] + first * p.mask[2] : 0;
      soften(p, scores, span, own, rows, p.is_causal ? first + 1 : count, p.is_causal, count, scales);
      for (Index i = 0; i < MR; i++) left[i] = scores + least(i, rows - 1) * span;
      for (Index f = 0; f < p.width; f += PANEL) {
        multiply(left, values + f * p.keys, count, made, PANEL, scales);
        for (Index i = 0; i < rows; i++)
          for (Index j = 0; j < least(PANEL, p.width - f); j += W) {
            const V result = L::load(made + i * PANEL + j);
            zero += result * 0.f;
            store_first(out + ((b * p.queries + first + i) * p.heads + h) * p.width + f + j, result, p.width - f - j);
          }
      }
    }
    // Under a causal mask, torch may or may not multiply a later value by zero.
    for (Index i = 0; p.is_causal && i < p.keys * blocks(p.width, PANEL) * PANEL; i += W) zero += L::load(values + i) * 0.f;
    if (!is_finite(zero)) __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
  });
  return finite;
}
