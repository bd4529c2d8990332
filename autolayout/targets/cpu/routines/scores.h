// What the two kernels of attention share.

// A mask is added, except that a FILLED one replaces the scores where it is not zero.
enum Masking { AS_IN_SDPA, ADDED, FILLED, ADDED_IN_HALF };  // As in layers/transformers.py.
constexpr float MINUS_INFINITY = -__builtin_inff();

INLINE V masked(Index masking, V score, V mask) {
  const V sum = masking == ADDED_IN_HALF ? in_half_range(score + mask) : score + mask;
  return masking != FILLED ? sum : mask != 0.f ? mask : score;
}

// What normalises a row. One of minus infinities gives zeros in SDPA, and else NaNs.
INLINE float inverse_of(Index masking, float total) { return total == 0 && masking == AS_IN_SDPA ? 0 : 1 / total; }
