// A block holds one row at a time, a run to each thread.

// Centres the row if the norm is, brings its mean square to 1, and returns one over its deviation.
inline float standardize(Run& x, int col, int width, float epsilon) {
  if (IS_CENTRED) {
    float sum = 0;
    EACH(i, RUN) sum += x[i];
    float mean = across_block<Sum>(sum) / width;
    EACH(i, RUN) x[i] = col + i < width ? x[i] - mean : 0;
  }
  float squares = 0;
  EACH(i, RUN) squares += x[i] * x[i];
  float inverse_deviation = rsqrtf(across_block<Sum>(squares) / width + epsilon);
  EACH(i, RUN) x[i] *= inverse_deviation;
  return inverse_deviation;
}

KERNEL(normalize, THREADS)(View out, View input, View scale, View shift, float epsilon) {
  int row = blockIdx.x, col = threadIdx.x * RUN;
  Run x = load(input, row, col), scales = load(scale, 0, col), shifts = {};
  if (IS_CENTRED) shifts = load(shift, 0, col);
  standardize(x, col, input.cols, epsilon);
  EACH(i, RUN) x[i] = x[i] * scales[i] + shifts[i];
  store(out, row, col, x);
}

// A block's row of `partials` is the scale's gradient over its rows, then the shift's.
KERNEL(normalize_backward, THREADS)(View d_input, View partials, View input, View d_output, View earlier, View scale,
                                 float epsilon) {
  int col = threadIdx.x * RUN, width = input.cols;
  Run scales = load(scale, 0, col), d_scale = {}, d_shift = {};
  for (int row = blockIdx.x; row < input.rows; row += gridDim.x) {
    Run x = load(input, row, col), d = load(d_output, row, col), result = {};
    if (earlier.base) result = load(earlier, row, col);
    float inverse_deviation = standardize(x, col, width, epsilon), sums[1 + IS_CENTRED] = {};
    EACH(i, RUN) {
      d_scale[i] += d[i] * x[i], d_shift[i] += d[i];
      d[i] *= scales[i];
      sums[0] += d[i] * x[i];
      if (IS_CENTRED) sums[IS_CENTRED] += d[i];
    }
    across_block<Sum>(sums);
    float slope = sums[0] / width, mean = IS_CENTRED ? sums[IS_CENTRED] / width : 0;
    EACH(i, RUN) result[i] += (d[i] - mean - x[i] * slope) * inverse_deviation;
    store(d_input, row, col, result);
  }
  store(columns(partials, 0, width), blockIdx.x, col, d_scale);
  if (IS_CENTRED) store(columns(partials, width, width), blockIdx.x, col, d_shift);
}
