// Winograd's F(M x M, 3 x 3), for M = 2 or 4: a tile of the output is A'[(G g G') * (B' d B)]A for
// the weights g and a patch d of the input, with N x N products in place of 9 M M.
// For M = 4 the polynomials are evaluated at 0, +-P1, +-P2 and infinity. These points round several
// times less than the usual 1 and 2.

constexpr int N = M + 2;
constexpr Index PANEL = NV * W;
constexpr float P1 = 0.625f, P2 = 1.5f, Q1 = P1 * P1, Q2 = P2 * P2;
constexpr float G0 = 1 / (Q1 * Q2), G1 = 1 / (2 * Q1 * (Q1 - Q2)), G2 = 1 / (2 * Q2 * (Q2 - Q1));

struct OfInput {  // B'
  static constexpr int FROM = N, TO = N;
  INLINE void apply(const V* d, V* r) {
    if constexpr (M == 2) {
      r[0] = d[0] - d[2], r[1] = d[1] + d[2], r[2] = d[2] - d[1], r[3] = d[3] - d[1];
    } else {
      const V even1 = d[4] - Q2 * d[2], odd1 = d[3] - Q2 * d[1], even2 = d[4] - Q1 * d[2], odd2 = d[3] - Q1 * d[1];
      r[0] = Q1 * Q2 * d[0] + (d[4] - (Q1 + Q2) * d[2]);
      r[1] = even1 + P1 * odd1, r[2] = even1 - P1 * odd1, r[3] = even2 + P2 * odd2, r[4] = even2 - P2 * odd2;
      r[5] = Q1 * Q2 * d[1] + (d[5] - (Q1 + Q2) * d[3]);
    }
  }
};

struct OfWeights {  // G
  static constexpr int FROM = 3, TO = N;
  INLINE void apply(const V* g, V* r) {
    if constexpr (M == 2) {
      r[0] = g[0], r[1] = 0.5f * (g[0] + g[2] + g[1]), r[2] = 0.5f * (g[0] + g[2] - g[1]), r[3] = g[2];
    } else {
      const V even1 = g[0] + Q1 * g[2], even2 = g[0] + Q2 * g[2];
      r[0] = G0 * g[0], r[1] = G1 * (even1 + P1 * g[1]), r[2] = G1 * (even1 - P1 * g[1]);
      r[3] = G2 * (even2 + P2 * g[1]), r[4] = G2 * (even2 - P2 * g[1]), r[5] = g[2];
    }
  }
};

struct OfProducts {  // A'
  static constexpr int FROM = N, TO = M;
  INLINE void apply(const V* m, V* y) {
    const V sum1 = m[1] + m[2], gap1 = m[1] - m[2];
    if constexpr (M == 2) {
      y[0] = m[0] + sum1, y[1] = gap1 + m[3];
    } else {
      const V sum2 = m[3] + m[4], gap2 = m[3] - m[4];
      y[0] = m[0] + sum1 + sum2, y[1] = P1 * gap1 + P2 * gap2, y[2] = Q1 * sum1 + Q2 * sum2;
      y[3] = m[5] + P1 * Q1 * gap1 + P2 * Q2 * gap2;
    }
  }
};

// Transforms a square from both sides. read(i, j) gives its elements, and write(i, j, v) takes them.
template <class Of, class Read, class Write> INLINE void transform(Read read, Write write) {
  V half[Of::TO][Of::FROM], in[Of::FROM], out[Of::TO];
  UNROLLED for (int j = 0; j < Of::FROM; j++) {
    UNROLLED for (int i = 0; i < Of::FROM; i++) in[i] = read(i, j);
    Of::apply(in, out);
    UNROLLED for (int i = 0; i < Of::TO; i++) half[i][j] = out[i];
  }
  UNROLLED for (int i = 0; i < Of::TO; i++) {
    Of::apply(half[i], out);
    UNROLLED for (int j = 0; j < Of::TO; j++) write(i, j, out[j]);
  }
}

// A tile's image and plane, and its first row and column in the output.
struct Tile { Index image, plane, row, column; };

template <class P> INLINE Index count_tiles(const P& p) {
  return p.pixels[0] * p.pixels[1] * blocks(p.pixels[2], M) * blocks(p.pixels[3], M);
}

template <class P> INLINE Tile tile_at(const P& p, Index index) {
  const Index across = blocks(p.pixels[3], M), down = blocks(p.pixels[2], M), plane = index / (across * down);
  return {plane / p.pixels[1], plane % p.pixels[1], index / across % down * M, index % across * M};
}

// The input's plane that a tile reads through the weights' plane k.
template <class P> INLINE Index plane_of(const P& p, Tile tile, Index k) {
  return tile.plane * p.plane_stride - p.padding[0] + k * p.plane_dilation;
}

// A pixel of the input, or `zeros` in the padding.
template <class P>
INLINE const float* pixel_at(const P& p, const float* x, const float* zeros, Index image, Index plane, Index y, Index w) {
  const bool inside = 0 <= plane && plane < p.x_sizes[0] && 0 <= y && y < p.x_sizes[1] && 0 <= w && w < p.x_sizes[2];
  return inside ? x + image * p.x_strides[0] + plane * p.x_strides[1] + y * p.x_strides[2] + w * p.x_strides[3] : zeros;
}

template <class P>
INLINE void point_to_patch(const P& p, Tile tile, Index plane, const float* x, const float* zeros, const float* (&patch)[N][N]) {
  const Index top = tile.row - p.padding[1], left = tile.column - p.padding[2];
  const float *first = pixel_at(p, x, zeros, tile.image, plane, top, left);
  if (first != zeros && top + N <= p.x_sizes[1] && left + N <= p.x_sizes[2]) {
    UNROLLED for (int i = 0; i < N; i++) UNROLLED for (int j = 0; j < N; j++) patch[i][j] = first + i * p.x_strides[2] + j * p.x_strides[3];
    return;
  }
  for (Index i = 0; i < N; i++)
    for (Index j = 0; j < N; j++) patch[i][j] = pixel_at(p, x, zeros, tile.image, plane, top + i, left + j);
}
