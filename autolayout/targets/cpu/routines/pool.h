// Maximum or mean over windows, vectorised across the channels, of which there are at least W.
// A task is a line of the result, for a block of channels.

constexpr Index BLOCK = 16;  // So many terms are summed as floats, and those sums as doubles.
enum Kind { LARGEST, MEAN, LONG_MEAN };

// A mean divides by `count`: times the inverse, the mean of ones need not be one.
template <int KIND, int R> INLINE void pool(const P& p, const float* x, const Index* from, const Index* to, Index count, float* out) {
  V found[R];
  LongSum sums[KIND == LONG_MEAN ? R : 1];
  Index terms = 0;
  UNROLLED for (int r = 0; r < R; r++) found[r] = all(KIND == LARGEST ? -__builtin_inff() : 0);
  for (Index z = from[0]; z < to[0]; z += p.dilation[0])
    for (Index y = from[1]; y < to[1]; y += p.dilation[1])
      for (Index w = from[2]; w < to[2]; w += p.dilation[2]) {
        UNROLLED for (int r = 0; r < R; r++) {
          const V v = L::load(x + z * p.x_strides[1] + y * p.x_strides[2] + w * p.x_strides[3] + r * W);
          if (KIND == LARGEST) found[r] = (v > found[r]) | (v != v) ? v : found[r];
          else found[r] += v;
        }
        if constexpr (KIND == LONG_MEAN)
          if (++terms % BLOCK == 0) UNROLLED for (int r = 0; r < R; r++) sums[r] += found[r], found[r] = V{};
      }
  if constexpr (KIND == LONG_MEAN) UNROLLED for (int r = 0; r < R; r++) sums[r] += found[r], found[r] = sums[r].rounded();
  UNROLLED for (int r = 0; r < R; r++) L::store(out + r * W, KIND == LARGEST ? found[r] : found[r] / float(count));
}

template <int KIND> NOINLINE void pool_line(const P& p, Index line, Index first, Index last, const float* x, float* out) {
  Index at[4] = {line / p.pixels[2] / p.pixels[1], line / p.pixels[2] % p.pixels[1], line % p.pixels[2], 0};
  x += at[0] * p.x_strides[0];
  for (out += line * p.pixels[3] * p.channels; at[3] < p.pixels[3]; at[3]++, out += p.channels) {
    Index from[3], to[3], count = 1;
    for (int d = 0; d < 3; d++) {
      from[d] = at[d + 1] * p.stride[d] - p.padding[d];
      to[d] = least(from[d] + (p.taps[d] - 1) * p.dilation[d] + 1, p.x_sizes[d]);
      while (from[d] < 0) from[d] += p.dilation[d];
      count *= p.counts_padding ? p.taps[d] : to[d] - from[d];
    }
    Index c = first;
    for (; c + 4 * W <= last; c += 4 * W) pool<KIND, 4>(p, x + c, from, to, count, out + c);
    for (; c < last; c += W) pool<KIND, 1>(p, x + least(c, p.channels - W), from, to, count, out + least(c, p.channels - W));
  }
}

static bool run(const P& p, const float* x, float* out) {
  const Index runs = blocks(p.channels, p.block_channels);
  const auto take = p.largest ? pool_line<LARGEST> : p.taps[0] * p.taps[1] * p.taps[2] <= BLOCK ? pool_line<MEAN> : pool_line<LONG_MEAN>;
  share(p, p.pixels[0] * p.pixels[1] * p.pixels[2] * runs, [&](Index, Index task, Index&) {
    const Index first = task % runs * p.block_channels;
    take(p, task / runs, first, least(first + p.block_channels, p.channels), x, out);
  });
  return true;
}
