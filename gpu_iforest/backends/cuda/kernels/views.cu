// Forecast.views of gpu_iforest.forest.views, one thread a row. `views` is (2, FEATURES, rows).
// Defines: RECENT, QUORUM, HISTORY, TERMS, MAX_DOUBT, SMALLEST, LARGEST, and the forecast's FORECASTS x MEMBERS blocks.

constexpr int BEFORE = RECENT + 1, SPAN = ROWS + BEFORE;  // odd, so members fall in different banks
static_assert(THREADS == ROWS && RECENT == 8 && MEMBERS <= 64, "a thread has a row, and a bit for each member");
static_assert(MEMBERS * SPAN * sizeof(float) == SHARED_BYTES, "shared memory differs from temporal.py");

__device__ inline float gap() { return __uint_as_float(0x7fc00000u); }

// The mean of the values that were read, latest first, added up as `recent_mean` does.
__device__ inline float recent_mean(const float* values) {
  float v[RECENT], count = 0;
#pragma unroll
  for (int lag = 0; lag < RECENT; ++lag) {
    v[lag] = values[lag] == values[lag] ? values[lag] : 0.f;
    count += values[lag] == values[lag];
  }
  const float total = ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
  return count < QUORUM ? gap() : total / count;
}

template <class Reading>
__device__ inline void stage(const Input& input, const Model* model, const int* members, float* staged) {
  for (int cell = threadIdx.x; cell < MEMBERS * SPAN; cell += THREADS) {
    const int member = cell % MEMBERS, place = cell / MEMBERS, feature = max(members[member], 0);
    const long long row = max(0LL, min(first_row() + place - BEFORE, input.rows - 1));
    const char* at = input.data + row * input.row_stride + feature * input.feature_stride;
    const double reading = widened(__ldg((const Reading*)at));
    const float value = narrowed((reading - model->center[feature]) * model->scale[feature]);
    const float size = fabsf(value);
    staged[member * SPAN + place] = size < SMALLEST ? 0.f : size > LARGEST ? copysignf(LARGEST, value) : value;
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void views(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const int* __restrict__ starts, int runs, const float* __restrict__ trusted,
    const int* __restrict__ members, const float* __restrict__ weights, const float* __restrict__ doubts,
    const float* __restrict__ offset, const float* __restrict__ reach, int* __restrict__ ages,
    float* __restrict__ views) {
  float* staged = (float*)shared_memory();
  const Input input{x, rows, row_stride, feature_stride, doubles != 0};
  const long long row = first_row() + threadIdx.x;
  const int age = (int)min(rows_into_run(row, starts, runs), (long long)HISTORY);
  if (row < rows) ages[row] = age;
  const float* own = staged + BEFORE + threadIdx.x;

#pragma unroll 1
  for (int first = 0; first < FORECASTS * MEMBERS; first += MEMBERS) {
    __syncthreads();
    if (input.doubles)
      stage<double>(input, model, members + first, staged);
    else
      stage<float>(input, model, members + first, staged);
    __syncthreads();
    if (row >= rows) continue;

    float total[MEMBERS];
    unsigned long long missing[TERMS] = {};
#pragma unroll
    for (int i = 0; i < MEMBERS; ++i) total[i] = offset[first + i];
#pragma unroll 1
    for (int member = 0; member < MEMBERS; ++member) {
      const int feature = members[first + member];
      if (feature < 0) continue;
      const float low = trusted[feature], high = trusted[FEATURES + feature];
      float past[BEFORE + 1], steps[RECENT];
      bool was_wild = false;
#pragma unroll
      for (int lag = BEFORE; lag >= 0; --lag) {
        const float value = age < lag ? gap() : own[member * SPAN - lag];
        const bool wild = value < low || value > high;
        past[lag] = wild && !was_wild ? gap() : value;
        was_wild = wild;
      }
#pragma unroll
      for (int lag = 0; lag < RECENT; ++lag) steps[lag] = fabsf(past[lag] - past[lag + 1]);
      views[(FEATURES + feature) * rows + row] = sqrtf(recent_mean(steps));

      const float mean = recent_mean(past + 1), terms[TERMS] = {mean, past[1] - mean, past[2] - mean};
#pragma unroll
      for (int kind = 0; kind < TERMS; ++kind) {
        const bool read = terms[kind] == terms[kind];
        const float term = read ? terms[kind] : 0.f;
        const float* weight = weights + ((first + member) * TERMS + kind) * MEMBERS;
        missing[kind] |= (unsigned long long)!read << member;
#pragma unroll
        for (int i = 0; i < MEMBERS; ++i) total[i] = term * weight[i] + total[i];
      }
    }

#pragma unroll
    for (int i = 0; i < MEMBERS; ++i) {
      const int feature = members[first + i];
      if (feature < 0) continue;
      float doubt = 0;
#pragma unroll
      for (int kind = 0; kind < TERMS; ++kind) {
        unsigned long long left = age < RECENT ? 0 : missing[kind];
#pragma unroll 1
        for (int member = 0; left; ++member, left >>= 1)
          if (left & 1) doubt += doubts[((first + member) * TERMS + kind) * MEMBERS + i];
      }
      const bool made = age >= RECENT && doubt <= MAX_DOUBT;
      views[feature * rows + row] = made ? (own[i * SPAN] - total[i]) * reach[feature] : gap();
    }
  }
}
