// All time steps of one recurrent layer. The weights of the hidden state are read where they lie.
// A step reads the result of the one before, so its units can be shared among threads.

enum Kind { RNN_TANH, RNN_RELU, GRU, LSTM };  // As in layers/recurrence.py.
constexpr int MOST_ROWS = 4;

struct Direction { const float *gates, *weights, *bias, *hidden_bias; };
struct Step { const float *gates, *hidden, *cell; Index hidden_step; float *out, *next_cell; };

// The products of R rows with W weight rows. Those beyond the last `units` repeat the last one.
template <int R> INLINE void multiply(const P& p, const float* const* rows, const float* weights, Index units, float (*sums)[W]) {
  constexpr int C = W / R;
  for (int first = 0; first < W; first += C) {
    const float* from[C];
    UNROLLED for (int j = 0; j < C; j++) from[j] = weights + least(first + j, units - 1) * p.units;
    V sum[W] = {};
    Index k = 0;
    for (; k + W <= p.units; k += W)
      UNROLLED for (int j = 0; j < C; j++) {
        const V weight = L::load(from[j] + k);
        UNROLLED for (int i = 0; i < R; i++) sum[i * C + j] += L::load(rows[i] + k) * weight;
      }
    if (k < p.units)
      UNROLLED for (int j = 0; j < C; j++) {
        const V weight = load_first(from[j] + k, p.units - k);
        UNROLLED for (int i = 0; i < R; i++) sum[i * C + j] += load_first(rows[i] + k, p.units - k) * weight;
      }
    const V all_sums = totals(sum);
    UNROLLED for (int i = 0; i < R; i++) __builtin_memcpy(sums[i] + first, (const float*)&all_sums + i * C, C * sizeof(float));
  }
}

INLINE V sigmoid(V x) { return activated(SIGMOID, 0, x); }

// W units of one row, from the sums of their gates.
INLINE void finish(const P& p, const Direction& d, const Step& s, Index row, Index unit, const float (*sums)[MOST_ROWS][W], int i) {
  const Index count = p.units - unit;
  auto given = [&](int gate) {
    const Index at = gate * p.units + unit;
    return load_first(s.gates + row * p.gates_steps[1] + at, count) + (d.bias ? load_first(d.bias + at, count) : V{});
  };
  auto summed = [&](int gate) {
    return L::load(sums[gate][i]) + (d.bias ? load_first(d.hidden_bias + gate * p.units + unit, count) : V{});
  };
  const V first = given(0) + summed(0);
  V hidden;
  if (p.kind == LSTM) {
    const V kept = sigmoid(given(1) + summed(1)) * load_first(s.cell + row * p.units + unit, count);
    const V cell = kept + sigmoid(first) * hyperbolic_tangent(given(2) + summed(2));
    store_first(s.next_cell + row * p.units + unit, cell, count);
    hidden = sigmoid(given(3) + summed(3)) * hyperbolic_tangent(cell);
  } else if (p.kind == GRU) {
    const V fresh = hyperbolic_tangent(given(2) + summed(2) * sigmoid(first));
    hidden = (load_first(s.hidden + row * s.hidden_step + unit, count) - fresh) * sigmoid(given(1) + summed(1)) + fresh;
  } else {
    hidden = p.kind == RNN_TANH ? hyperbolic_tangent(first) : larger(V{}, first);
  }
  store_first(s.out + row * p.directions * p.units + unit, hidden, count);
}

template <int R> NOINLINE void advance(const P& p, const Direction& d, const Step& s, Index row, Index count, Index unit) {
  const float* rows[R];
  float sums[4][MOST_ROWS][W];
  UNROLLED for (int i = 0; i < R; i++) rows[i] = s.hidden + (row + least(i, count - 1)) * s.hidden_step;
  for (Index gate = 0; gate < p.gates; gate++) multiply<R>(p, rows, d.weights + (gate * p.units + unit) * p.units, p.units - unit, sums[gate]);
  for (int i = 0; i < count; i++) finish(p, d, s, row + i, unit, sums, i);
}

static bool run(const P& p, const float* gates, const float* weights, const float* bias, const float* hidden_bias,
                const float* gates_back, const float* weights_back, const float* bias_back, const float* hidden_bias_back,
                const float* first_hidden, const float* first_cell, float* last_hidden, float* last_cell, float* out) {
  const Direction directions[2] = {{gates, weights, bias, hidden_bias}, {gates_back, weights_back, bias_back, hidden_bias_back}};
  const Index width = p.directions * p.units, row_blocks = blocks(p.batch, p.block_rows), groups = blocks(p.units, W);
  // A task has one direction, a block of rows, and one of `parts` parts of the units.
  auto work = [&](Index task, Index turn) {
    const Index part = task % p.parts, row = task / p.parts % row_blocks * p.block_rows, way = task / p.parts / row_blocks;
    const Index time = way ? p.steps - 1 - turn : turn, state = way * p.batch * p.units, end = least(p.batch, row + p.block_rows);
    float* now = out + time * p.batch * width + way * p.units;
    const Direction& d = directions[way];
    const float* hidden = turn ? now + (way ? 1 : -1) * p.batch * width : first_hidden + state;
    const Step s = {d.gates + time * p.gates_steps[0], hidden, (turn ? last_cell : first_cell) + state, turn ? width : p.units, now, last_cell + state};
    const Index low = groups * part / p.parts, high = groups * (part + 1) / p.parts;
    for (Index group = low; group < high; group++) {
      // The weights that were read last are still in the nearest cache, so every other step starts there.
      const Index unit = (turn % 2 ? low + high - 1 - group : group) * W;
      for (Index at = row; at < end; at += MOST_ROWS) {
        const Index count = least(MOST_ROWS, end - at);
        (count == 1 ? advance<1> : count == 2 ? advance<2> : advance<MOST_ROWS>)(p, d, s, at, count, unit);
      }
      for (Index at = row; turn == p.steps - 1 && at < end; at++)
        store_first(last_hidden + state + at * p.units + unit, load_first(now + at * width + unit, p.units - unit), p.units - unit);
    }
  };
  const Index tasks = p.directions * row_blocks * p.parts;
  if (p.parts == 1)
    share(p, tasks, [&](Index, Index task, Index&) {
      for (Index turn = 0; turn < p.steps; turn++) work(task, turn);
    });
  else
    for (Index turn = 0; turn < p.steps; turn++) share(p, tasks, [&](Index, Index task, Index&) { work(task, turn); });
  return true;
}
