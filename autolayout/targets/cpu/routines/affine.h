// What a layer does to each column's sum before the residual is added: (sum + bias) * scale + shift.
// The scale and the shift are a BatchNorm's. Folded into the weights, they could make those subnormal.

struct Affine {
  const float *bias, *scale, *shift;  // The first may be null, and so may the other two together.

  // The function for `count` columns from `column` on.
  __attribute__((always_inline)) auto at(Index column, Index count = W) const {
    auto load = [&](const float* from, float neutral) { return from ? load_first(from + column, count) : all(neutral); };
    const V before = load(bias, -0.f), factor = load(scale, 1.f), after = load(shift, -0.f);
    return [=](V sum) { return in_range(in_range(sum + before) * factor + after); };
  }
};
