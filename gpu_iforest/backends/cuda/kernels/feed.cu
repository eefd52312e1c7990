// The whole numbers that a map's matmul takes, one thread a row: `values` is (INPUTS, rows).
// `sizes` is (2, rows): the sums of a row's magnitudes and of its slopes', or NaN for a row with no reading.
// Defines: INPUTS, LIMIT, GRID, and BRIDGED (a gap lies on the line between its neighbours; else it is 0).

__device__ inline double standardised(const Input& input, long long row, int feature, const double* scaling) {
  return clipped((input.at(row, feature) - scaling[feature]) * scaling[INPUTS + feature], LIMIT);
}

extern "C" __global__ __launch_bounds__(THREADS) void feed(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles, const Model*,
    const double* __restrict__ scaling, double* __restrict__ sizes, double* __restrict__ values) {
  const Input input{x, rows, row_stride, feature_stride, doubles != 0};
  const long long row = first_row() + threadIdx.x;
  if (row >= rows) return;
  int before = -1, after = 0;  // the readings on either side of a gap
  double left = 0, right = 0, last = 0, size = 0, slopes = 0;
#pragma unroll 1
  for (int feature = 0; feature < INPUTS; ++feature) {
    double value = standardised(input, row, feature, scaling);
    if (value == value) {
      before = feature, left = value;
    } else if (!BRIDGED) {
      value = 0;
    } else {
      while (after < INPUTS && (after <= feature || right != right))
        if (++after < INPUTS) right = standardised(input, row, after, scaling);
      if (after == INPUTS) value = left;
      else if (before < 0) value = right;
      else value = left + (right - left) * ((double)(feature - before) / (after - before));
    }
    values[feature * rows + row] = value = rint(value * GRID);
    size += fabs(value);
    if (feature) slopes += fabs(value - last);
    last = value;
  }
  sizes[row] = before < 0 ? not_a_number() : size;
  sizes[rows + row] = slopes;
}
