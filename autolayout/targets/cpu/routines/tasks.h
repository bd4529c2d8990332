// What every routine uses. Before it come the element T, its lanes L, and the parameters P.

#define NOINLINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef L::V V;
constexpr Index W = L::W;
constexpr Index MAX_THREADS = 256;  // Repeated in routine.py.

INLINE Index most(Index a, Index b) { return a > b ? a : b; }
INLINE Index blocks(Index count, Index size) { return (count + size - 1) / size; }
INLINE V all(T x) { return L::splat(&x); }

// The first `count` lanes, for the end of a row.
template <class U> INLINE V load_first(const U* from, Index count) {
  if (count >= W) return L::load(from);
#ifdef __AVX512F__
  if constexpr (W == 16 && sizeof(U) == 4) return __builtin_ia32_loadups512_mask(from, typename VectorOf<U, W>::type{}, (1 << most(count, 0)) - 1);
#endif
  T lanes[W] = {};
  for (Index i = 0; i < W; i++)
    if (i < count) lanes[i] = value(from[i]);
  return L::load(lanes);
}
template <class U, class Lanes> INLINE void store_first(U* to, Lanes v, Index count) {
  if (count >= W) return L::store(to, v);
#ifdef __AVX512F__
  if constexpr (W == 16 && sizeof(U) == 4) return __builtin_ia32_storeups512_mask(to, v, (1 << most(count, 0)) - 1);
#endif
  for (Index i = 0; i < W; i++)
    if (i < count) to[i] = v[i];
}

// Calls work(thread, task, held) for each task. A thread starts on its own run of neighbours, and
// then helps the others. `held` is the thread's own note of what its scratch memory holds: -1 at first.
template <class Work> INLINE void share(const P& p, Index tasks, Work work) {
  struct alignas(64) { Index next; } runs[MAX_THREADS];
  const Index threads = p.threads;
  for (Index t = 0; t < threads; t++) runs[t].next = tasks * t / threads;
  auto take = [&](Index thread) {
    Index held = -1;
    for (Index turn = 0; turn < threads; turn++) {
      const Index owner = (thread + turn) % threads, end = tasks * (owner + 1) / threads;
      for (Index task; (task = __atomic_fetch_add(&runs[owner].next, 1, __ATOMIC_RELAXED)) < end;)
        work(thread, task, held);
    }
  };
  on_threads(&p.pool, [](Index thread, Index, void* job) { (*(decltype(take)*)job)(thread); }, &take);
}
