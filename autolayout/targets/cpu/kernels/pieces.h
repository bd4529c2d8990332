// Runs one table of kernels for each piece. A task is a run of pieces that overlap each other.
// After these parameters come: the first piece of each task and the end of the last, each piece's
// shift of the first `moving` bases, and the table. The last base is the threads' own memory.
struct Pieces { Index pool, threads, tasks, bases, moving, room, rest[]; };
struct Job { const Pieces& p; char** at; Index next; };

static void take_tasks(Index thread, Index, void* given) {
  Job& job = *(Job*)given;
  const Pieces& p = job.p;
  const Index *firsts = p.rest, *shifts = firsts + p.tasks + 1, *table = shifts + firsts[p.tasks] * p.moving;
  const Index at_once = 1 + p.tasks / (16 * p.threads);
  char** bases = (char**)__builtin_alloca(p.bases * sizeof(char*));
  for (Index i = 0; i < p.bases; i++) bases[i] = job.at[i] + (i == p.bases - 1) * thread * p.room;
  for (Index task; (task = __atomic_fetch_add(&job.next, at_once, __ATOMIC_RELAXED)) < p.tasks;) {
    const Index end = firsts[task + at_once < p.tasks ? task + at_once : p.tasks];
    for (Index piece = firsts[task]; piece < end; piece++) {
      for (Index i = 0; i < p.moving; i++) bases[i] = job.at[i] + shifts[piece * p.moving + i];
      run_in_turn(table, bases);
    }
  }
}

extern "C" bool kernel(const Pieces* p, char** at) {
  Job job{*p, at, 0};
  ((int (*)(Index, Index, Index, decltype(take_tasks)*, void*))p->pool)(0, p->threads, 1, take_tasks, &job);
  return true;
}
