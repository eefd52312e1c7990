// The functional forest's standardised columns, as (FEATURES, rows), and how oversized each curve is.
// `x` is the atoms' products with the values, and then with the slopes; `factors` is (2, ATOMS), and
// then the two usual sizes. Every warp covers all of the block's rows, and takes columns of its own.
// Defines: ATOMS, and USED (whether the values count, and whether the slopes do).

extern "C" __global__ __launch_bounds__(THREADS) void mix(
    const char* x, long long rows, long long row_stride, long long feature_stride, int,
    const Model* __restrict__ model, const double* __restrict__ factors, const double* __restrict__ sizes,
    float* __restrict__ table, double* __restrict__ divisors) {
  const Input products{x, rows, row_stride, feature_stride, true};
  const long long row = first_row() + threadIdx.x % 32;
  if (row >= rows) return;
  const bool used[2] = {USED};
  const double size[2] = {sizes[row], sizes[rows + row]};
  double times_usual[2];
#pragma unroll
  for (int term = 0; term < 2; ++term) times_usual[term] = used[term] ? size[term] / factors[2 * ATOMS + term] : 0;
  if (threadIdx.x < 32)
    divisors[row] = size[0] == size[0] ? fmax(fmax(times_usual[0], times_usual[1]), 1.0) : not_a_number();

#pragma unroll 1
  for (int column = threadIdx.x / 32; column < FEATURES; column += THREADS / 32) {
    double value = column < ATOMS ? 0 : (column - ATOMS) % 2 ? times_usual[1] : times_usual[0];
#pragma unroll
    for (int term = 0; term < 2; ++term)
      if (const int at = term * ATOMS + column; column < ATOMS && used[term])
        value += products.at(row, at) * factors[at] / fmax(size[term], 1.0);
    const Scale own = model->scales[column];
    table[column * rows + row] = flushed(narrowed((value - own.center) * own.scale));
  }
}
