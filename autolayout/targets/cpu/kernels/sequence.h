// Runs kernels one after another, without Python in between.
// Each has in the table: its address, the counts of its pointers and its parameters, each pointer
// as the index of a base and an offset, and its parameters. False if a kernel declines.

typedef long long Index;

static inline bool run_in_turn(const Index* table, char** bases) {
  for (; table[0]; table += 3 + 2 * table[1] + table[2]) {
    char* pointers[32];
    for (Index i = 0; i < table[1]; i++) pointers[i] = bases[table[3 + 2 * i]] + table[4 + 2 * i];
    if (!((bool (*)(const Index*, char**))table[0])(table + 3 + 2 * table[1], pointers)) return false;
  }
  return true;
}
