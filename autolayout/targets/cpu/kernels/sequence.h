// Runs kernels one after another, without Python in between.
// Each has in the table: its address, the counts of its pointers and its parameters, each pointer
// as the index of a base and an offset, and its parameters. False if a kernel declines.

typedef long long Index;

static inline const Index* parameters_of(const Index* entry) { return entry + 3 + 2 * entry[1]; }
static inline const Index* after(const Index* entry) { return parameters_of(entry) + entry[2]; }

static inline bool run_one(const Index* entry, const Index* parameters, char** bases) {
  char* pointers[entry[1] + 1];
  for (Index i = 0; i < entry[1]; i++) pointers[i] = bases[entry[3 + 2 * i]] + entry[4 + 2 * i];
  return ((bool (*)(const Index*, char**))entry[0])(parameters, pointers);
}

static inline bool run_in_turn(const Index* table, char** bases) {
  for (; table[0]; table = after(table))
    if (!run_one(table, parameters_of(table), bases)) return false;
  return true;
}
