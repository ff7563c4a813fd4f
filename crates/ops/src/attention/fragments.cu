// A warp's products on tensor cores. In f32 a number is split into three bf16 parts, which hold all its bits.

constexpr int TILE = 64, THREADS = 2 * TILE, HEAD = (HEAD_WIDTH + 15) / 16 * 16;
constexpr int PARTS = IS_F32 ? 3 : 1, ELEMENT_BYTES = IS_F32 ? 4 : 2, ROW_BYTES = STRIDE * ELEMENT_BYTES;

// A 16 × 16 matrix as four quadrants: upper left, lower left, upper right, lower right. A lane has two
// neighbouring numbers of each.
struct Fragment {
  unsigned parts[PARTS][4];

  void set(int quadrant, float first, float second) {
    EACH(part, PARTS) {
      unsigned pair = parts[part][quadrant] = pack_bf16(first, second);
      first -= low_half(pair), second -= high_half(pair);
    }
  }
};

// A warp's 16 rows of sums. Of each eight columns a lane has two, in two rows eight apart.
template <int COLS>
struct Sums {
  float at[COLS / 8][4];
};

inline int row_of(int entry) { return own_warp() * 16 + own_lane() / 4 + entry / 2 * 8; }
inline int col_of(int block, int entry) { return block * 8 + own_lane() % 4 * 2 + entry % 2; }

// From rows in shared memory, with each quadrant transposed in its place if asked.
template <bool TRANSPOSED>
inline Fragment load_fragment(const char* rows, int row, int col) {
  Fragment fragment;
  if (IS_F32) EACH(quadrant, 4) {
    const float* corner = (const float*)rows + (row + quadrant % 2 * 8) * STRIDE + col + quadrant / 2 * 8;
    int down = TRANSPOSED ? 1 : STRIDE, along = TRANSPOSED ? STRIDE : 1;
    const float* pair = corner + own_lane() / 4 * down + own_lane() % 4 * 2 * along;
    fragment.set(quadrant, pair[0], pair[along]);
  }
  else load_matrices<TRANSPOSED>(fragment.parts[0], rows + (row + own_lane() % 16) * ROW_BYTES + (col + own_lane() / 16 * 8) * 2);
  return fragment;
}

// Takes two quadrants of `right`. The smallest parts go first, and those too small to matter not at all.
inline void multiply(float (&sums)[4], const Fragment& left, const Fragment& right, int upper, int lower) {
  UNROLL for (int order = PARTS - 1; order >= 0; order--)
    EACH(part, order + 1)
      multiply_matrices(sums, left.parts[part], right.parts[order - part][upper], right.parts[order - part][lower]);
}

// The dot product of each of the warp's rows in `own` with each row of `others`.
inline Sums<STEP> dots(const char* own, const char* others) {
  Sums<STEP> sums = {};
  EACH(depth, HEAD / 16) {
    Fragment left = load_fragment<false>(own, own_warp() * 16, 16 * depth);
    EACH(block, STEP / 16) {
      Fragment right = load_fragment<false>(others, 16 * block, 16 * depth);
      EACH(half, 2) multiply(sums.at[2 * block + half], left, right, half, 2 + half);
    }
  }
  return sums;
}

// Adds the rows of `others`, each times its weight.
inline void add_weighted(Sums<HEAD>& sums, const Sums<STEP>& weights, const char* others) {
  EACH(depth, STEP / 16) {
    Fragment left;
    EACH(quadrant, 4) {
      const float* pair = weights.at[2 * depth + quadrant / 2] + quadrant % 2 * 2;
      left.set(quadrant, pair[0], pair[1]);
    }
    EACH(block, HEAD / 16) {
      Fragment right = load_fragment<true>(others, 16 * depth, 16 * block);
      EACH(half, 2) multiply(sums.at[2 * block + half], left, right, 2 * half, 2 * half + 1);
    }
  }
}

// Consecutive rows at consecutive positions, as in tiles.rs.
struct Span { int row, count, position; };

// Starts to copy one head's part of a span to shared memory, with zeros below and beside it.
template <int ROWS>
inline void fetch(char* rows, View source, Span span, int head) {
  const char* corner = source.base + ((long long)span.row * source.stride + head * HEAD_WIDTH) * ELEMENT_BYTES;
  constexpr int CHUNKS = HEAD * ELEMENT_BYTES / 16, FILLED = HEAD_WIDTH * ELEMENT_BYTES;
  if (FILLED % 16 == 0) EACH(pass, (ROWS * CHUNKS + THREADS - 1) / THREADS) {
    int index = pass * THREADS + threadIdx.x, row = index / CHUNKS, byte = index % CHUNKS * 16;
    bool present = row < span.count && byte < FILLED;
    const char* from = corner + (present ? row * source.stride * ELEMENT_BYTES + byte : 0);
    if (ROWS * CHUNKS % THREADS == 0 || row < ROWS) start_copy<16>(rows + row * ROW_BYTES + byte, from, present);
  }
  else for (int index = threadIdx.x; index < ROWS * HEAD; index += THREADS) {
    int row = index / HEAD, col = index % HEAD;
    bool present = row < span.count && col < HEAD_WIDTH;
    float value = present ? load_one(source, span.row + row, head * HEAD_WIDTH + col) : 0;
    store_one({rows, ROWS, HEAD, STRIDE, IS_F32}, row, col, value);
  }
}

// Writes one head's part of a span. The factors are for the lane's two rows.
inline void put(View out, Span span, int head, const Sums<HEAD>& sums, float upper_factor, float lower_factor) {
  out.is_f32 = IS_F32;
  EACH(block, HEAD / 8) EACH(half, 2) {
    int row = row_of(2 * half), col = col_of(block, 0);
    if (row >= span.count || col >= HEAD_WIDTH) continue;
    float factor = half ? lower_factor : upper_factor;
    float first = sums.at[block][2 * half] * factor, second = sums.at[block][2 * half + 1] * factor;
    row += span.row;
    if (!IS_F32 && HEAD_WIDTH % 2 == 0) {
      *(unsigned*)address(out, row, head * HEAD_WIDTH + col) = pack_bf16(first, second);
    } else {
      store_one(out, row, head * HEAD_WIDTH + col, first);
      if (col + 1 < HEAD_WIDTH) store_one(out, row, head * HEAD_WIDTH + col + 1, second);
    }
  }
}
