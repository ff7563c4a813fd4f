// A gated input has its factors in the second half of each row.

struct Point { float value, slope; };

inline Point times(float x, Point gate) { return {x * gate.value, gate.value + x * gate.slope}; }

inline Point logistic(float x) {
  float value = reciprocal(1 + exponential(-x));
  return {value, value * (1 - value)};
}

inline Point curve(float x) {
  enum { GELU, GELU_TANH, RELU, SILU, TANH };
  constexpr float SQRT_2_OVER_PI = 0.7978845608f, LINEAR = 2 * SQRT_2_OVER_PI, CUBIC = 0.044715f * LINEAR;
  if (KIND == GELU)
    return times(x, {0.5f + 0.5f * erff(x * 0.7071067812f), 0.5f * SQRT_2_OVER_PI * exponential(-0.5f * x * x)});
  if (KIND == RELU) return times(x, {x > 0 ? 1.f : 0.f, 0});
  if (KIND == SILU) return times(x, logistic(x));
  auto [value, slope] = logistic(KIND == TANH ? 2 * x : x * (LINEAR + CUBIC * x * x));
  return KIND == TANH ? Point{2 * value - 1, 4 * slope} : times(x, {value, slope * (LINEAR + 3 * CUBIC * x * x)});
}

KERNEL(activate, 256)(View out, View input) {
  auto [row, col] = own_run(out.cols);
  if (row >= out.rows) return;
  Run x = load(columns(input, 0, out.cols), row, col), factor;
  if (IS_GATED) factor = load(columns(input, out.cols, out.cols), row, col);
  EACH(i, RUN) x[i] = curve(x[i]).value * (IS_GATED ? factor[i] : 1);
  store(out, row, col, x);
}

KERNEL(activate_backward, 256)(View d_input, View input, View d_output) {
  int width = d_output.cols;
  auto [row, col] = own_run(width);
  if (row >= input.rows) return;
  Run x = load(columns(input, 0, width), row, col), d = load(d_output, row, col), factor, d_factor;
  if (IS_GATED) factor = load(columns(input, width, width), row, col);
  EACH(i, RUN) {
    auto [value, slope] = curve(x[i]);
    d_factor[i] = d[i] * value;
    d[i] *= slope * (IS_GATED ? factor[i] : 1);
  }
  store(columns(d_input, 0, width), row, col, d);
  if (IS_GATED) store(columns(d_input, width, width), row, col, d_factor);
}
