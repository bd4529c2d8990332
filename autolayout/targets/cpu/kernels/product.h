// The innermost loop of every matrix product: MR rows by NV registers of columns, kept in registers.

// Each lane of both factors holds two bfloat16. Only for a CPU with AVX-512 BF16.
template <class V> INLINE void add_pair_products(V& sum, V a, V b) {
#ifdef __AVX512F__
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
}

// Adds `depth` terms. Row i has them at rows[i][k], rows[i][k + step] and so on, and the columns
// are a packed panel. With PREFETCHES, each term also fetches from `ahead`, which moves by `pace`.
template <class L, bool PREFETCHES, bool IN_PAIRS = false, int MR, int NV, class T>
INLINE void add_terms(typename L::V (&sum)[MR][NV], const T* const* rows, Index k, Index step, const T* panel,
                      Index depth, const char* ahead = 0, Index pace = 0) {
  typedef typename L::V V;
  constexpr int W = L::W;
  const T* row[MR];
#pragma GCC unroll 16
  for (int i = 0; i < MR; i++) row[i] = rows[i];
#pragma GCC unroll 2
  for (const T* end = panel + depth * NV * W; panel != end; panel += NV * W, k += step) {
    if constexpr (PREFETCHES) __builtin_prefetch(ahead, 0, 2), ahead += pace;
    V right[NV];
#pragma GCC unroll 16
    for (int j = 0; j < NV; j++) right[j] = L::load(panel + j * W);
#pragma GCC unroll 16
    for (int i = 0; i < MR; i++) {
      V left = L::splat(row[i] + k);
#pragma GCC unroll 16
      for (int j = 0; j < NV; j++) {
        if constexpr (IN_PAIRS) add_pair_products(sum[i][j], left, right[j]);
        else sum[i][j] += left * right[j];
      }
    }
  }
}
