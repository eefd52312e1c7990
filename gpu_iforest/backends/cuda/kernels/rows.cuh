// Reading and standardising a thread block's rows, as gpu_iforest.forest.scaling does.
// Defines: THREADS and ROWS (of a thread block).

static_assert(ROWS % 32 == 0, "a warp works on 32 rows at a time");

constexpr int TEAMS = THREADS / ROWS;                           // threads a row; 0 for fewer than one
constexpr int ACROSS = TEAMS > 2 ? 2 * TEAMS : 4;               // features that a warp reads at once
constexpr int BATCH = TEAMS > 1 ? 8 : 4;                        // features that a thread changes at once
constexpr unsigned HAS_READING = 1, HAS_GAP = 2, BREACHED = 4;  // what is known of a row

constexpr float MAX_VALUE = 0x1p60f;

__device__ inline double widened(double value) { return value; }

// The caller's array, of float or double. Strides are in bytes, and may be zero or negative.
struct Input {
  const char* data;
  long long rows, row_stride, feature_stride;
  bool doubles;

  template <class Reading>
  __device__ const Reading* cell(long long row, long long feature) const {
    return (const Reading*)(data + row * row_stride + feature * feature_stride);
  }
  __device__ double at(long long row, long long feature) const {
    return doubles ? __ldg(cell<double>(row, feature)) : widened(__ldg(cell<float>(row, feature)));
  }
};

// A thread block's standardised rows, feature by feature, in shared or global memory. Each feature has
// its rows in an order of its own, so that the ACROSS features that a warp stores fall in different banks.
template <class Index>
struct Tile {
  float* cells;
  Index pitch;
  __device__ float& straight(int feature, int row) const { return cells[feature * pitch + row]; }
  __device__ float& operator()(int feature, int row) const {
    return straight(feature, row ^ (feature * (32 / ACROSS) & 31));
  }
};

__device__ inline long long first_row() { return (long long)blockIdx.x * ROWS; }

__device__ inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? 0.f : value; }

// NaN stays NaN.
__device__ inline float bounded(float value) {
  return fabsf(value) > MAX_VALUE ? copysignf(MAX_VALUE, value) : value;
}

__device__ inline double clipped(double value, double limit) {
  return value > limit ? limit : value < -limit ? -limit : value;
}

// How many rows of its own run lie before a row. `starts` are in order, and the first is 0.
__device__ inline long long rows_into_run(long long row, const int* starts, int runs) {
  int low = 0;
  for (int high = runs; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (starts[middle] <= row) low = middle;
    else high = middle;
  }
  return row - starts[low];
}

// A warp reads ACROSS features of a few rows at once, and its neighbours use the rest of each memory
// sector. A thread takes at least two rows, which share its scaling. Rows past the end repeat the last.
template <class Reading, class Index>
__device__ inline void read_rows(const Input& input, const Model* model, Tile<Index> tile, unsigned* flags) {
  constexpr int STEP = THREADS / ACROSS, EACH = ROWS / STEP;
  static_assert(ROWS % STEP == 0 && EACH <= 16, "a thread's rows have two bits each of `found`");
  const int side = threadIdx.x % ACROSS, top = threadIdx.x / ACROSS;
  const char* rows[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    rows[i] = input.data + min(first_row() + top + i * STEP, input.rows - 1) * input.row_stride;

  unsigned found = 0;
#pragma unroll(16 / EACH)
  for (int first = 0; first < FEATURES; first += ACROSS) {
    const int feature = min(first + side, FEATURES - 1);  // so that no load waits behind a branch
    const double center = model->center[feature], scale = model->scale[feature];
    Reading readings[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      readings[i] = __ldg((const Reading*)(rows[i] + feature * input.feature_stride));
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const float value = flushed(narrowed((widened(readings[i]) - center) * scale));
      found |= (value == value ? HAS_READING : HAS_GAP) << 2 * i;
      if (first + side < FEATURES) tile(first + side, top + i * STEP) = OBLIQUE ? bounded(value) : value;
    }
  }
#pragma unroll
  for (int flip = 1; flip < ACROSS; flip *= 2) found |= __shfl_xor_sync(WARP, found, flip);
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (side == 0) flags[top + i * STEP] = found >> 2 * i & (HAS_READING | HAS_GAP);
}

// Fill `tile` and `flags[ROWS]`. Every thread calls this, and sees both afterwards.
template <class Index>
__device__ inline void standardise(
    const Input& input, const Model* model, Tile<Index> tile, unsigned* flags) {
  if (input.doubles)
    read_rows<double>(input, model, tile, flags);
  else
    read_rows<float>(input, model, tile, flags);
  __syncthreads();
}

// Put the tile's rows in their own order, for `straight`, calling change(features, values) on the way
// with BATCH cells of row threadIdx.x % ROWS. Every thread calls this, and sees the tile afterwards.
template <class Index, class Change>
__device__ inline void straighten(Tile<Index> tile, Change change) {
  const int row = threadIdx.x % ROWS;
#pragma unroll 1
  for (int first = threadIdx.x / ROWS * BATCH; first < FEATURES; first += TEAMS * BATCH) {
    int features[BATCH];
    float values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) values[i] = tile(features[i] = min(first + i, FEATURES - 1), row);
    __syncwarp();
    change(features, values);
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i < FEATURES) tile.straight(first + i, row) = values[i];
  }
  __syncthreads();
}
