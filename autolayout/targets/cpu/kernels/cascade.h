// Long sums. A running sum of n terms of one sign can be off by n roundings, so a kernel sums short
// runs in registers and hands them to a cascade, in which no sum gets more than a few terms.

template <class V, int N> struct Cascade {
  static constexpr int FAN = 16;
  V low[N], high[N];
  int runs = 0;

  __attribute__((always_inline)) void add(const V* run) {
    if (runs++ % FAN == 0) return start(run);
#pragma GCC unroll 48
    for (int n = 0; n < N; n++) low[n] = low[n] + run[n];
  }

  // Adds all that it was given to the last run.
  __attribute__((always_inline)) void add_to(V* run) const {
    if (runs > 0)
#pragma GCC unroll 48
      for (int n = 0; n < N; n++) run[n] = run[n] + low[n];
    if (runs > FAN)
#pragma GCC unroll 48
      for (int n = 0; n < N; n++) run[n] = run[n] + high[n];
  }

 private:
  __attribute__((always_inline)) void start(const V* run) {
    if (runs > 1) carry();
#pragma GCC unroll 48
    for (int n = 0; n < N; n++) low[n] = run[n];
  }

  __attribute__((noinline)) void carry() {
    for (int n = 0; n < N; n++) high[n] = runs > FAN + 1 ? high[n] + low[n] : low[n];
  }
};
