// Checksums of stretches of memory, at the speed of reading them. A word of 8 bytes is mixed with a
// key that follows from its place, and its halves are multiplied. So moved values show as changed
// ones do. The sums of the products and of the words wrap around, and any thread may add any part.

typedef long long Index;
typedef unsigned long long Word;
#if defined(__AVX512F__)
constexpr Index LANES = 8;
#elif defined(__AVX2__)
constexpr Index LANES = 4;
#else
constexpr Index LANES = 2;
#endif
typedef Word Words __attribute__((vector_size(8 * LANES)));

constexpr Index TASK_BYTES = 1 << 17;  // As in checksum.py.
// A core reads a third faster from several pages at once than from one.
constexpr Index STREAMS = 8, AHEAD_BYTES = 512;
constexpr Word STEP = 0x9e3779b97f4a7c15;  // From one word's key to the next.

struct Stretch { Index address, nbytes, tasks; };  // `tasks` counts those of earlier stretches too.
struct Stretches { Index pool, threads, count; Stretch each[]; };
struct Job { const Stretches& p; Word* sums; Index next; };

static inline Words product_of_halves(Words x) {
  Words high = x >> 32;
#if defined(__AVX2__)
  asm("vpmuludq %1, %0, %0" : "+v"(high) : "v"(x));
  return high;
#else
  return high * (x & 0xffffffff);
#endif
}

static void add_part(const char* start, Index first, Index end, Word* sums) {
  Words key, products = {}, plain = {};
  for (Index i = 0; i < LANES; i++) key[i] = (first / 8 + i + 1) * STEP;
  auto add = [&](Words words, Words keys) { products += product_of_halves(words ^ keys), plain += words; };
  Words words;
  const Index apart = (end - first) / (STREAMS * 64) * 64;
  for (const Index last = first + apart; first < last; first += 8 * LANES, key += LANES * STEP) {
    Words keys = key;
    for (Index stream = 0; stream < STREAMS; stream++, keys += apart / 8 * STEP) {
      __builtin_prefetch(start + first + stream * apart + AHEAD_BYTES);
      __builtin_memcpy(&words, start + first + stream * apart, sizeof words);
      add(words, keys);
    }
  }
  first += (STREAMS - 1) * apart, key += (STREAMS - 1) * apart / 8 * STEP;
  for (; first + 8 * LANES <= end; first += 8 * LANES, key += LANES * STEP) {
    __builtin_memcpy(&words, start + first, sizeof words);
    add(words, key);
  }
  if (first < end) {
    words = Words{};
    for (Index i = 0; first + i < end; i++) words[i / 8] |= Word((unsigned char)start[first + i]) << i % 8 * 8;
    add(words, key);
  }
  Word totals[2] = {};
  for (Index i = 0; i < LANES; i++) totals[0] += products[i], totals[1] += plain[i];
  for (int i = 0; i < 2; i++) __atomic_fetch_add(sums + i, totals[i], __ATOMIC_RELAXED);
}

static void take_tasks(Index, Index, void* given) {
  Job& job = *(Job*)given;
  const Stretch* each = job.p.each;
  for (Index at = 0, task; (task = __atomic_fetch_add(&job.next, 1, __ATOMIC_RELAXED)) < each[job.p.count - 1].tasks;) {
    while (each[at].tasks <= task) at++;
    const Index first = (task - (at ? each[at - 1].tasks : 0)) * TASK_BYTES;
    const Index end = first + TASK_BYTES < each[at].nbytes ? first + TASK_BYTES : each[at].nbytes;
    add_part((const char*)each[at].address, first, end, job.sums + 2 * at);
  }
}

// `sums` has two zeros for each stretch.
extern "C" bool kernel(const Stretches* p, Word* sums) {
  Job job{*p, sums, 0};
  if (p->threads == 1) take_tasks(0, 1, &job);
  else ((int (*)(Index, Index, Index, decltype(take_tasks)*, void*))p->pool)(0, p->threads, 1, take_tasks, &job);
  return true;
}
