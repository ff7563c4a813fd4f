
// A block keeps one head of one tile, 16 rows to a warp, and streams the other side past it a step at a time.
// Scores are in powers of two. `figures` has, for each query and head, the logarithm of its softmax's total
// and, once `query_gradients` has run, the dot product of its output and that output's gradient.

struct Tile { Span own; int first_span, end_span; };

// Goes through a tile's spans a step at a time.
struct Walk {
  const Span *span, *end;
  int taken;

  bool has_more() { return span < end; }

  Span take() {
    Span whole = *span, step = {whole.row + taken, min(STEP, whole.count - taken), whole.position + taken};
    taken += STEP;
    if (taken >= whole.count) span++, taken = 0;
    return step;
  }
};

struct Work {
  int tile, head;
  Span own;
  Walk walk;

  Work(const int* table, int heads) : tile(blockIdx.x / heads), head(blockIdx.x % heads) {
    const Tile* tiles = (const Tile*)(table + 1);
    const Span* spans = (const Span*)(tiles + table[0]);
    own = tiles[tile].own, walk = {spans + tiles[tile].first_span, spans + tiles[tile].end_span, 0};
  }

  bool has_rows_for_warp() { return own_warp() * 16 < own.count; }
};

// Shared memory: the block's own tiles, then two turns of two steps each, so that one loads while the other is used.
template <int OWN>
struct Stage {
  static char* own(int index) { return shared_memory() + index * TILE * ROW_BYTES; }
  static char* step(int turn, int index) { return own(OWN) + (2 * turn + index) * STEP * ROW_BYTES; }
  static float2* figures(int turn) { return (float2*)step(2, 0) + turn * STEP; }
  // By a key's offset from its query.
  static float* biases() { return (float*)figures(2) + REACH; }
  static float* slopes() { return biases() + REACH + 1; }
};

inline int within_reach(int offset) { return max(-REACH, min(REACH, offset)); }

inline void fetch_biases(float* biases, View table, const int* buckets, int head) {
  if (REACH)
    for (int index = threadIdx.x; index <= 2 * REACH; index += THREADS)
      biases[index - REACH] = LOG2_E * load_one(table, buckets[index], head);
}

// Scaled, biased and masked.
template <bool OWNS_KEYS>
inline Sums<STEP> scores(const char* own_rows, const char* other_rows, Span own, Span others, float scale, bool causal,
                         const float* biases) {
  Sums<STEP> sums = dots(own_rows, other_rows);
  auto offset = [&](int row, int col) {
    int ahead = others.position + col - own.position - row;
    return OWNS_KEYS ? -ahead : ahead;
  };
  EACH(block, STEP / 8) EACH(entry, 4) {
    sums.at[block][entry] *= scale * LOG2_E;
    if (REACH) sums.at[block][entry] += biases[within_reach(offset(row_of(entry), col_of(block, entry)))];
  }
  int farthest = OWNS_KEYS ? offset(own_warp() * 16 + 15, 0) : offset(own_warp() * 16, STEP - 1);
  if (others.count < STEP || (causal && farthest > 0)) EACH(block, STEP / 8) EACH(entry, 4) {
    int col = col_of(block, entry);
    if (col >= others.count || (causal && offset(row_of(entry), col) > 0)) sums.at[block][entry] = LOWEST;
  }
  return sums;
}

// Calls `use` with each step of keys and values, and with the turn that holds it.
template <class Stage, class Use>
inline void stream_keys(Work& work, int heads, View memory, Use use) {
  int key_heads = memory.cols / (2 * HEAD_WIDTH), key_head = work.head / (heads / key_heads);
  auto start = [&](int turn) {
    if (!work.walk.has_more()) return Span{};
    Span keys = work.walk.take();
    EACH(index, 2) fetch<STEP>(Stage::step(turn, index), memory, keys, index * key_heads + key_head);
    return keys;
  };
  Span keys = start(0);
  for (int turn = 0; keys.count; turn ^= 1) {
    finish_copies();
    __syncthreads();
    Span next = start(turn ^ 1);
    use(keys, turn);
    keys = next;
  }
}

KERNEL(attend, THREADS)(const int* table, View queries, View memory, View bias, const int* buckets, float scale,
                        int causal, View figures, View out) {
  using Shared = Stage<1>;
  int heads = queries.cols / HEAD_WIDTH;
  Work work(table, heads);
  fetch<TILE>(Shared::own(0), queries, work.own, work.head);
  fetch_biases(Shared::biases(), bias, buckets, work.head);
  Sums<HEAD> mixed = {};
  float peaks[2] = {LOWEST, LOWEST}, totals[2] = {};
  stream_keys<Shared>(work, heads, memory, [&](Span keys, int turn) {
    if (!work.has_rows_for_warp()) return;
    auto weights = scores<false>(Shared::own(0), Shared::step(turn, 0), work.own, keys, scale, causal, Shared::biases());
    EACH(half, 2) {
      float peak = peaks[half];
      EACH(block, STEP / 8) EACH(i, 2) peak = fmaxf(peak, weights.at[block][2 * half + i]);
      peak = across_lanes<Max, 4>(peak);
      float fading = power_of_two(peaks[half] - peak);
      peaks[half] = peak, totals[half] *= fading;
      EACH(block, HEAD / 8) EACH(i, 2) mixed.at[block][2 * half + i] *= fading;
      EACH(block, STEP / 8) EACH(i, 2) {
        float& weight = weights.at[block][2 * half + i];
        totals[half] += weight = power_of_two(weight - peak);
      }
    }
    add_weighted(mixed, weights, Shared::step(turn, 1));
  });
  EACH(half, 2) {
    totals[half] = across_lanes<Sum, 4>(totals[half]);
    int row = row_of(2 * half);
    if (row < work.own.count && own_lane() % 4 == 0)
      store_one(figures, work.own.row + row, 2 * work.head, peaks[half] + log2f(totals[half]));
  }
  put(out, work.own, work.head, mixed, 1 / totals[0], 1 / totals[1]);
}

// Each diagonal of a step's score gradients has one offset. Returns their sum for the thread's own bucket.
inline float bucket_sum(float* slopes, const Sums<STEP>& d_scores, int first_offset, const int* buckets) {
  constexpr int DIAGONALS = TILE + STEP - 1;
  float* diagonals = slopes + TILE * (STEP + 1);
  EACH(block, STEP / 8) EACH(entry, 4) slopes[row_of(entry) * (STEP + 1) + col_of(block, entry)] = d_scores.at[block][entry];
  __syncthreads();
  if (int diagonal = threadIdx.x; diagonal < DIAGONALS) {
    float sum = 0;
    for (int row = 0; row < TILE; row++)
      if (int col = row + diagonal - (TILE - 1); col >= 0 && col < STEP) sum += slopes[row * (STEP + 1) + col];
    diagonals[diagonal] = sum;
  }
  __syncthreads();
  float sum = 0;
  for (int diagonal = 0; diagonal < DIAGONALS; diagonal++)
    if (buckets[REACH + within_reach(first_offset + diagonal - (TILE - 1))] == (int)threadIdx.x) sum += diagonals[diagonal];
  return sum;
}

// A tile's row of `d_biases` is its part of the bias table's gradient.
KERNEL(query_gradients, THREADS)(const int* table, View queries, View memory, View bias, const int* buckets, float scale,
                                 int causal, View figures, View out, View d_out, View d_queries, View d_biases) {
  using Shared = Stage<2>;
  int heads = queries.cols / HEAD_WIDTH;
  Work work(table, heads);
  fetch<TILE>(Shared::own(0), queries, work.own, work.head);
  fetch<TILE>(Shared::own(1), d_out, work.own, work.head);
  fetch_biases(Shared::biases(), bias, buckets, work.head);

  float log_totals[2] = {}, means[2] = {};
  EACH(half, 2) {
    int row = work.own.row + row_of(2 * half), first = work.head * HEAD_WIDTH;
    bool is_own = row_of(2 * half) < work.own.count;
    if (is_own) {
      log_totals[half] = load_one(figures, row, 2 * work.head);
      for (int col = own_lane() % 4 * RUN; col < HEAD_WIDTH; col += 4 * RUN) {
        Run x = load(columns(out, first, HEAD_WIDTH), row, col), d = load(columns(d_out, first, HEAD_WIDTH), row, col);
        EACH(i, RUN) means[half] += x[i] * d[i];
      }
    }
    means[half] = across_lanes<Sum, 4>(means[half]);
    if (is_own && own_lane() % 4 == 0) store_one(figures, row, 2 * work.head + 1, means[half]);
  }

  Sums<HEAD> sums = {};
  float d_bias = 0;
  stream_keys<Shared>(work, heads, memory, [&](Span keys, int turn) {
    Sums<STEP> d_scores = {};
    if (work.has_rows_for_warp()) {
      d_scores = scores<false>(Shared::own(0), Shared::step(turn, 0), work.own, keys, scale, causal, Shared::biases());
      auto d_weights = dots(Shared::own(1), Shared::step(turn, 1));
      EACH(block, STEP / 8) EACH(entry, 4) {
        float& score = d_scores.at[block][entry];
        score = power_of_two(score - log_totals[entry / 2]) * (d_weights.at[block][entry] - means[entry / 2]);
      }
      add_weighted(sums, d_scores, Shared::step(turn, 0));
    }
    if (REACH && d_biases.base) d_bias += bucket_sum(Shared::slopes(), d_scores, keys.position - work.own.position, buckets);
  });
  put(d_queries, work.own, work.head, sums, scale, scale);
  if (REACH && d_biases.base && (int)threadIdx.x < bias.rows) store_one(d_biases, work.tile, threadIdx.x * heads + work.head, d_bias);
}

KERNEL(key_gradients, THREADS)(const int* table, View queries, View memory, View bias, const int* buckets, float scale,
                               int causal, View figures, View d_out, View d_memory) {
  using Shared = Stage<2>;
  int key_heads = memory.cols / (2 * HEAD_WIDTH), group = queries.cols / HEAD_WIDTH / key_heads;
  Work work(table, key_heads);
  EACH(index, 2) fetch<TILE>(Shared::own(index), memory, work.own, index * key_heads + work.head);
  Sums<HEAD> d_keys = {}, d_values = {};
  for (int head = work.head * group; head < (work.head + 1) * group; head++) {
    Walk walk = work.walk;
    auto start = [&](int turn) {
      if (!walk.has_more()) return Span{};
      Span step = walk.take();
      fetch<STEP>(Shared::step(turn, 0), queries, step, head);
      fetch<STEP>(Shared::step(turn, 1), d_out, step, head);
      if (int row = threadIdx.x; row < STEP)
        start_copy<8>(Shared::figures(turn) + row, address(figures, step.row + min(row, step.count - 1), 2 * head), true);
      return step;
    };
    __syncthreads();
    fetch_biases(Shared::biases(), bias, buckets, head);
    Span step = start(0);
    for (int turn = 0; step.count; turn ^= 1) {
      finish_copies();
      __syncthreads();
      Span next = start(turn ^ 1);
      if (work.has_rows_for_warp()) {
        auto weights = scores<true>(Shared::own(0), Shared::step(turn, 0), work.own, step, scale, causal, Shared::biases());
        auto d_scores = dots(Shared::own(1), Shared::step(turn, 1));
        EACH(block, STEP / 8) EACH(entry, 4) {
          auto [log_total, mean] = Shared::figures(turn)[col_of(block, entry)];
          float weight = weights.at[block][entry] = power_of_two(weights.at[block][entry] - log_total);
          d_scores.at[block][entry] = weight * (d_scores.at[block][entry] - mean);
        }
        add_weighted(d_values, weights, Shared::step(turn, 1));
        add_weighted(d_keys, d_scores, Shared::step(turn, 0));
      }
      step = next;
    }
  }
  put(d_memory, work.own, work.head, d_keys, scale, scale);
  put(d_memory, work.own, key_heads + work.head, d_values, 1, 1);
}
