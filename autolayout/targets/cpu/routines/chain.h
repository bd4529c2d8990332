// A chain of elementwise steps, run block by block while the block is in the first-level cache.
// The steps are data, so one kernel serves all chains. The result is dense, with sizes[3] innermost.
// A step reads two registers: the inputs come first, and then the results of the steps.

enum Step { NUMBER = 16, ADD, SUBTRACT, MULTIPLY, DIVIDE, EXP, TANH, ABS, SIN, COS, HALF_RANGE };  // As in chain.py.
constexpr Index INPUTS = 6, STEPS = 24, BLOCK = 256, TASK = 16 * BLOCK;

// Copies `count` elements of an input, from the result's position `first` on. It may write W more.
NOINLINE void gather(const P& p, const Index* strides, const float* x, Index first, Index count, float* to) {
  Index at[4];
  for (int d = 3; d >= 0; first /= p.sizes[d--]) at[d] = first % p.sizes[d];
  while (count) {
    const float* from = x + at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] + at[3] * strides[3];
    const Index run = least(count, p.sizes[3] - at[3]);
    Index i = 0;
    if (!strides[3]) for (; i < run; i += W) L::store(to + i, L::splat(from));
    if (strides[3] == 1) for (; i + W <= run; i += W) L::store(to + i, L::load(from + i));
    for (; i < run; i++) to[i] = from[i * strides[3]];
    to += run, count -= run, at[3] = 0;
    for (int d = 2; d >= 0 && ++at[d] == p.sizes[d]; d--) at[d] = 0;
  }
}

// sin(x + quarters * pi / 2), in doubles. The three parts of pi / 2 take the whole turns off exactly, up to LARGEST_ANGLE.
constexpr float LARGEST_ANGLE = 1e9f;
NOINLINE V wave(V given, int quarters) {
  typedef LongSum::Doubles Doubles;
  const Doubles x = __builtin_convertvector(given, Doubles), n = (x * 0.6366197723675814 + 0x1.8p52) - 0x1.8p52;
  const Doubles r = ((x - n * 0x1.921fbp0) - n * 0x1.5110bp-22) - n * 0x1.18469898cc517p-44, s = r * r;
  const Doubles sine = r * (1 + s * (-1. / 6 + s * (1. / 120 + s * (-1. / 5040 + s * (1. / 362880)))));
  const Doubles cosine = 1 + s * (-0.5 + s * (1. / 24 + s * (-1. / 720 + s * (1. / 40320 - s * (1. / 3628800)))));
  const Integers turns = __builtin_convertvector(n, Integers) + quarters;
  const V value = (turns & 1) != 0 ? __builtin_convertvector(cosine, V) : __builtin_convertvector(sine, V);
  return (turns & 2) != 0 ? -value : value;
}

// False if the routine must decline.
NOINLINE bool take_step(Index kind, float low, float high, const float* a, const float* b, float* to) {
#define EACH(formula) \
  _Pragma("GCC unroll 2") for (Index i = 0; i < BLOCK; i += W) { \
    const V x = L::load(a + i), y = L::load(b + i); \
    L::store(to + i, formula); \
  } \
  return true
  switch (kind) {
    case ADD: EACH(x + y);
    case SUBTRACT: EACH(x - y);
    case MULTIPLY: EACH(x * y);
    case DIVIDE: EACH(x / y);
    case EXP: EACH(exponential(0.5f * x) * exponential(0.5f * x));  // For the ends of the range.
    case TANH: EACH(hyperbolic_tangent(x));
    case ABS: EACH(magnitude(x));
    case SIN:
    case COS:
      for (Index i = 0; i < BLOCK; i += W)
        if (is_any_less(all(LARGEST_ANGLE), magnitude(L::load(a + i)))) return false;
      EACH(wave(x, kind == COS));
    case HALF_RANGE: EACH(in_half_range(x));
    case CLAMP: EACH(clamp(x, all(low), all(high)));
    default: return activate(kind, low, a, to, BLOCK);
  }
}

static bool run(const P& p, const float* x0, const float* x1, const float* x2, const float* x3, const float* x4,
                const float* x5, float* out) {
  const float* inputs[INPUTS] = {x0, x1, x2, x3, x4, x5};
  const Index total = p.sizes[0] * p.sizes[1] * p.sizes[2] * p.sizes[3];
  bool is_usual = true;
  share(p, blocks(total, TASK), [&](Index, Index task, Index&) {
    alignas(64) float room[INPUTS + STEPS][BLOCK + 16];
    const float* registers[INPUTS + STEPS];
    for (Index s = 0; s < p.steps; s++) {
      registers[INPUTS + s] = room[INPUTS + s];
      for (Index i = 0; p.code[3 * s] == NUMBER && i < BLOCK; i += W) L::store(room[INPUTS + s] + i, all(p.numbers[2 * s]));
    }
    for (Index first = task * TASK; first < least(total, (task + 1) * TASK); first += BLOCK) {
      const Index count = least(BLOCK, total - first);
      for (Index k = 0; k < INPUTS && inputs[k]; k++) {
        const bool is_whole = p.dense >> k & 1 && count == BLOCK;
        registers[k] = is_whole ? inputs[k] + first : room[k];
        for (Index i = 0; count < BLOCK && i < BLOCK; i += W) L::store(room[k] + i, V{});
        if (!is_whole) gather(p, p.strides + 4 * k, inputs[k], first, count, room[k]);
      }
      for (Index s = 0; s < p.steps; s++) {
        const Index* step = p.code + 3 * s;
        float* to = s == p.steps - 1 && count == BLOCK ? out + first : room[INPUTS + s];
        if (step[0] != NUMBER && !take_step(step[0], p.numbers[2 * s], p.numbers[2 * s + 1], registers[step[1]], registers[step[2]], to))
          __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
      }
      for (Index i = 0; count < BLOCK && i < count; i += W) store_first(out + first + i, L::load(room[INPUTS + p.steps - 1] + i), count - i);
    }
  });
  return is_usual;
}
