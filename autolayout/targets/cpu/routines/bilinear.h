// Bilinear interpolation, vectorised across the channels. A task is a line of the result.
// It declines if a result is not finite: torch may give a pixel a weight of zero where we skip it.

struct Neighbours { Index first, second; float share; };  // The share is the second's.

INLINE Neighbours neighbours(const P& p, int axis, Index at) {
  const float scale = p.scales[axis], exact = p.aligns_corners ? scale * at : scale * (at + 0.5f) - 0.5f;
  const Index last = p.x_sizes[axis] - 1, first = least(exact, last);
  const float share = exact - first;
  return {first, least(first + 1, last), share < 0 ? 0 : share > 1 ? 1 : share};
}

NOINLINE bool interpolate_line(const P& p, Index line, const float* x, float* out) {
  const Neighbours y = neighbours(p, 0, line % p.pixels[1]);
  x += line / p.pixels[1] * p.x_strides[0];
  const float *above = x + y.first * p.x_strides[1], *below = x + y.second * p.x_strides[1];
  out += line * p.pixels[2] * p.out_step;
  V poison = {};
  for (Index at = 0; at < p.pixels[2]; at++, out += p.out_step) {
    const Neighbours w = neighbours(p, 1, at);
    const Index left = w.first * p.x_strides[2], right = w.second * p.x_strides[2], channels = p.channels;
    const V weights[4] = {all((1 - y.share) * (1 - w.share)), all((1 - y.share) * w.share), all(y.share * (1 - w.share)), all(y.share * w.share)};
    V seen = {};
    for (Index start = 0; start < channels; start += W) {
      const Index c = least(start, channels - W);
      const V v = L::load(above + left + c) * weights[0] + L::load(above + right + c) * weights[1] +
                  L::load(below + left + c) * weights[2] + L::load(below + right + c) * weights[3];
      L::store(out + c, v);
      seen += v;
    }
    poison += seen - seen;
  }
  for (Index i = 0; i < W; i++)
    if (poison[i] != 0) return false;
  return true;
}

static bool run(const P& p, const float* x, float* out) {
  bool is_finite = true;
  share(p, p.pixels[0] * p.pixels[1], [&](Index, Index line, Index&) {
    if (!interpolate_line(p, line, x, out)) __atomic_store_n(&is_finite, false, __ATOMIC_RELAXED);
  });
  return is_finite;
}
