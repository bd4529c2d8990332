// One elementwise operator on integers, a block of a line at a time. The result is dense, with sizes[3] innermost.
// It declines an index that is negative or too large.

enum Operator { ADD, SUB, MUL, AND, OR, XOR, EQ, NE, LT, LE, GT, GE, TAKE };  // As in layers/integers.py.
enum Kind { BOOL, LONG, FLOAT, CHOICE };                                      // As in integers.py.
constexpr Index BLOCK = 256, N = 8;
typedef VectorOf<Index, N>::type Longs;
typedef VectorOf<unsigned long long, N>::type Unsigned;  // These may wrap around.
typedef VectorOf<unsigned char, N>::type Bytes;

INLINE Index element(const char* x, Index kind, Index at) { return kind == BOOL ? x[at] != 0 : ((const Index*)x)[at]; }

NOINLINE void read(const char* x, Index kind, Index at, Index step, Index count, Longs* to) {
  Index i = 0;
  for (const Index same = element(x, kind, at); !step && i < count; i += N) to[i / N] = Longs{} + same;
  for (Bytes bytes; step == 1 && kind == BOOL && i + N <= count; i += N)
    __builtin_memcpy(&bytes, x + at + i, N), to[i / N] = __builtin_convertvector(bytes != 0, Longs) & 1;
  for (; i < count; i++) ((Index*)to)[i] = element(x, kind, at + i * step);
}

NOINLINE void write(const P& p, const Longs* from, Index count, char* out) {
#define EACH(U, formula) \
  for (Index i = 0; i < count; i += N) { \
    const Longs v = from[i / N]; \
    const VectorOf<U, N>::type made = formula; \
    if (i + N <= count) __builtin_memcpy((U*)out + i, &made, sizeof made); \
    else for (Index j = 0; j < N; j++) if (i + j < count) ((U*)out)[i + j] = made[j]; \
  } \
  return
  typedef VectorOf<float, N>::type Floats;
  typedef VectorOf<int, N>::type Ints;
  const Floats if_true = float(p.floats[0]) - Floats{}, if_false = float(p.floats[1]) - Floats{};
  switch (p.kinds[3]) {
    case BOOL: EACH(unsigned char, __builtin_convertvector((v != 0) & 1, Bytes));
    case LONG: EACH(Index, v);
    case FLOAT: EACH(float, __builtin_convertvector(v, Floats));
    default: EACH(float, __builtin_convertvector(v != 0, Ints) ? if_true : if_false);
  }
#undef EACH
}

NOINLINE void combine(Index name, Longs* a, const Longs* b, Index count) {
#define EACH(formula) \
  for (Index i = 0; i < blocks(count, N); i++) a[i] = (Longs)(formula); \
  return
  switch (name) {
    case ADD: EACH((Unsigned)a[i] + (Unsigned)b[i]);
    case SUB: EACH((Unsigned)a[i] - (Unsigned)b[i]);
    case MUL: EACH((Unsigned)a[i] * (Unsigned)b[i]);
    case AND: EACH(a[i] & b[i]);
    case OR: EACH(a[i] | b[i]);
    case XOR: EACH(a[i] ^ b[i]);
    case EQ: EACH((a[i] == b[i]) & 1);
    case NE: EACH((a[i] != b[i]) & 1);
    case LT: EACH((a[i] < b[i]) & 1);
    case LE: EACH((a[i] <= b[i]) & 1);
    case GT: EACH((a[i] > b[i]) & 1);
    default: EACH((a[i] >= b[i]) & 1);
  }
}

static bool run(const P& p, const char* first, const char* second, const char* table, char* out) {
  const Index width = p.sizes[3], lines = p.sizes[0] * p.sizes[1] * p.sizes[2], each = blocks(16 * BLOCK, width);
  const Index bytes = p.kinds[3] == BOOL ? 1 : p.kinds[3] == LONG ? 8 : 4;
  bool is_usual = true;
  share(p, blocks(lines, each), [&](Index, Index task, Index&) {
    Longs a[BLOCK / N], b[BLOCK / N];
    Index *x = (Index*)a, *y = (Index*)b, line = task * each;
    Index at[4] = {line / p.sizes[2] / p.sizes[1], line / p.sizes[2] % p.sizes[1], line % p.sizes[2]};
    auto offset = [&](const Index* strides) { return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] + at[3] * strides[3]; };
    for (; line < least(lines, (task + 1) * each); line++) {
      for (at[3] = 0; at[3] < width; at[3] += BLOCK) {
        const Index count = least(BLOCK, width - at[3]), position = line * width + at[3];
        if (first) read(first, p.kinds[0], offset(p.first), p.first[3], count, a);
        else for (Index i = 0; i < count; i++) x[i] = (position + i) * p.step;
        if (second) read(second, p.kinds[1], offset(p.second), p.second[3], count, b);
        else read((const char*)&p.number, LONG, 0, 0, count, b);
        if (p.name != TAKE) combine(p.name, a, b, count);
        for (Index i = 0, start = offset(p.table); p.name == TAKE && i < count; i++) {
          if (x[i] < 0 || x[i] >= p.limits[0] || y[i] < 0 || y[i] >= p.limits[1]) return __atomic_store_n(&is_usual, false, __ATOMIC_RELAXED);
          x[i] = element(table, p.kinds[2], start + i * p.table[3] + x[i] * p.steps[0] + y[i] * p.steps[1]);
        }
        write(p, a, count, out + position * bytes);
      }
      for (int d = 2; d >= 0 && ++at[d] == p.sizes[d]; d--) at[d] = 0;
    }
  });
  return is_usual;
}
