// Runs routines one after another, without Python in between.
// Each has in the table: its address, the counts of its pointers and its parameters, each pointer
// as the index of a base and an offset, and its parameters. bases[0] is null, and is set to 1 if
// a routine declines.

typedef bool (*Routine)(const Index* parameters, char** pointers);

extern "C" void kernel(const Index* table, char** bases) {
  for (; table[0]; table += 3 + 2 * table[1] + table[2]) {
    char* pointers[32];
    for (Index i = 0; i < table[1]; i++) pointers[i] = bases[table[3 + 2 * i]] + table[4 + 2 * i];
    if (!((Routine)table[0])(table + 3 + 2 * table[1], pointers)) {
      bases[0] = (char*)1;
      return;
    }
  }
}
