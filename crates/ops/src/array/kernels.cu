int named(const int* ids, int row) { return ids ? ids[row] : row; }

KERNEL(assign_rows, 256)(int count, View out, const int* out_ids, View first, const int* first_ids,
                         View second, const int* second_ids) {
  auto [row, col] = own_run(out.cols);
  if (row >= count) return;
  Run sum = load(first, named(first_ids, row), col);
  if (second.base) sum += load(second, named(second_ids, row), col);
  store(out, named(out_ids, row), col, sum);
}

struct Group { int place, start, end; };

KERNEL(scatter_rows, 256)(int count, View table, const Group* groups, const int* order, View source) {
  auto [index, col] = own_run(table.cols);
  if (index >= count) return;
  Group group = groups[index];
  Run sum = load(table, group.place, col);
  for (int member = group.start; member < group.end; member++) sum += load(source, order[member], col);
  store(table, group.place, col, sum);
}

// A block sums one band of rows over a strip four runs wide.
KERNEL(sum_rows, 256)(View out, View source, int band, int adds) {
  constexpr int RUNS = 4, LANES = 256 / RUNS, STRIP = RUNS * RUN;
  int strips = (source.cols + STRIP - 1) / STRIP, out_row = blockIdx.x / strips;
  int strip = blockIdx.x % strips * STRIP, col = strip + threadIdx.x % RUNS * RUN;
  int end = min(source.rows, (out_row + 1) * band);
  Run sum = {};
  for (int row = out_row * band + threadIdx.x / RUNS; row < end; row += LANES) sum += load(source, row, col);
  ((Run*)shared_memory())[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= STRIP || strip + (int)threadIdx.x >= out.cols) return;
  float* place = (float*)address(out, out_row, strip + threadIdx.x);
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += ((float*)shared_memory())[lane * STRIP + threadIdx.x];
  *place = adds ? *place + total : total;
}
