// softmax(Q K' * scale + mask) V. A thread packs the keys and values of a head once, and then takes
// MR queries at a time, whose scores stay in the cache. Strides are for the batch, head and row.

// A mask is added, except that a FILLED one replaces the scores where it is not zero.
enum Masking { AS_IN_SDPA, ADDED, FILLED, ADDED_IN_HALF };  // As in layers/transformers.py.
constexpr Index PANEL = NV * W, BLOCK = 128;
constexpr float MINUS_INFINITY = -__builtin_inff();

// To [panel][feature][key] and [panel][key][feature].
NOINLINE void pack_head(const P& p, const float* k, const float* v, float* keys, float* values) {
  for (Index first = 0; first < blocks(p.keys, PANEL) * PANEL; first += W) {
    float* to = keys + first / PANEL * p.depth * PANEL + first % PANEL;
    Index f = 0;
    for (; first + W <= p.keys && f + W <= p.depth; f += W) copy_square(to + f * PANEL, PANEL, k + first * p.k[2] + f, p.k[2]);
    for (; f < p.depth; f++)
      for (Index i = 0; i < W; i++) to[f * PANEL + i] = first + i < p.keys ? k[(first + i) * p.k[2] + f] : 0;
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

// Turns the first `seen` scores into weights, and the rest up to `count` into zeros. Returns what
// normalises them. A row of minus infinities gives zeros in SDPA, and else NaNs.
// The weights are 2^64 times too large. So even the least that torch keeps makes no slow subnormal product.
NOINLINE float soften(Index masking, float* row, const float* mask, Index seen, Index count) {
  for (Index i = 0; mask && i < seen; i += W) {
    const V score = L::load(row + i), given = load_first(mask + i, seen - i);
    const V sum = masking == ADDED_IN_HALF ? in_half_range(score + given) : score + given;
    L::store(row + i, masking != FILLED ? sum : given != 0.f ? given : score);
  }
  for (Index i = seen; i < blocks(count, W) * W; i++) row[i] = MINUS_INFINITY;
  V tops = all(MINUS_INFINITY);
  for (Index i = 0; i < count; i += W) tops = larger(L::load(row + i), tops);
  float top = largest_lane(tops);
  if (top == MINUS_INFINITY) top = 0;
  double total = 0;
  for (Index first = 0; first < count; first += 16 * W) {
    V sums = {};
    for (Index i = first; i < least(count, first + 16 * W); i += W) {
      const V x = L::load(row + i) - top, weight = x < -104.f ? V{} : exponential<64>(larger(all(-105.f), x));
      sums += weight, L::store(row + i, weight);
    }
    total += L::total(sums);
  }
  return total == 0 && masking == AS_IN_SDPA ? 0 : 1 / float(total);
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
      for (Index i = 0; i < rows; i++) {
        const float* own = mask ? mask + b * p.mask[0] + h * p.mask[1] + (first + i) * p.mask[2] : 0;
        scales[i] = soften(p.masking, scores + i * span, own, p.is_causal ? least(count, first + i + 1) : count, count);
      }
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
