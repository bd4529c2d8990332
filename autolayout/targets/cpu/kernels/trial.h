// Arithmetic that a compiler gets wrong if its options allow it to. Not every such option
// defines a macro. It is called with 0.1, 1e30, -0.0, NaN, infinity, 5 and the smallest float.

static inline unsigned bits(float x) {
  unsigned found;
  __builtin_memcpy(&found, &x, sizeof found);
  return found;
}

extern "C" bool is_faithful(const volatile float* given) {
  const float small = given[0], large = given[1], zero = given[2], nan = given[3];
  const float infinity = given[4], five = given[5], least = given[6];
  volatile float three = 3, absorbed = (small + large) - large, positive = zero + 0.0f;
  volatile float third = five / 3.0f, twice = least + least;
  volatile bool is_nan = nan != nan, is_infinite = __builtin_isinf(infinity);
  return bits(absorbed) == 0 && bits(positive) == 0 && bits(third) == bits(five / three) &&
         bits(twice) == 2 && is_nan && is_infinite;
}
