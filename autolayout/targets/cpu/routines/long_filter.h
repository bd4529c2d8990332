// A convolution with long rows of taps and few channels, vectorised along the pixels of a line.
// The input has its zeros already, and R * W more after each line. The weights are dense.

constexpr int R = W == 16 ? 16 : 8, Q = 4;  // R is repeated in long_filter.py.
constexpr Index RUN = 128;  // Terms that are added in float32.

// Taps that lie W apart read the same registers, one further each. So Q of them share their loads.
INLINE void add_taps(V (&sum)[R], const float* x, const float* taps) {
  for (Index phase = 0; phase < W; phase++) {
    V tap[Q];
    UNROLLED for (int q = 0; q < Q; q++) tap[q] = L::splat(taps + phase + q * W);
    _Pragma("GCC unroll 32") for (int at = 0; at < R + Q - 1; at++) {
      V v = L::load(x + phase + at * W);
#ifdef __AVX2__
      asm("" : "+v"(v));  // Else each product would load it again.
#endif
      UNROLLED for (int q = 0; q < Q; q++) if (q <= at && at - q < R) sum[at - q] += tap[q] * v;
    }
  }
}

NOINLINE void convolve(const P& p, const float* x, const float* taps, float bias, float* out, Index pixels) {
  V sum[R] = {};
  LongSum total[R];
  Index terms = 0;
  auto carry = [&]() __attribute__((always_inline)) {
    UNROLLED for (int i = 0; i < R; i++) total[i] += sum[i], sum[i] = V{};
    terms = 0;
  };
  for (Index line = 0; line < p.channels * p.taps[0] * p.taps[1]; line++, taps += p.taps[2]) {
    const float* from = x + line / p.taps[1] / p.taps[0] * p.x_strides[1] + line / p.taps[1] % p.taps[0] * p.tap_steps[0] + line % p.taps[1] * p.tap_steps[1];
    for (Index k = 0; k < p.taps[2];) {
      if (k + Q * W <= p.taps[2]) {
        add_taps(sum, from + k, taps + k);
        k += Q * W, terms += Q * W;
      } else {
        for (; k < p.taps[2]; k++, terms++) UNROLLED for (int i = 0; i < R; i++) sum[i] += L::splat(taps + k) * L::load(from + k + i * W);
      }
      if (terms >= RUN) carry();
    }
  }
  carry();
  for (int i = 0; i * W < pixels; i++) store_first(out + i * W, total[i].rounded() + bias, pixels - i * W);
}

static bool run(const P& p, const float* x, const float* weights, const float* bias, float* out) {
  const Index each = p.channels * p.taps[0] * p.taps[1] * p.taps[2], width = p.sizes[2], pieces = blocks(width, R * W);
  V zeros = {};  // Torch's kernels differ in whether they multiply the padding.
  for (Index i = 0; i < p.columns * each; i += W) zeros += load_first(weights + i, p.columns * each - i) * 0.f;
  if (!is_finite(zeros)) return false;
  share(p, p.images * p.columns * p.sizes[0] * p.sizes[1] * pieces, [&](Index, Index task, Index&) {
    const Index line = task / pieces, first = task % pieces * R * W, plane = line / p.sizes[1] / p.sizes[0], column = plane % p.columns;
    const float* from = x + plane / p.columns * p.x_strides[0] + column / p.group_columns * p.channels * p.x_strides[1];
    from += line / p.sizes[1] % p.sizes[0] * p.x_strides[2] + line % p.sizes[1] * p.x_strides[3] + first;
    convolve(p, from, weights + column * each, bias ? bias[column] : 0, out + line * width + first, least(R * W, width - first));
  });
  return true;
}
