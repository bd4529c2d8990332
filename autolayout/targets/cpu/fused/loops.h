// The loops around `row`, which runs over a chunk of the lanes' loop.
//
// The counters are: the KEPT loops, the part of a long sum, the chunk of a kept lanes' loop; and within such
// a unit, the SUMMED loops and the chunk of a summed lanes' loop. `limits` has the turns of each.

constexpr int OUTER = KEPT + 2, INNER = SUMMED + 1;
constexpr Index FAN = 32;  // No sum gets many more terms in a row.

INLINE void seek(Index* counters, const Index* limits, int count, Index at) {
  for (int d = count - 1; d >= 0; at /= limits[d--]) counters[d] = at % limits[d];
}
template <int COUNT> INLINE void advance(Index* counters, const Index* limits) {
  UNROLLED for (int d = COUNT - 1; d >= 0; d--) {
    if (++counters[d] < limits[d]) return;
    counters[d] = 0;
  }
}

INLINE void reduce(const P& p, char** at, Index* i, Index first) {
  V low[RESULTS][REGISTERS], high[RESULTS][REGISTERS];
  const Index count = least(CHUNK, p.lanes - first), registers = IS_ALONG ? 1 : blocks(count, W);
  auto each = [&](auto work) { for (int r = 0; r < RESULTS; r++) for (Index k = 0; k < registers; k++) work(low[r][k], high[r][k]); };
  each([](V& a, V& b) { a = b = all(NEUTRAL); });
  const Index begin = i[KEPT] * p.part_turns, end = least(begin + p.part_turns, p.turns);
  seek(i + OUTER, p.limits + OUTER, INNER, begin);
  for (Index turn = begin; turn < end; advance<INNER>(i + OUTER, p.limits + OUTER)) {
    const Index from = IS_ALONG ? i[OUTER + SUMMED] * CHUNK : first;
    row(p, at, i, from, least(from + CHUNK, p.lanes), low);
    if ((++turn - begin) % FAN == 0 || turn == end) each([](V& a, V& b) { b = reduced(b, a), a = all(NEUTRAL); });
  }
  for (int r = 0; r < RESULTS; r++) {
    T* to = result(p, at, i, r);
    if constexpr (IS_ALONG) {
      T total = high[r][0][0];
      for (int lane = 1; lane < W; lane++) total = reduced(total, high[r][0][lane]);
      *to = total;
    } else {
      const Index step = p.result_steps[r];
      for (Index k = 0; k < registers; k++)
        (step == 1 ? store_part<1, T> : store_part<-1, T>)(to + (first + k * W) * step, step, least(W, count - k * W), high[r][k]);
    }
  }
}

extern "C" bool kernel(const P* given, char** at) {
  const P& p = *given;
  share(p, blocks(p.units, p.task_units), [&](Index, Index task, Index&) {
    Index i[OUTER + INNER];
    const Index begin = task * p.task_units, end = least(begin + p.task_units, p.units);
    seek(i, p.limits, OUTER, begin);
    for (Index unit = begin; unit < end; unit++, advance<OUTER>(i, p.limits)) {
      const Index first = i[KEPT + 1] * CHUNK;
      if constexpr (IS_SUM) reduce(p, at, i, first);
      else row(p, at, i, first, least(first + CHUNK, p.lanes), nullptr);
    }
  });
  return true;
}
