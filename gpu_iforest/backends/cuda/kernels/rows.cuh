// Reading and standardising a thread block's rows, as gpu_iforest.forest.columns does.
// Defines: THREADS and ROWS (of a thread block).
//
// A thread works on four consecutive rows, a quad, which share each load and all of its overhead.
// The threads that cover the block's rows are a team, and teams take features in turn.

static_assert(ROWS % 32 == 0, "a warp works on 32 rows at a time");

constexpr int QUADS = ROWS / 4, TEAMS = THREADS / QUADS;
constexpr float MAX_VALUE = 0x1p60f;

#define FOUR(i) _Pragma("unroll") for (int i = 0; i < 4; ++i)

struct alignas(16) Quad {
  float of[4];
};

__device__ inline void put(void* at, const Quad& values) {
  *(float4*)at = float4{values.of[0], values.of[1], values.of[2], values.of[3]};
}

// Two terms of a weighted sum: where their values are in a tile, and their weights.
struct alignas(16) Pair {
  unsigned places[2];  // in bytes
  float weights[2];
};

__device__ inline long long first_row() { return (long long)blockIdx.x * ROWS; }
__device__ inline int own_quad() { return threadIdx.x % QUADS; }
__device__ inline int own_team() { return threadIdx.x / QUADS; }

__device__ inline double widened(double value) { return value; }

template <class T>
__device__ inline T filled(T value) { return value == value ? value : T(0); }

// NaN stays NaN.
__device__ inline float bounded(float value, float limit = MAX_VALUE) {
  return fabsf(value) > limit ? copysignf(limit, value) : value;
}

__device__ inline double clipped(double value, double limit) {
  return value > limit ? limit : value < -limit ? -limit : value;
}

// Offsets in bytes save an instruction or two at every use.
template <class T>
__device__ inline T at_byte(const void* start, unsigned offset) {
  return *(const T*)((const char*)start + offset);
}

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

// A thread block's standardised rows, feature by feature, in shared or global memory.
template <class Index>
struct Tile {
  float* cells;
  Index pitch;
  __device__ float& operator()(int feature, int row) const { return cells[feature * pitch + row]; }
  __device__ Quad& quad(int feature, int at = own_quad()) const { return *(Quad*)&(*this)(feature, 4 * at); }
};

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

// The features that a tile holds, and what becomes of their standardised values.
struct AllFeatures {
  static constexpr int count = FEATURES;
  __device__ int feature(int place) const { return place; }
  __device__ float finished(float value) const { return flushed(value); }
};

// A warp reads a few features of eight quads at once: those share sectors of memory, and these fill the
// banks of shared memory. Rows outside the input repeat the nearest.
template <int COUNT, class Reading, class Index, class Chosen>
__device__ inline void read_rows(
    const Input& input, long long first, const Model* model, Chosen chosen, Tile<Index> tile) {
  constexpr int ALONG = COUNT < THREADS ? COUNT / 4 : THREADS / 4, LANES = ALONG < 8 ? ALONG : 8;  // quads
  constexpr int ACROSS = THREADS / ALONG, EACH = COUNT / 4 / ALONG;
  const int side = threadIdx.x / LANES % ACROSS;
  const int top = threadIdx.x % LANES + threadIdx.x / (LANES * ACROSS) * LANES;
  const char* rows[EACH][4];
#pragma unroll
  for (int quad = 0; quad < EACH; ++quad) FOUR(i) {
    const long long row = min(first + 4 * (top + quad * ALONG) + i, input.rows - 1);
    rows[quad][i] = input.data + (COUNT == ROWS ? row : max(row, 0LL)) * input.row_stride;
  }
#pragma unroll(4 / EACH)
  for (int place = side; place < chosen.count; place += ACROSS) {
    const int feature = chosen.feature(place);
    const Scale own = model->scales[feature];
#pragma unroll
    for (int quad = 0; quad < EACH; ++quad) {
      Quad values;
      FOUR(i) {
        const Reading reading = __ldg((const Reading*)(rows[quad][i] + feature * input.feature_stride));
        values.of[i] = chosen.finished(narrowed((widened(reading) - own.center) * own.scale));
      }
      put(&tile.quad(place, top + quad * ALONG), values);
    }
  }
}

// Fill a tile with COUNT rows from `first`. Every thread calls this.
template <int COUNT = ROWS, class Index, class Chosen = AllFeatures>
__device__ inline void standardise(
    const Input& input, long long first, const Model* model, Tile<Index> tile, Chosen chosen = {}) {
  if (input.doubles)
    read_rows<COUNT, double>(input, first, model, chosen, tile);
  else
    read_rows<COUNT, float>(input, first, model, chosen, tile);
}
