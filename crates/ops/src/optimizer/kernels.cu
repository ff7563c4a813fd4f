// Each view here is one long row.

KERNEL(sum_squares, 256)(View partials, View numbers) {
  float total = 0;
  for (int col = (blockIdx.x * blockDim.x + threadIdx.x) * RUN; col < numbers.cols; col += gridDim.x * blockDim.x * RUN) {
    Run x = load(numbers, 0, col);
    EACH(i, RUN) total += x[i] * x[i];
  }
  total = across_block<Sum>(total);
  if (threadIdx.x == 0) store_one(partials, 0, blockIdx.x, total);
}

// The coefficients are those of `Update` in mod.rs.
KERNEL(update_weights, 256)(View masters, View narrow, View gradients, View means, View squares, float gradient_scale,
                            float coupled_decay, float retained, float mean_rate, float square_rate, float step_size,
                            float root_correction, float epsilon) {
  auto [row, col] = own_run(masters.cols);
  if (row > 0) return;
  Run weight = load(masters, 0, col), gradient = load(gradients, 0, col);
  Run mean = load(means, 0, col), square = load(squares, 0, col);
  EACH(i, RUN) {
    float slope = weight[i] * coupled_decay + gradient[i] * gradient_scale;
    mean[i] += (slope - mean[i]) * mean_rate;
    square[i] += (slope * slope - square[i]) * square_rate;
    weight[i] = weight[i] * retained - step_size * mean[i] / (sqrtf(square[i]) * root_correction + epsilon);
  }
  store(masters, 0, col, weight), store(gradients, 0, col, {});
  store(means, 0, col, mean), store(squares, 0, col, square);
  if (narrow.base) store(narrow, 0, col, weight);
}
