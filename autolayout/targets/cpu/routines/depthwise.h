// A convolution with a group for each channel, vectorised across the channels, of which there are
// at least W. The weights are [tap][channel]. A task is a line of the output.

constexpr Index MAX_TAPS = 512;  // Repeated in depthwise.py.

// For R neighbours in a line, and C registers of channels at a time. The first has tap t at `x + taps[t]`.
template <int R, int C = 8 / R>
NOINLINE void convolve(const P& p, const float* x, const Index* taps, Index count, const float* weights,
                       const Affine& affine, const float* residual, float* out, Index first) {
#define EACH UNROLLED for (int j = 0; j < C; j++) UNROLLED for (int i = 0; i < R; i++)
  const Index channels = p.channels, step = p.stride[2] * p.x_strides[3], out_step = p.out_strides[3];
  const V low = all(p.clamps ? p.low : -__builtin_inff()), high = all(p.clamps ? p.high : __builtin_inff());
  for (; C == 1 ? first < channels : first + C * W <= channels; first += C * W) {
    const Index c = least(first, channels - W);
    V sum[C][R];
    EACH sum[j][i] = affine.bias ? L::load(affine.bias + c + j * W) : V{};
    for (Index t = 0; t < count; t++) {
      const float *weight = weights + taps[MAX_TAPS + t] + c, *from = x + taps[t] + c;
      EACH sum[j][i] += L::load(weight + j * W) * L::load(from + i * step + j * W);
    }
    EACH sum[j][i] = in_range(sum[j][i]);
    if (affine.scale) EACH sum[j][i] = in_range(sum[j][i] * L::load(affine.scale + c + j * W) + L::load(affine.shift + c + j * W));
    if (residual) EACH sum[j][i] = in_range(sum[j][i] + L::load(residual + i * p.residual_strides[3] + c + j * W));
    EACH L::store(out + i * out_step + c + j * W, clamp(sum[j][i], low, high));
  }
  if constexpr (C > 1)
    if (first < channels) convolve<R, C / 2>(p, x, taps, count, weights, affine, residual, out, first);
}

// Lists the taps of a pixel that are not in the padding, and MAX_TAPS further on their weights.
NOINLINE Index list_taps(const P& p, const Index* at, Index* taps) {
  Index count = 0, weight = 0;
  for (Index i = 0, z = at[1] * p.stride[0] - p.padding[0]; i < p.taps[0]; i++, z += p.dilation[0])
    for (Index j = 0, y = at[2] * p.stride[1] - p.padding[1]; j < p.taps[1]; j++, y += p.dilation[1])
      for (Index k = 0, w = at[3] * p.stride[2] - p.padding[2]; k < p.taps[2]; k++, w += p.dilation[2], weight += p.channels)
        if (0 <= z && z < p.x_sizes[0] && 0 <= y && y < p.x_sizes[1] && 0 <= w && w < p.x_sizes[2])
          taps[count] = z * p.x_strides[1] + y * p.x_strides[2] + w * p.x_strides[3], taps[MAX_TAPS + count++] = weight;
  return count;
}

static bool run(const P& p, const float* x, const float* weights, const float* bias, const float* scale,
                const float* shift, const float* residual, float* out) {
  // Torch multiplies the padding too, which makes a NaN of a weight that is not finite.
  V zero = {};
  for (Index i = 0, count = p.taps[0] * p.taps[1] * p.taps[2] * p.channels; i < count; i += W)
    zero += L::load(weights + least(i, count - W)) * 0.f;
  if (!is_finite(zero)) return false;
  const Affine affine = {bias, scale, shift};
  bool is_usual = true;
  const Index width = p.pixels[3], pieces = blocks(width, p.block_pixels), reach = (p.taps[2] - 1) * p.dilation[2] - p.padding[2];
  share(p, p.pixels[0] * p.pixels[1] * p.pixels[2] * pieces, [&](Index, Index task, Index&) {
    const Index line = task / pieces, start = task % pieces * p.block_pixels, end = least(start + p.block_pixels, width);
    Index at[4] = {line / p.pixels[2] / p.pixels[1], line / p.pixels[2] % p.pixels[1], line % p.pixels[2], start};
    Index taps[2 * MAX_TAPS];
    float* to = out;
    const float* added = residual;
    for (int d = 0; d < 3; d++) to += at[d] * p.out_strides[d], added += residual ? at[d] * p.residual_strides[d] : 0;
    while (at[3] < end) {
      // The pixels whose taps all lie within the line share one list.
      const Index first = at[3], count = list_taps(p, at, taps);
      const bool is_inner = first * p.stride[2] >= p.padding[2] && first * p.stride[2] + reach < p.x_sizes[2];
      const Index last = is_inner ? least(end, (p.x_sizes[2] - 1 - reach) / p.stride[2] + 1) : first + 1;
      auto take = [&](auto pixels, Index length) {
        pixels(p, x + at[0] * p.x_strides[0] + (at[3] - first) * p.stride[2] * p.x_strides[3], taps, count, weights, affine,
               residual ? added + at[3] * p.residual_strides[3] : 0, to + at[3] * p.out_strides[3], 0);
        at[3] += length;
      };
      while (at[3] + 8 <= last) take(convolve<8>, 8);
      if (at[3] + 4 <= last) take(convolve<4>, 4);
      if (at[3] + 2 <= last) take(convolve<2>, 2);
      if (at[3] < last) take(convolve<1>, 1);
    }
    for (Index i = start; p.activation != CLAMP && i < end; i++)
      if (!activate(p.activation, p.low, to + i * p.out_strides[3], p.channels)) __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
  });
  return is_usual;
}
