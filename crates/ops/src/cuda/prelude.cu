// All inline PTX. The emulator has its own form of each of these, so only a real GPU checks this file.

#define KERNEL(name, threads) extern "C" __global__ void __launch_bounds__(threads) name
#define UNROLL _Pragma("unroll")

extern __shared__ __align__(16) char block_memory[];
inline char* shared_memory() { return block_memory; }

// Rounds to the nearest; `low` takes the lower address.
inline unsigned pack_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

inline float reciprocal(float value) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

// The value that another lane of the warp passes.
inline float from_lane(float value, int lane) { return __shfl_sync(0xffffffff, value, lane); }

// Starts a copy of 8 or 16 bytes to shared memory, or of zeros if the source is not `present`.
template <int BYTES>
inline void start_copy(void* to, const void* from, bool present) {
  unsigned place = __cvta_generic_to_shared(to), size = present ? BYTES : 0;
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(size) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(place), "l"(from), "r"(size) : "memory");
}

// Waits for this thread's own copies.
inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lane l names row l % 8 of the 8 × 8 bf16 matrix l / 8, and gets the pair at row l / 4, column 2 × (l % 4)
// of each of the four, or of its transpose.
template <bool TRANSPOSED>
inline void load_matrices(unsigned (&pairs)[4], const void* row) {
  unsigned place = __cvta_generic_to_shared(row);
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(place) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(place) : "memory");
}

// The warp adds a 16 × 16 matrix times a 16 × 8 one to `sums`, each spread over the lanes as PTX defines.
inline void multiply_matrices(float (&sums)[4], const unsigned (&left)[4], unsigned upper, unsigned lower) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower));
}
