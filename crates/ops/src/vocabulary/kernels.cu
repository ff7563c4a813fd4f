// A block takes one row of logits. A token's weight is its probability times the row's total; the largest is 1.

#define EACH_RUN(col, view) for (int col = threadIdx.x * RUN; col < view.cols; col += blockDim.x * RUN)

struct Softmax {
  float peak, sharpness, total;

  // In one pass over the row.
  Softmax(View logits, float sharpness) : peak(LOWEST), sharpness(sharpness), total(0) {
    EACH_RUN(col, logits) {
      Run x = load(logits, blockIdx.x, col, LOWEST);
      float higher = peak;
      EACH(i, RUN) higher = fmaxf(higher, x[i]);
      raise_to(higher);
      EACH(i, RUN) total += weight(x[i]);
    }
    raise_to(across_block<Max>(peak));
    total = across_block<Sum>(total);
  }

  void raise_to(float higher) {
    total *= exponential((peak - higher) * sharpness);
    peak = higher;
  }

  float log_weight(float logit) { return (logit - peak) * sharpness; }
  float weight(float logit) { return exponential(log_weight(logit)); }
};

// `errors` may be wider than the logits, and gets zeros there.
KERNEL(score, 1024)(View log_probs, View errors, View logits, const int* targets, float sharpness) {
  int row = blockIdx.x, target = targets[row];
  Softmax softmax(logits, sharpness);
  if (threadIdx.x == 0) store_one(log_probs, row, 0, softmax.log_weight(load_one(logits, row, target)) - logf(softmax.total));
  float share = 1 / softmax.total;
  EACH_RUN(col, errors) {
    Run x = load(logits, row, col, LOWEST);
    EACH(i, RUN) x[i] = softmax.weight(x[i]) * share - (col + i == target);
    store(errors, row, col, x);
  }
}

KERNEL(scale_rows, 256)(View out, View input, View factors, float scale) {
  auto [row, col] = own_run(out.cols);
  if (row >= out.rows) return;
  Run x = load(input, row, col);
  float factor = load_one(factors, row, 0) * scale;
  EACH(i, RUN) x[i] *= factor;
  store(out, row, col, x);
}

KERNEL(diverge, 1024)(View out, View ours, View theirs, float sharpness) {
  Softmax our(ours, sharpness), their(theirs, sharpness);
  float sum = 0;
  EACH_RUN(col, ours) {
    Run x = load(ours, blockIdx.x, col), y = load(theirs, blockIdx.x, col);
    EACH(i, RUN) if (col + i < ours.cols) sum += our.weight(x[i]) * (our.log_weight(x[i]) - their.log_weight(y[i]));
  }
  sum = across_block<Sum>(sum);
  if (threadIdx.x == 0) store_one(out, blockIdx.x, 0, sum / our.total + logf(their.total / our.total));
}

// Orders tokens by weight, and among equals with the lower id higher.
using Rank = unsigned long long;
constexpr int ID_BITS = 24;
inline Rank rank_of(float weight, int token) { return (Rank)__float_as_uint(weight) << ID_BITS | ((1 << ID_BITS) - 1 - token); }

// The tokens of rank `floor` and above.
struct Kept { Rank floor; float count, mass; };

// Narrows `kept` to the fewest top tokens that reach `count` or `mass`. Each pass over the row tries three floors.
inline Kept narrow(View logits, Softmax softmax, Kept kept, float count, float mass) {
  constexpr int TRIES = 3;
  // The tokens from this rank up are too few.
  Rank ceiling = rank_of(2, 0);
  float too_few = 0;
  while (kept.count - too_few > 1 && kept.count != count) {
    Rank floors[TRIES];
    float sums[2 * TRIES] = {};
    EACH(attempt, TRIES) floors[attempt] = kept.floor + (ceiling - kept.floor) * (attempt + 1) / (TRIES + 1);
    EACH_RUN(col, logits) {
      Run x = load(logits, blockIdx.x, col);
      EACH(i, RUN) {
        float weight = softmax.weight(x[i]);
        Rank rank = rank_of(weight, col + i);
        EACH(attempt, TRIES)
          if (rank >= floors[attempt] && col + i < logits.cols) sums[2 * attempt] += 1, sums[2 * attempt + 1] += weight;
      }
    }
    across_block<Sum>(sums);
    EACH(attempt, TRIES) {
      Kept tried = {floors[attempt], sums[2 * attempt], sums[2 * attempt + 1]};
      if (tried.count >= count || tried.mass >= mass) kept = tried;
      else if (tried.floor < ceiling) ceiling = tried.floor, too_few = tried.count;
    }
  }
  return kept;
}

inline Kept top_tokens(View logits, Softmax softmax, int count) {
  Kept all = {0, (float)logits.cols, softmax.total};
  return count < logits.cols ? narrow(logits, softmax, all, count, -LOWEST) : all;
}

struct Drawn { int token, kept; };

KERNEL(score_filtered, 1024)(View out, View logits, const Drawn* draws, float sharpness) {
  auto [token, count] = draws[blockIdx.x];
  Softmax softmax(logits, sharpness);
  float mass = softmax.total < -LOWEST ? top_tokens(logits, softmax, count).mass : softmax.total;
  if (threadIdx.x == 0) store_one(out, blockIdx.x, 0, softmax.log_weight(load_one(logits, blockIdx.x, token)) - logf(mass));
}

// The sum of the values of the threads before this one.
inline float sum_before(float value) {
  float running = value;
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    float earlier = from_lane(running, own_lane() - distance);
    if (own_lane() >= distance) running += earlier;
  }
  float* warps = (float*)shared_memory();
  __syncthreads();
  if (own_lane() == WARP - 1) warps[own_warp()] = running;
  __syncthreads();
  float in_warp = from_lane(running, own_lane() - 1), before = 0;
  for (int warp = 0; warp < own_warp(); warp++) before += warps[warp];
  return own_lane() ? before + in_warp : before;
}

// A row of `out` has the fields of `Draw` in mod.rs. Its log-probability is not finite if the logits are not.
KERNEL(draw, 1024)(View out, View logits, const float* uniforms, float sharpness, int top_k, float top_p) {
  int row = blockIdx.x;
  Softmax softmax(logits, sharpness);
  if (!(softmax.total > 0 && softmax.total < -LOWEST)) {
    if (threadIdx.x < 5) store_one(out, row, threadIdx.x, logf(0));
    return;
  }
  Kept kept = top_tokens(logits, softmax, top_k);
  if (top_p <= 1) kept = narrow(logits, softmax, kept, -LOWEST, top_p * kept.mass);

  // From here a thread has consecutive tokens, so that the threads' sums are in the order of the ids.
  int share = ((logits.cols + RUN - 1) / RUN + blockDim.x - 1) / blockDim.x * RUN;
  auto each_own_token = [&](auto visit) {
    for (int col = threadIdx.x * share; col < min(logits.cols, ((int)threadIdx.x + 1) * share); col += RUN) {
      Run x = load(logits, row, col, LOWEST);
      EACH(i, RUN)
        if (float weight = softmax.weight(x[i]); weight > 0) visit(col + i, x[i], weight, rank_of(weight, col + i) >= kept.floor);
    }
  };
  float mass = 0, moment = 0;
  each_own_token([&](int, float logit, float weight, bool is_kept) {
    mass += is_kept ? weight : 0, moment += weight * softmax.log_weight(logit);
  });
  moment = across_block<Sum>(moment);
  // Rounding can leave the target past the end; it then falls on the last token that is kept.
  float before = sum_before(mass), target = uniforms[row] * kept.mass;
  if (across_block<Max>(mass > 0 && before <= target ? (float)threadIdx.x : -1) != threadIdx.x) return;
  int drawn = 0;
  each_own_token([&](int token, float, float weight, bool is_kept) {
    if (is_kept && before <= target) drawn = token, before += weight;
  });
  float log_weight = softmax.log_weight(load_one(logits, row, drawn)), log_total = logf(softmax.total);
  store(out, row, 0, {(float)drawn, log_weight - log_total, log_weight - logf(kept.mass), kept.count, log_total - moment / softmax.total});
}
