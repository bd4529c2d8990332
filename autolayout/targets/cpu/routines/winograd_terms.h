// Makes the gradient of the weights right to the rounding of each element's own terms.
//
// G' relies on most of what it takes to cancel, so a result is rounded as the largest sums are. That does no harm
// if its own terms add up to some share of those, in absolute values. Most results are that large themselves.
// For the others a few terms usually prove it: first those of a sample of pixels, and then those of a walk over
// the pixels that are not zero. Where all terms together do not, their plain sum is the result.

constexpr Index BATCH = 8, ROUND = 24;  // So many pixels of a walk, and of a sample, are taken between two checks.
constexpr Index ROW = 8;                // Registers of columns that share a walk.
constexpr float PADDING[ROW * W] = {};

// The absolute values of some pixels of y, [pixel][column], and of what they meet in x, [pixel][tap][channel].
// Unlike a walk's, they are dense, and all channels share them.
struct Sample { Index count; const float *x, *y; };

// It fits the room of a block's transformed tiles.
NOINLINE Sample take_sample(const P& p, const float* x, Index channels, const float* y, Index columns, const float* zeros,
                            float* xs, float* ys) {
  const Index width = p.pixels[3], height = p.pixels[2], pixels = p.pixels[0] * height * width;
  const Index count = least(least(2 * ROUND, 4 * p.block_tiles), pixels);
  for (Index n = 0; n < count; n++) {
    const Index at = (pixels / 2 + n * p.pixel_step) % pixels, image = at / width / height, row = at / width % height, column = at % width;
    const float* own = y + image * p.y_strides[0] + row * p.y_strides[2] + column * p.y_strides[3];
    for (Index k = 0; k < columns; k += W) L::store(ys + n * p.block_columns + k, magnitude(L::load(own + k)));
    for (Index tap = 0; tap < 9; tap++) {
      const float* met = pixel_at(p, x, zeros, image, 0, row + tap / 3 - p.padding[1], column + tap % 3 - p.padding[2]);
      for (Index c = 0; c < channels; c += W) L::store(xs + (n * 9 + tap) * p.row_step + c, magnitude(load_first(met + c, channels - c)));
    }
  }
  return {count, xs, ys};
}

// Goes through the pixels at which one channel of x is not zero. The lines come in a scattered order.
struct Walk {
  const P& p;
  const float *x, *y;
  Index turn = 0, image = 0, row = p.x_sizes[1] / 2, column = 0, steps = 0;
  Index count;  // Of the current batch, which has each pixel's value, and the pixel of y that meets it in each tap.
  float values[BATCH];
  const float* partners[BATCH][9];

  Walk(const P& p, const float* x, const float* y) : p(p), x(x), y(y) {}

  __attribute__((noinline)) bool next() {
    const Index images = p.pixels[0], height = p.x_sizes[1], width = p.x_sizes[2], down = p.y_strides[2], across = p.y_strides[3];
    for (count = 0; count < BATCH && turn < images * height;) {
      const float* line = x + image * p.x_strides[0] + row * p.x_strides[2];
      Index places[BATCH], found = count, at = column;
      for (; at < width && found < BATCH; at++) places[found] = at, found += (values[found] = line[at * p.x_strides[3]]) != 0;
      for (; count < found; count++) {
        const Index top = row + p.padding[1], left = places[count] + p.padding[2];
        const float* first = y + image * p.y_strides[0] + top * down + left * across;
        UNROLLED for (int i = 0; i < 3; i++) UNROLLED for (int j = 0; j < 3; j++) {
          const bool inside = is_below(top - i, p.pixels[2]) & is_below(left - j, p.pixels[3]);
          partners[count][i * 3 + j] = inside ? first - i * down - j * across : PADDING;
        }
      }
      steps += at - column, column = at;
      if (column < width) continue;
      column = 0, turn++, image += p.line_step[0], row += p.line_step[1];
      if (row >= height) row -= height, image++;
      if (image >= images) image -= images;
    }
    return count;
  }

  INLINE bool is_below(unsigned long long index, unsigned long long size) { return index < size; }

  // Each tap's sum over the batch, for the register of columns from `k` on.
  template <bool ABSOLUTE> __attribute__((always_inline)) void sum(Index k, V (&sums)[9]) {
    UNROLLED for (int tap = 0; tap < 9; tap++) sums[tap] = V{};
    for (Index i = 0; i < count; i++) {
      const V value = ABSOLUTE ? magnitude(all(values[i])) : all(values[i]);
      UNROLLED for (int tap = 0; tap < 9; tap++) {
        const V partner = L::load(partners[i][tap] + k);
        sums[tap] += value * (ABSOLUTE ? magnitude(partner) : partner);
      }
    }
    steps += 5 * count;
  }
};

// For one channel of x, and up to ROW registers of columns. `wanted` has the sum of terms that each column needs.
// Returns the work that it took, in loads and products.
NOINLINE Index confirm(const P& p, const float* x, const float* y, Sample sample, const V* wanted, Index registers,
                       float* out) {
  V lacking[ROW][9], sums[9];
  unsigned doubted = 0;
  for (Index r = 0; r < registers; r++) {
    V worst = {};
    UNROLLED for (int tap = 0; tap < 9; tap++) {
      lacking[r][tap] = magnitude(L::load(out + tap * p.columns + r * W)) < wanted[r] ? wanted[r] : V{};
      worst = larger(lacking[r][tap], worst), sums[tap] = -lacking[r][tap];
    }
    bool is_doubted = is_any_less(V{}, worst);
    for (Index n = 0; is_doubted && n < sample.count; is_doubted = is_any_less(worst, V{})) {
      for (const Index end = least(n + ROUND, sample.count); n < end; n++) {
        const V partner = L::load(sample.y + n * p.block_columns + r * W);
        UNROLLED for (int tap = 0; tap < 9; tap++) sums[tap] += partner * sample.x[(n * 9 + tap) * p.row_step];
      }
      worst = V{};
      UNROLLED for (int tap = 0; tap < 9; tap++) worst = smaller(sums[tap], worst);
    }
    if (!is_doubted) continue;
    doubted |= 1 << r;
    UNROLLED for (int tap = 0; tap < 9; tap++) lacking[r][tap] = sums[tap] < 0.f ? lacking[r][tap] : V{};
  }
  Walk first(p, x, y);
  while (doubted && first.next())
    for (unsigned rest = doubted; rest; rest &= rest - 1) {
      const Index r = __builtin_ctz(rest);
      V worst = {};
      first.sum<true>(r * W, sums);
      UNROLLED for (int tap = 0; tap < 9; tap++) worst = larger(lacking[r][tap] -= sums[tap], worst);
      doubted ^= !is_any_less(V{}, worst) << r;
    }
  if (!doubted) return first.steps;
  Walk second(p, x, y);
  LongSum totals[ROW][9];
  while (second.next())
    for (unsigned rest = doubted; rest; rest &= rest - 1) {
      const Index r = __builtin_ctz(rest);
      second.sum<false>(r * W, sums);
      UNROLLED for (int tap = 0; tap < 9; tap++) totals[r][tap] += sums[tap];
    }
  for (Index r = 0; r < registers; r++)
    for (Index tap = 0; doubted >> r & 1 && tap < 9; tap++) L::store(out + tap * p.columns + r * W, totals[r][tap].rounded());
  return first.steps + second.steps;
}
