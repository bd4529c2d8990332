// Copies rows that some indices name: those of the source or, if it scatters, of the target.
// Steps count bytes, and are for two outer dimensions and the rows. It declines an index that is out of range.

constexpr Index LINE = 64;

static bool run(const P& p, const char* source, const Index* indices, char* target) {
  for (Index i = 0; i < p.sizes[2]; i++)
    if (indices[i] < 0 || indices[i] >= p.limit) return false;
  const Index rows = p.sizes[2], runs = blocks(rows, p.block_rows), bytes = p.bytes;
  share(p, p.sizes[0] * p.sizes[1] * runs, [&](Index, Index task, Index&) {
    const Index outer = task / runs / p.sizes[1], inner = task / runs % p.sizes[1], first = task % runs * p.block_rows;
    auto read = [&](Index i) { return source + outer * p.source[0] + inner * p.source[1] + (p.scatters ? i : indices[i]) * p.source[2]; };
    for (Index i = first, end = least(rows, first + p.block_rows); i < end; i++) {
      const char *from = read(i), *next = read(least(i + 2, end - 1));
      char* to = target + outer * p.target[0] + inner * p.target[1] + (p.scatters ? indices[i] : i) * p.target[2];
      Index at = 0;
      for (; at + LINE <= bytes; at += LINE) __builtin_prefetch(next + at), __builtin_memcpy(to + at, from + at, LINE);
      if (at && at < bytes) __builtin_memcpy(to + bytes - LINE, from + bytes - LINE, LINE);
      for (; bytes < LINE && at < bytes; at += 2) {
        asm("" : "+r"(at));  // Else the compiler calls `memcpy`, and no C library is linked.
        __builtin_memcpy(to + at, from + at, 2);
      }
    }
  });
  return true;
}
