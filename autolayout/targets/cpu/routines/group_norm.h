// Group norm with the channels last. A task has one image and some whole groups, side by side in R registers
// at a time. It declines a variance that is not usual.

constexpr Index RUN = 32, MAX_CHANNELS = 1024;  // So many terms are added as floats. The limit is as in group_norm.py.
constexpr int R = 4, SAMPLES = 8;

// For each of a task's channels, the sums over all pixels of the differences from `centres` and of their squares.
NOINLINE void add_up(const P& p, const float* x, Index channels, const float* centres, LongSum* sums, LongSum* squares) {
  for (Index c = 0; c < blocks(channels, R * W) * R; c++) sums[c] = squares[c] = LongSum{};
  for (Index start = 0; start < p.pixels; start += RUN)
    for (Index c = 0; c < channels; c += R * W) {
      V centre[R], sum[R] = {}, square[R] = {};
      UNROLLED for (int r = 0; r < R; r++) centre[r] = load_first(centres + c + r * W, channels - c - r * W);
      for (Index i = start; i < least(p.pixels, start + RUN); i++)
        UNROLLED for (int r = 0; r < R; r++) {
          const V v = load_first(x + i * p.channels + c + r * W, channels - c - r * W) - centre[r];
          sum[r] += v, square[r] += v * v;
        }
      UNROLLED for (int r = 0; r < R; r++) sums[c / W + r] += sum[r], squares[c / W + r] += square[r];
    }
}

static bool run(const P& p, const float* all_x, const float* weight, const float* bias, float* all_out) {
  const Index runs = blocks(p.channels, p.block_channels), each = p.group_channels;
  bool is_usual = true;
  share(p, p.images * runs, [&](Index, Index task, Index&) {
    const Index first = task % runs * p.block_channels, channels = least(p.block_channels, p.channels - first);
    const Index start = task / runs * p.pixels * p.channels + first;
    const float* x = all_x + start;
    float means[MAX_CHANNELS], scales[MAX_CHANNELS];
    LongSum sums[MAX_CHANNELS / W], squares[MAX_CHANNELS / W];
    for (Index group = 0; group < channels; group += each) {
      const float sample = x[group];
      float others = 0;
      for (Index i = 1; i < SAMPLES; i++) others += x[p.pixels * i / SAMPLES * p.channels + group + each * i / SAMPLES] - sample;
      for (Index c = group; c < group + each; c++) means[c] = sample + others / SAMPLES;
    }
    // The squares lose digits if they are taken around a point far from the mean. Then they are taken again.
    for (int turn = 0, is_far = true; is_far && turn < 2; turn++) {
      add_up(p, x, channels, means, sums, squares), is_far = false;
      for (Index group = 0; group < channels; group += each) {
        double sum = 0, square = 0;
        for (Index c = group; c < group + each; c++) sum += sums[c / W].sum[c % W], square += squares[c / W].sum[c % W];
        const double shift = sum / (each * p.pixels), variance = square / (each * p.pixels) - shift * shift + p.eps;
        is_far |= !(shift * shift <= 4 * variance);
        const float scale = 1e-30 < variance && variance < 1e30 ? inverse_root(all(variance))[0] : 0;
        for (Index c = group; c < group + each; c++) means[c] += shift, scales[c] = scale;
      }
    }
    for (Index c = 0; c < channels; c++) {
      if (scales[c] == 0) __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
      if (weight) scales[c] *= weight[first + c];
    }
    for (Index i = 0; i < p.pixels; i++)
      for (Index c = 0; c < channels; c += W) {
        const Index count = channels - c, at = i * p.channels + c;
        const V v = (load_first(x + at, count) - load_first(means + c, count)) * load_first(scales + c, count);
        store_first(all_out + start + at, bias ? v + load_first(bias + first + c, count) : v, count);
      }
  });
  return is_usual;
}
