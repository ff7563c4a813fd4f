// A block takes one token, whose heads share their angles.
KERNEL(turn, 128)(View out, View input, const int* positions, const float* frequencies, int half, int turned_heads,
                  float direction) {
  int row = blockIdx.x, runs = (half + RUN - 1) / RUN;
  float *sines = (float*)shared_memory(), *cosines = sines + half;
  for (int pair = threadIdx.x; pair < half; pair += blockDim.x)
    sincosf(direction * positions[row] * frequencies[pair], sines + pair, cosines + pair);
  __syncthreads();
  for (int task = threadIdx.x; task < input.cols / (2 * half) * runs; task += blockDim.x) {
    int head = task / runs, col = task % runs * RUN, first = 2 * half * head;
    Run x = load(columns(input, first, half), row, col), y = load(columns(input, first + half, half), row, col);
    if (head < turned_heads) EACH(i, RUN) {
      int pair = min(col + i, half - 1);
      float turned = x[i] * cosines[pair] - y[i] * sines[pair];
      y[i] = y[i] * cosines[pair] + x[i] * sines[pair], x[i] = turned;
    }
    store(columns(out, first, half), row, col, x), store(columns(out, first + half, half), row, col, y);
  }
}
