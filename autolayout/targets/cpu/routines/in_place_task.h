// What the three ways of `in_place.h` share.

constexpr bool IN_PAIRS = M == 2;  // Both factors are rounded to bfloat16, and a lane holds two terms.

// Some columns of one weight, for a block of rows.
struct Task {
  const From* weights;  // Of its first column.
  Index step;           // The weight's stride that is not 1.
  Index rows, columns, column;
  const float* const* x;  // A pointer to each row.
  Results to;
  float *sums, *room;  // The thread's own memory.
  bool has_new_rows;   // The thread's last task had others.
};

// GCC would move the sums from register to register in an unrolled loop, and spill some.
template <class X> INLINE void add_in_place(X& sum, X a, X b) {
  if constexpr (IN_PAIRS) return add_pair_products(sum, a, b);
#if defined(__FMA__) && !defined(__clang__)
  if constexpr (sizeof(X) <= X86_BYTES) { asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); return; }
#endif
  sum += a * b;
}

INLINE void prefetch_runs(const char* first, Index step, Index count) {
  for (; count; count--, first += step) __builtin_prefetch(first, 0, 2);
}

// Rounds two registers into one of bfloat16, in their order.
INLINE V rounded(V low, V high) {
#ifdef __AVX512F__
  if constexpr (IN_PAIRS) asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(low) : "v"(low), "v"(high));
#endif
  return low;
}

// A register of adjacent terms. Those from `count` on are zeros.
template <class U> INLINE V load_terms(const U* from, Index count) {
  if constexpr (!IN_PAIRS) return load_first(from, count);
  else if (sizeof(U) == 2 && count >= 2 * W) return L::load((const float*)from);
  else return rounded(load_first(from, count), load_first(from + W, count - W));
}

NOINLINE V load_last_terms(const From* from, Index count) { return load_terms(from, count); }

// The same, inline where it is one instruction.
INLINE V load_few_terms(const From* from, Index count) {
  return W == 16 && sizeof(From) == 4 ? load_terms(from, count) : load_last_terms(from, count);
}
