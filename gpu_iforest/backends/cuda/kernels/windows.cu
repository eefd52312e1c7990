// The window forest's columns, as (FEATURES, rows). A thread block takes TILE rows of one sensor.
// A window may be too long for shared memory, so each block has 2 * SPAN sums in `scratch`.
// Defines: TILE, SENSORS, LENGTH (of a window), LARGEST, PRESENT.

constexpr int HISTORY = LENGTH - 1, SPAN = TILE + HISTORY;

struct Sum {
  double total, count;
  __device__ Sum operator+(Sum other) const { return {total + other.total, count + other.count}; }
};

// One sensor's readings from row `first` on, or with a `lag`, how far they move in that many rows.
struct Series {
  Input input;
  long long first;
  int sensor, lag;

  __device__ double reading(int place) const {
    return clipped(input.at(max(0LL, min(first + place, input.rows - 1)), sensor), LARGEST);
  }
  __device__ Sum operator[](int place) const {
    const double value = lag ? fabs(reading(place + lag) - reading(place)) : reading(place);
    return value == value ? Sum{value, 1} : Sum{0, 0};
  }
};

// The sum of `length` terms from each of the first `wanted` places, by doubling, in NumPy's order.
// Every thread calls this, and sees the sums afterwards.
__device__ inline const Sum* window_sums(const Series& series, int length, int wanted, Sum* sums, Sum* next) {
  const int terms = wanted + length - 1;
  __syncthreads();
  for (int place = threadIdx.x; place < terms; place += THREADS) sums[place] = series[place];
  for (int bit = 30 - __clz(length); bit >= 0; --bit) {
    __syncthreads();
    const int half = length >> bit >> 1, size = length >> bit;
    for (int place = threadIdx.x; place + size <= terms; place += THREADS) {
      const Sum doubled = sums[place] + sums[place + half];
      next[place] = size % 2 ? doubled + series[place + size - 1] : doubled;
    }
    Sum* const spent = sums;
    sums = next, next = spent;
  }
  __syncthreads();
  return sums;
}

__device__ inline bool is_empty(const Input& input, long long row) {
  for (int sensor = 0; sensor < SENSORS; ++sensor)
    if (const double reading = input.at(row, sensor); reading == reading) return false;
  return true;
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void windows(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles, const Model*,
    const int* __restrict__ starts, int runs, double* scratch, double* __restrict__ columns) {
  const Input input{x, rows, row_stride, feature_stride, doubles != 0};
  const int sensor = blockIdx.x % SENSORS;
  const long long first = (long long)(blockIdx.x / SENSORS) * TILE;
  const int wanted = (int)min(rows - first, (long long)TILE);
  Sum* const own = (Sum*)scratch + 2LL * SPAN * blockIdx.x;
  double* column = columns + sensor * rows + first;
  for (int place = threadIdx.x; place < wanted; place += THREADS) column[place] = input.at(first + place, sensor);

#pragma unroll 1
  for (int lag = 0; 2 * lag <= LENGTH; lag = max(1, 2 * lag)) {
    const int length = LENGTH - lag;
    const Sum* sums = window_sums(Series{input, first - HISTORY, sensor, lag}, length, wanted, own, own + SPAN);
    column += SENSORS * rows;
    for (int place = threadIdx.x; place < wanted; place += THREADS) {
      const long long row = first + place;
      const Sum sum = sums[place];
      const bool known = sum.count >= PRESENT * length && rows_into_run(row, starts, runs) >= HISTORY;
      const double mean = known && !is_empty(input, row) ? sum.total / sum.count : not_a_number();
      column[place] = lag ? sqrt(mean) : mean;
    }
  }
}
