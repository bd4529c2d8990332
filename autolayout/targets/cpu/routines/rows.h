// A convolution as a matrix product, whose rows are the pixels of the result. Nothing is copied:
// a table points to each tap's pixel of the input, or to zeros in the padding.

INLINE void point_along(const float** entry, Index count, const float* first, Index step) {
  for (Index n = 0; n < count; n++, first += step) entry[n] = first;
}

// Fills the table for a block of rows. Its first two lines are for the result and the residual.
NOINLINE void point_to_rows(const P& p, const float** table, Index first, Index rows, const float* x,
                            const float* out, const float* residual, const float* zeros) {
  Index at[4];  // The image, and the pixel's three coordinates.
  for (int d = 3; d >= 0; first /= p.pixels[d--]) at[d] = first % p.pixels[d];
  const Index block_rows = p.block_rows, step = p.stride[2], width = p.x_sizes[2], pace = step * p.x_strides[3];
  for (Index row = 0, count; row < rows; row += count) {  // A piece of one line at a time.
    count = least(rows - row, p.pixels[3] - at[3]);
    const float **entry = table + row, *to = out, *added = residual;
    for (int d = 0; d < 4; d++) to += at[d] * p.out_strides[d], added += at[d] * p.residual_strides[d];
    point_along(entry, count, to, p.out_strides[3]);
    if (residual) point_along(entry + block_rows, count, added, p.residual_strides[3]);
    entry += 2 * block_rows;
    const float* image = x + at[0] * p.x_strides[0];
    for (Index i = 0, z = at[1] * p.stride[0] - p.padding[0]; i < p.taps[0]; i++, z += p.dilation[0])
      for (Index j = 0, y = at[2] * p.stride[1] - p.padding[1]; j < p.taps[1]; j++, y += p.dilation[1]) {
        const bool inside = 0 <= z && z < p.x_sizes[0] && 0 <= y && y < p.x_sizes[1];
        const float* line = image + z * p.x_strides[1] + y * p.x_strides[2];
        for (Index k = 0, w = at[3] * step - p.padding[2]; k < p.taps[2]; k++, w += p.dilation[2], entry += block_rows) {
          point_along(entry, count, inside ? line + w * p.x_strides[3] : zeros, inside ? pace : 0);
          for (Index n = 0; n < count && w + n * step < 0; n++) entry[n] = zeros;
          for (Index n = count - 1; n >= 0 && w + n * step >= width; n--) entry[n] = zeros;
        }
      }
    at[3] = 0;
    for (int d = 2; d >= 0 && ++at[d] == p.pixels[d]; d--) at[d] = 0;
  }
}
