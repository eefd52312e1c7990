// Forest.prepare, for gather_walk and any matmul before it. `table` is (features, padded) and `divisors` is
// (padded,), where padded is the rows in the whole grid.

static_assert(sizeof(Survey) == SHARED_BYTES, "shared memory differs from plans.py");

extern "C" __global__ __launch_bounds__(THREADS) void prepare(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, float* table, double* __restrict__ divisors) {
  Survey& survey = *(Survey*)shared_memory();
  const Tile<long long> tile{table + first_row(), (long long)gridDim.x * ROWS};
  prepare_rows(Input{x, rows, row_stride, feature_stride, doubles != 0}, model, tile, survey);
  if (const int row = threadIdx.x; row < ROWS) divisors[first_row() + row] = survey.divisor(model, row);
}
