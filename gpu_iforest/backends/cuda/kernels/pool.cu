// Charts.signs and Pooling.paths of gpu_iforest.forest.temporal, one thread a row. `x` is the views, as
// (rows, 2 * FEATURES) float. A block's first BEFORE threads take the rows before its own, and write nothing.
// Nor do the first `skipped` rows, which are only there as the others' past.
// Defines: RECENT, CHART, GRID, SOFTNESS, CHART_CLIP, POOLING, and the other constants there.

constexpr int BEFORE = LONG_CHART + CHART;
static_assert(THREADS == ROWS + BEFORE && CHART % RECENT == 0, "a chart is whole runs of RECENT rows");

struct Staged {
  float terms[2][THREADS], sums[2][THREADS];
  double now[THREADS];
};
static_assert(sizeof(Staged) == SHARED_BYTES, "shared memory differs from temporal.py");

template <class T>
__device__ inline T filled(T value) { return value == value ? value : T(0); }

template <class T>
__device__ inline T larger(T a, T b) { return a > b ? a : b; }

__device__ inline double magnitude(double value) { return larger(value, -value); }

// The sum of `count` values that lie `step` apart and end at `last`, as far back as `age` allows.
__device__ inline float sum_back(const float* last, int step, int count, int age) {
  float total = 0;
#pragma unroll
  for (int lag = 0; lag < count * step; lag += step)
    if (lag <= age) total += last[-lag];
  return total;
}

extern "C" __global__ __launch_bounds__(THREADS) void pool(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const int* __restrict__ ages, const float* __restrict__ usual_scatter,
    const float* __restrict__ middle, const float* __restrict__ reach, const double* __restrict__ usual,
    const double* __restrict__ unit, const double* __restrict__ limits, const double* __restrict__ levels,
    const double* __restrict__ surprises, const double* __restrict__ movements, int score,
    long long skipped, double* __restrict__ results) {
  Staged& staged = *(Staged*)shared_memory();
  const int thread = threadIdx.x;
  const long long wanted = first_row() + thread - BEFORE, row = max(0LL, min(wanted, rows - 1));
  const int age = min(ages[row], thread);

  float scatter = 0, chart = 0;
#pragma unroll 1
  for (int feature = 0; feature < FEATURES; ++feature) {
    const char* cell = x + row * row_stride + feature * feature_stride;
    const float surprise = *(const float*)cell, moving = *(const float*)(cell + FEATURES * feature_stride);
    const float square = surprise * surprise;
    scatter += filled(rintf(square / (square + SOFTNESS) * GRID) - usual_scatter[feature]);
    const float values[2] = {filled(surprise), filled((moving - middle[feature]) * reach[feature])};
#pragma unroll
    for (int view = 0; view < 2; ++view) {
      const float value = fabsf(values[view]) > CHART_CLIP ? copysignf(CHART_CLIP, values[view]) : values[view];
      staged.terms[view][thread] = rintf(value * GRID);
    }
    __syncthreads();
#pragma unroll
    for (int view = 0; view < 2; ++view)
      staged.sums[view][thread] = sum_back(&staged.terms[view][thread], 1, RECENT, age);
    __syncthreads();
#pragma unroll
    for (int view = 0; view < 2; ++view) {
      const float* last = &staged.sums[view][thread];
      const float sum = sum_back(last, RECENT, CHART / RECENT, age);
      const float earlier = sum_back(last - min(CHART, age), RECENT, (LONG_CHART - CHART) / RECENT, age - CHART);
      const float* spreads = reach + (1 + 2 * view) * FEATURES + feature;
      const float recent = fabsf(sum) * spreads[0], lasting = fabsf(sum + earlier) * spreads[FEATURES];
      chart = larger(larger(recent, lasting < recent * CHART_LEAD ? lasting : recent * CHART_LEAD), chart);
    }
  }

  double signs[5] = {levels[row], surprises[row], movements[row], widened(scatter), widened(chart)};
  const double path = signs[0];
#pragma unroll
  for (int sign = 0; sign < 5; ++sign) signs[sign] = filled((signs[sign] - usual[sign]) * unit[sign]);
  const double now = staged.now[thread] = signs[0] + signs[1] + signs[2] + signs[3];
  __syncthreads();

  double alone = limits[2] / (filled(path) + SHORTEST_PATH), lasting = 0;
  if (age >= RECENT) {
    const double pooling[RECENT] = {POOLING};
    double pooled = now * pooling[0];
#pragma unroll
    for (int lag = 1; lag < RECENT; ++lag) pooled = pooled + staged.now[thread - lag] * pooling[lag];
    lasting = (pooled + signs[4] / (magnitude(signs[4]) / CHART_MOST + 1)) / limits[0];
    alone = larger(alone, larger(now / limits[1], signs[1] / limits[3]));
  }
  double evidence = alone > 1 ? sqrt(sqrt(alone)) : alone * STEEPNESS - (STEEPNESS - 1);
  evidence = path != path ? 0 : age >= RECENT ? larger(lasting, evidence) : evidence;
  staged.terms[0][thread] = evidence > 1;
  __syncthreads();
  staged.sums[0][thread] = sum_back(&staged.terms[0][thread], 1, RECENT, age);
  __syncthreads();
  if (thread < BEFORE || wanted < skipped || wanted >= rows) return;

  const bool held = lasting > DEADBAND && sum_back(&staged.sums[0][thread], RECENT, CHART / RECENT, age) > 0;
  if (held && evidence <= 1) evidence = lasting * HELD + 1;
  const double relative = 1 - evidence / (magnitude(evidence) + 1);
  results[row - skipped] =
      path != path ? not_a_number() : score ? half_power(relative) : relative * model->normaliser;
}
