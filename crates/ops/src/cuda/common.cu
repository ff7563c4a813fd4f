// What all kernels share. A thread works on a run of neighbouring numbers, in f32 whatever they are stored as.

constexpr int RUN = 8, WARP = 32;
constexpr float LOG2_E = 1.4426950408889634f, LOWEST = -3e38f;

// As `View` in buffer.rs.
struct View {
  char* base;
  int rows, cols, stride, is_f32;
};

struct Run {
  float at[RUN];
  float& operator[](int index) { return at[index]; }
};

#define EACH(index, count) UNROLL for (int index = 0; index < (count); index++)

inline void operator+=(Run& sum, Run term) { EACH(i, RUN) sum[i] += term[i]; }

inline float low_half(unsigned pair) { return __uint_as_float(pair << 16); }
inline float high_half(unsigned pair) { return __uint_as_float(pair & 0xffff0000); }
inline float exponential(float x) { return power_of_two(x * LOG2_E); }

inline char* address(View view, int row, int col) {
  return view.base + (((long long)row * view.stride + col) << (1 + view.is_f32));
}

inline View columns(View view, int first, int count) {
  return {address(view, 0, first), view.rows, count, view.stride, view.is_f32};
}

inline float load_one(View view, int row, int col) {
  char* place = address(view, row, col);
  return view.is_f32 ? *(float*)place : low_half(*(unsigned short*)place);
}

inline void store_one(View view, int row, int col, float value) {
  char* place = address(view, row, col);
  if (view.is_f32) *(float*)place = value;
  else *(unsigned short*)place = pack_bf16(value, 0);
}

inline bool is_whole(View view, const char* place, int col) {
  return col + RUN <= view.cols && (unsigned long long)place % 16 == 0;
}

// Columns past the view's end read as `absent`.
inline Run load(View view, int row, int col, float absent = 0) {
  const char* place = address(view, row, col);
  Run run;
  if (!is_whole(view, place, col)) {
    EACH(i, RUN) run[i] = col + i < view.cols ? load_one(view, row, col + i) : absent;
  } else if (view.is_f32) {
    float4 a = ((const float4*)place)[0], b = ((const float4*)place)[1];
    run = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  } else {
    uint4 a = *(const uint4*)place;
    run = {low_half(a.x), high_half(a.x), low_half(a.y), high_half(a.y),
           low_half(a.z), high_half(a.z), low_half(a.w), high_half(a.w)};
  }
  return run;
}

// Columns past the view's end are left out.
inline void store(View view, int row, int col, Run run) {
  char* place = address(view, row, col);
  if (!is_whole(view, place, col)) {
    EACH(i, RUN) if (col + i < view.cols) store_one(view, row, col + i, run[i]);
  } else if (view.is_f32) {
    ((float4*)place)[0] = {run[0], run[1], run[2], run[3]};
    ((float4*)place)[1] = {run[4], run[5], run[6], run[7]};
  } else {
    *(uint4*)place = {pack_bf16(run[0], run[1]), pack_bf16(run[2], run[3]),
                      pack_bf16(run[4], run[5]), pack_bf16(run[6], run[7])};
  }
}

struct Place { int row, col; };

// This thread's run in a `Grid::over`. The last block has threads past the last row.
inline Place own_run(int cols) {
  unsigned runs = (cols + RUN - 1) / RUN, index = blockIdx.x * blockDim.x + threadIdx.x;
  return {(int)(index / runs), (int)(index % runs * RUN)};
}

inline int own_lane() { return threadIdx.x % WARP; }
inline int own_warp() { return threadIdx.x / WARP; }

struct Sum {
  static constexpr float NEUTRAL = 0;
  static float of(float a, float b) { return a + b; }
};

struct Max {
  static constexpr float NEUTRAL = LOWEST;
  static float of(float a, float b) { return fmaxf(a, b); }
};

// Combines the values of each group of neighbouring lanes, and gives all of them the result.
template <class Combine, int LANES = WARP>
inline float across_lanes(float value) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2)
    value = Combine::of(value, from_lane(value, own_lane() ^ distance));
  return value;
}

// Likewise for the whole block, through the start of shared memory: a warp's worth of floats for each value.
template <class Combine, int N>
inline void across_block(float (&values)[N]) {
  EACH(i, N) values[i] = across_lanes<Combine>(values[i]);
  if (blockDim.x == WARP) return;
  float* partials = (float*)shared_memory();
  __syncthreads();
  if (own_lane() == 0) EACH(i, N) partials[i * WARP + own_warp()] = values[i];
  __syncthreads();
  bool has_warp = own_lane() * WARP < (int)blockDim.x;
  EACH(i, N) values[i] = across_lanes<Combine>(has_warp ? partials[i * WARP + own_lane()] : Combine::NEUTRAL);
}

template <class Combine>
inline float across_block(float value) {
  float values[1] = {value};
  across_block<Combine>(values);
  return values[0];
}
