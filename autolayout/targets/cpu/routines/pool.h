// Maximum or mean over windows, vectorised across the channels, of which there are at least W.
// A task is some lines of the result, for a block of channels.

constexpr Index BLOCK = 16;  // So many terms are summed as floats, and those sums as doubles.
enum Kind { LARGEST, MEAN, LONG_MEAN };

// R registers, which lie `step` apart in the input and `out_step` in the result.
// A mean divides by `count`: times the inverse, the mean of ones need not be one.
template <int KIND, int R>
INLINE void pool(const P& p, const float* x, Index step, const Index* from, const Index* to, Index count, float* out, Index out_step) {
  V found[R];
  LongSum sums[KIND == LONG_MEAN ? R : 1];
  Index terms = 0;
  UNROLLED for (int r = 0; r < R; r++) found[r] = all(KIND == LARGEST ? -__builtin_inff() : 0);
  for (Index z = from[0]; z < to[0]; z += p.dilation[0])
    for (Index y = from[1]; y < to[1]; y += p.dilation[1])
      for (Index w = from[2]; w < to[2]; w += p.dilation[2]) {
        UNROLLED for (int r = 0; r < R; r++) {
          const V v = L::load(x + z * p.x_strides[1] + y * p.x_strides[2] + w * p.x_strides[3] + r * step);
          if (KIND == LARGEST) found[r] = v != v ? v : larger(v, found[r]);
          else found[r] += v;
        }
        if constexpr (KIND == LONG_MEAN)
          if (++terms % BLOCK == 0) UNROLLED for (int r = 0; r < R; r++) sums[r] += found[r], found[r] = V{};
      }
  if constexpr (KIND == LONG_MEAN) UNROLLED for (int r = 0; r < R; r++) sums[r] += found[r], found[r] = sums[r].rounded();
  UNROLLED for (int r = 0; r < R; r++) L::store(out + r * out_step, KIND == LARGEST ? found[r] : found[r] / float(count));
}

template <int KIND> NOINLINE void pool_line(const P& p, Index line, Index first, Index last, const float* x, float* out) {
  Index from[3], to[3];
  auto place = [&](int d, Index at) {  // Returns the taps that count along this axis.
    from[d] = at * p.stride[d] - p.padding[d];
    to[d] = least(from[d] + (p.taps[d] - 1) * p.dilation[d] + 1, p.x_sizes[d]);
    while (from[d] < 0) from[d] += p.dilation[d];
    return p.counts_padding ? p.taps[d] : to[d] - from[d];
  };
  const Index area = place(0, line / p.pixels[2] % p.pixels[1]) * place(1, line % p.pixels[2]);
  const Index channels = p.channels, width = p.pixels[3], reach = (p.taps[2] - 1) * p.dilation[2];
  x += line / p.pixels[2] / p.pixels[1] * p.x_strides[0], out += line * width * channels;
  for (Index at = 0, pixels; at < width; at += pixels, out += pixels * channels) {
    // Four neighbours whose windows lie within the line share the loops. Else four registers of channels do.
    const Index count = area * place(2, at), start = at * p.stride[2] - p.padding[2];
    pixels = at + 4 <= width && start >= 0 && start + 3 * p.stride[2] + reach < p.x_sizes[2] ? 4 : 1;
    Index c = first;
    for (; pixels == 1 && c + 4 * W <= last; c += 4 * W) pool<KIND, 4>(p, x + c, W, from, to, count, out + c, W);
    for (; c < last; c += W) {
      const Index own = least(c, channels - W);
      if (pixels == 1) pool<KIND, 1>(p, x + own, 0, from, to, count, out + own, 0);
      else pool<KIND, 4>(p, x + own, p.stride[2] * p.x_strides[3], from, to, count, out + own, channels);
    }
  }
}

static bool run(const P& p, const float* x, float* out) {
  const Index runs = blocks(p.channels, p.block_channels), lines = p.pixels[0] * p.pixels[1] * p.pixels[2];
  const Index each = blocks(256 * W, p.pixels[3] * p.channels * p.taps[0] * p.taps[1] * p.taps[2]);
  const auto take = p.largest ? pool_line<LARGEST> : p.taps[0] * p.taps[1] * p.taps[2] <= BLOCK ? pool_line<MEAN> : pool_line<LONG_MEAN>;
  share(p, blocks(lines, each) * runs, [&](Index, Index task, Index&) {
    const Index first = task % runs * p.block_channels;
    for (Index line = task / runs * each; line < least(lines, (task / runs + 1) * each); line++)
      take(p, line, first, least(first + p.block_channels, p.channels), x, out);
  });
  return true;
}
