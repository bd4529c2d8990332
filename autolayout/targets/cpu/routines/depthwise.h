// A convolution with a group for each channel, vectorised across the channels, of which there are
// at least W. The weights are [tap][channel]. A task is a line of the output, of which R pixels are
// summed at a time.

constexpr Index MAX_TAPS = 512;  // Repeated in depthwise.py.
constexpr int R = 8;

// The lines of the input that a line of the output reads, each with its first weight.
struct Lines { Index count; const float *x[MAX_TAPS], *weights[MAX_TAPS]; };

// Adds the taps of one line. The first is at the pixel `first`, which may lie in the padding.
// With K taps and the stride S, each pixel is loaded once for all its taps. K is 0 for any others.
template <int K, int S> INLINE void add_line(const P& p, V (&sum)[R], const float* x, const float* weights, Index first, unsigned inside) {
  const Index step = p.x_strides[3];
  if constexpr (K > 0) {
    V weight[K];
    UNROLLED for (int k = 0; k < K; k++) weight[k] = L::load(weights + k * p.channels);
    x += first * step;
    _Pragma("GCC unroll 32") for (int at = 0; at < (R - 1) * S + K; at++, x += step) {
      asm("" : "+r"(x));  // Else the compiler keeps each offset, and runs out of registers.
      if (!__builtin_expect(inside >> at & 1, 1)) continue;
      const V v = L::load(x);
      UNROLLED for (int k = 0; k < K; k++)
        if (at >= k && (at - k) % S == 0 && (at - k) / S < R) sum[(at - k) / S] += weight[k] * v;
    }
  } else {
    for (Index k = 0; k < p.taps[2]; k++, first += p.dilation[2]) {
      const V weight = L::load(weights + k * p.channels);
      UNROLLED for (int i = 0; i < R; i++) {
        const Index at = first + i * p.stride[2];
        if ((unsigned long long)at < p.x_sizes[2]) sum[i] += weight * L::load(x + at * step);
      }
    }
  }
}

template <int K, int S, bool IS_WHOLE = false>
NOINLINE void convolve(const P& p, const Lines& lines, Index pixel, Index pixels, const Affine& affine, const float* residual, float* out) {
  const Index channels = p.channels, first = pixel * p.stride[2] - p.padding[2], out_step = p.out_strides[3];
  auto below = [](Index count) { return (1u << least(most(count, 0), 31)) - 1; };
  const unsigned inside = IS_WHOLE ? ~0u : below(least(p.x_sizes[2] - first, (pixels - 1) * S + K)) & ~below(-first);
  if constexpr (IS_WHOLE) pixels = R;
  else if constexpr (K == 3)  // With so few taps, the branches count.
    if (pixels == R && inside == below((R - 1) * S + K)) return convolve<K, S, true>(p, lines, pixel, pixels, affine, residual, out);
  const V low = all(p.clamps ? p.low : -__builtin_inff()), high = all(p.clamps ? p.high : __builtin_inff());
  for (Index next = 0; next < channels; next += W) {
    const Index c = least(next, channels - W);
    V sum[R];
    UNROLLED for (int i = 0; i < R; i++) sum[i] = affine.bias ? L::load(affine.bias + c) : V{};
    for (Index line = 0; line < lines.count; line++) add_line<K, S>(p, sum, lines.x[line] + c, lines.weights[line] + c, first, inside);
    UNROLLED for (int i = 0; i < R; i++) sum[i] = in_range(sum[i]);
    if (affine.scale) UNROLLED for (int i = 0; i < R; i++) sum[i] = in_range(sum[i] * L::load(affine.scale + c) + L::load(affine.shift + c));
    if (residual) UNROLLED for (int i = 0; i < R; i++) sum[i] = in_range(sum[i] + L::load(residual + least(i, pixels - 1) * p.residual_strides[3] + c));
    UNROLLED for (int i = 0; i < R; i++) if (i < pixels) L::store(out + i * out_step + c, clamp(sum[i], low, high));
  }
}

static bool run(const P& p, const float* x, const float* weights, const float* bias, const float* scale,
                const float* shift, const float* residual, float* out) {
  // Torch multiplies the padding too, which makes a NaN of a weight that is not finite.
  V zeros[4] = {};
  for (Index i = 0, count = p.taps[0] * p.taps[1] * p.taps[2] * p.channels; i < count; i += 4 * W)
    UNROLLED for (int j = 0; j < 4; j++) zeros[j] += L::load(weights + least(i + j * W, count - W)) * 0.f;
  if (!is_finite(zeros[0] + zeros[1] + zeros[2] + zeros[3])) return false;
  const Affine affine = {bias, scale, shift};
  auto take = convolve<0, 0>;
  if (p.dilation[2] == 1 && p.stride[2] == 1) take = p.taps[2] == 3 ? convolve<3, 1> : p.taps[2] == 5 ? convolve<5, 1> : p.taps[2] == 7 ? convolve<7, 1> : take;
  if (p.dilation[2] == 1 && p.stride[2] == 2) take = p.taps[2] == 3 ? convolve<3, 2> : p.taps[2] == 5 ? convolve<5, 2> : take;
  bool is_usual = true;
  const Index width = p.pixels[3], pieces = blocks(width, p.block_pixels);
  share(p, p.pixels[0] * p.pixels[1] * p.pixels[2] * pieces, [&](Index, Index task, Index&) {
    const Index line = task / pieces, start = task % pieces * p.block_pixels, end = least(start + p.block_pixels, width);
    const Index at[3] = {line / p.pixels[2] / p.pixels[1], line / p.pixels[2] % p.pixels[1], line % p.pixels[2]};
    Lines lines;
    lines.count = 0;
    for (Index i = 0, z = at[1] * p.stride[0] - p.padding[0]; p.taps[2] && i < p.taps[0]; i++, z += p.dilation[0])
      for (Index j = 0, y = at[2] * p.stride[1] - p.padding[1]; j < p.taps[1]; j++, y += p.dilation[1])
        if (0 <= z && z < p.x_sizes[0] && 0 <= y && y < p.x_sizes[1]) {
          lines.x[lines.count] = x + at[0] * p.x_strides[0] + z * p.x_strides[1] + y * p.x_strides[2];
          lines.weights[lines.count++] = weights + (i * p.taps[1] + j) * p.taps[2] * p.channels;
        }
    float* to = out;
    const float* added = residual;
    for (int d = 0; d < 3; d++) to += at[d] * p.out_strides[d], added += residual ? at[d] * p.residual_strides[d] : 0;
    for (Index i = start; i < end; i += R)
      take(p, lines, i, least(R, end - i), affine, residual ? added + i * p.residual_strides[3] : 0, to + i * p.out_strides[3]);
    const Index run = p.out_strides[3] == p.channels ? end - start : 1;
    for (Index i = start; p.activation != CLAMP && i < end; i += run)
      if (!activate(p.activation, p.low, to + i * p.out_strides[3], run * p.channels)) __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
  });
  return is_usual;
}
