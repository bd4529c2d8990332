// Runs a table of kernels on threads that are started once for all of them.
//
// The first thread runs the kernels, and posts each other thread's share in that one's box. When it has done its own
// share, it takes back what has not been picked up. So it never waits for a thread that the system has put aside.

typedef void (*Body)(Index begin, Index end, void* job);
typedef int (*Pool)(Index, Index, Index, Body, void*);
enum State { EMPTY, POSTED, TAKEN, DISMISSED };
constexpr Index MAX_CREW = 256, MAX_PARAMETERS = 256, FEWEST_SHARED = 3, SPINS = 1024;

struct alignas(64) Box { Index state; Body body; void* job; };
struct Crew { Pool share; const Index* table; char** bases; Index threads; bool is_done; Box boxes[MAX_CREW]; };

// After a while it offers the core to others, as a busy machine needs.
static inline void rest(Index& spins) {
#if defined(__x86_64__)
  asm volatile("pause");
#if defined(__linux__)
  if (Index call = 24; ++spins > SPINS) asm volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
#endif
#elif defined(__aarch64__)
  asm volatile("yield");
#if defined(__linux__)
  if (++spins > SPINS) asm volatile("mov x8, 124\n svc 0" : : : "x0", "x8", "memory");
#endif
#endif
}

static inline bool change(Box& box, Index from, Index to) {
  return __atomic_compare_exchange_n(&box.state, &from, to, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

static int share_in_crew(Index address, Index threads, Index, Body body, void* job) {
  Box* boxes = ((Crew*)address)->boxes;
  for (Index t = 1; t < threads; t++) boxes[t].body = body, boxes[t].job = job, __atomic_store_n(&boxes[t].state, POSTED, __ATOMIC_RELEASE);
  body(0, 1, job);
  for (Index t = 1; t < threads; t++)
    if (change(boxes[t], POSTED, EMPTY)) body(t, t + 1, job);
  for (Index t = 1, spins = 0; t < threads; t++)
    while (__atomic_load_n(&boxes[t].state, __ATOMIC_ACQUIRE) != EMPTY) rest(spins);
  return 0;
}

static bool lead(Crew& crew) {
  for (const Index* entry = crew.table; entry[0]; entry = after(entry)) {
    const Index* parameters = parameters_of(entry);
    Index own[MAX_PARAMETERS];
    for (int line = 0; line < 24; line++) __builtin_prefetch(after(entry) + 8 * line);
    if (parameters[1] > 1) {
      for (Index i = 1; i < entry[2]; i++) own[i] = ((const volatile Index*)parameters)[i];
      own[0] = -Index(&crew), parameters = own;
    }
    if (!run_one(entry, parameters, crew.bases)) return false;
  }
  return true;
}

static void serve(Index thread, Index, void* given) {
  Crew& crew = *(Crew*)given;
  if (thread == 0) {
    crew.is_done = lead(crew);
    for (Index t = 1; t < crew.threads; t++) __atomic_store_n(&crew.boxes[t].state, DISMISSED, __ATOMIC_RELEASE);
    return;
  }
  Box& box = crew.boxes[thread];
  for (Index state, spins = 0; (state = __atomic_load_n(&box.state, __ATOMIC_RELAXED)) != DISMISSED;)
    if (state == POSTED && change(box, POSTED, TAKEN))
      box.body(thread, thread + 1, box.job), __atomic_store_n(&box.state, EMPTY, __ATOMIC_RELEASE), spins = 0;
    else
      rest(spins);
}

extern "C" bool kernel(const Index* table, char** bases) {
  Index shared = 0, threads = 1, longest = 0;
  for (const Index* entry = table; entry[0]; entry = after(entry))
    if (const Index own = parameters_of(entry)[1]; own > 1)
      shared++, threads = own > threads ? own : threads, longest = entry[2] > longest ? entry[2] : longest;
  if (shared < FEWEST_SHARED || threads > MAX_CREW || longest > MAX_PARAMETERS) return run_in_turn(table, bases);
  Crew crew;
  crew.share = share_in_crew, crew.table = table, crew.bases = bases, crew.threads = threads;
  for (Index t = 0; t < threads; t++) crew.boxes[t].state = EMPTY;
  ((Pool)parameters_of(table)[0])(0, threads, 1, serve, &crew);
  return crew.is_done;
}
