// Shares the output loops of a nest among threads. It runs a few times per call, and optimising it
// would add half to the time of compiling a kernel.
#ifdef __clang__
#define SELDOM static __attribute__((optnone, noinline))
#else
#define SELDOM static __attribute__((optimize("O0"), noinline))
#endif

struct Job {
  void (*nest)(const Index* p, const Index* from, const Index* to, void** tensors);
  const Index *p, *size, *span;
  Index loops;
  void** tensors;
};

// Each thread gets an equal run of the turns of the first p[3] loops, as boxes: the bounds of all.
SELDOM void share_loops(Index begin, Index end, void* given) {
  const Job& job = *(Job*)given;
  const Index shared = job.p[3];
  Index turns[128], from[128], to[128], total = 1, run = 1;
  for (Index d = 0; d < shared; d++) total *= turns[d] = (job.size[d] + job.span[d] - 1) / job.span[d];
  for (Index at = total * begin / job.p[1], last = total * end / job.p[1]; at < last; at += run) {
    for (Index d = job.loops - 1, rest = at; d >= 0; d--) {
      from[d] = 0, to[d] = job.size[d];
      if (d >= shared) continue;
      const Index turn = rest % turns[d], count = d == shared - 1 ? run = least(turns[d] - turn, last - at) : 1;
      rest /= turns[d];
      from[d] = turn * job.span[d], to[d] = least((turn + count) * job.span[d], job.size[d]);
    }
    job.nest(job.p, from, to, job.tensors);
  }
}
