// Decides which tiles Winograd's algorithm may take.
//
// The transforms mix all pixels of a patch and all taps of a filter, and rely on most of that to cancel.
// So each output is rounded as if it had the largest terms of its tile. That does no harm where its own terms
// are about as large. Each output's window holds one of the squares of 2 by 2 that make up the inside of the
// patch, so it is enough to measure those, by their energy: the sum of squares, times each channel's gain.
// A tile is even if each square
//   - has at least 1 / FAINT_SQUARE of its share of the patch's energy, and
//   - has more channels with 1 / FAINT_CHANNEL of their share than any column has weak filters, by a margin.
// The second keeps a few large channels, which some column may not read, from hiding the others.
// The edge of a region of zeros, an outlier, and a value that is not finite all make a tile uneven.

constexpr int SQUARES = M * M / 4;
constexpr float FAINT_SQUARE = 32, FAINT_CHANNEL = 128;
// Sums of squares start from NO_ENERGY, so that none is subnormal. Below LEAST_ENERGY they say little.
constexpr float NO_ENERGY = 1e-36f, LEAST_ENERGY = 1e-28f, MOST_ENERGY = 1e37f;

NOINLINE bool is_all_zeros(const P& p, Tile tile, const float* x, const float* zeros) {
  for (Index k = 0; k < p.planes; k++) {
    const float* patch[N][N];
    point_to_patch(p, tile, plane_of(p, tile, k), x, zeros, patch);
    V sum = {};
    for (Index i = 0; i < N * N; i++)
      for (Index c = 0; c < p.channels; c += W) sum += magnitude(L::load(patch[i / N][i % N] + least(c, p.channels - W)));
    if (L::total(sum) != 0) return false;
  }
  return true;
}

// Transforms a tile's patch in all planes, and says whether it is even. Element (i, j) goes to
// `to + (i N + j) step`. `energies` has room for SQUARES floats for each plane and channel, in whole registers.
NOINLINE bool transform_if_even(const P& p, Tile tile, const float* x, const float* zeros, const float* gains,
                                float* to, Index step, float* energies) {
  const Index channels = p.channels, depth = p.planes * channels;
  V whole = all(NO_ENERGY), lanes;
  UNROLLED for (int i = 0; i < W; i++) lanes[i] = i;
  float* end = energies;
  for (Index k = 0; k < p.planes; k++) {
    const float* patch[N][N];
    point_to_patch(p, tile, plane_of(p, tile, k), x, zeros, patch);
    for (Index next = 0; next < channels; next += W, end += SQUARES * W) {
      const Index c = least(next, channels - W);
      V sums[SQUARES + 1];  // The last is for the rim.
      UNROLLED for (int s = 0; s <= SQUARES; s++) sums[s] = all(NO_ENERGY);
      auto read = [&](int i, int j) __attribute__((always_inline)) {
        const V v = L::load(patch[i][j] + c);
        sums[i % (N - 1) && j % (N - 1) ? (i - 1) / 2 * 2 + (j - 1) / 2 : SQUARES] += v * v;
        return v;
      };
      transform<OfInput>(read, [&](int i, int j, V v) { L::store(to + (i * N + j) * step + k * channels + c, v); });
      // The last register may overlap the one before, whose channels must not count twice.
      const V gain = lanes < float(next - c) ? V{} : L::load(gains + k * channels + c);
      UNROLLED for (int s = 0; s < SQUARES; s++) {
        const V energy = sums[s] * gain + NO_ENERGY;
        L::store(end + s * W, energy), whole += energy;
      }
      whole += sums[SQUARES] * gain;
    }
  }
  const float share = L::total(whole) * (4.f / (N * N)), strong = share / (FAINT_CHANNEL * depth);
  if (!(LEAST_ENERGY * depth < share && share < MOST_ENERGY)) return is_all_zeros(p, tile, x, zeros);
  const float needed = gains[depth] + least(4, depth / 4) + depth / 64;
  for (int s = 0; s < SQUARES; s++) {
    if (tile.row + s / 2 * 2 >= p.pixels[2] || tile.column + s % 2 * 2 >= p.pixels[3]) continue;
    V sum = {}, count = {};
    for (const float* at = energies + s * W; at < end; at += SQUARES * W)
      sum += L::load(at), count += L::load(at) > strong ? all(1.f) : V{};
    if (L::total(sum) * FAINT_SQUARE < share || L::total(count) < needed) return false;
  }
  return true;
}
