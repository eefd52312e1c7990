// Forecast.views of gpu_iforest.forest.temporal. `views` is (2, FEATURES, padded) and `ages` is (padded,), where
// padded is the rows in the whole grid. A thread block takes THREADS rows, a tile of ROWS at a time, for each
// block of sensors. Teams take its members in turn: first to find their terms and movements, and then to
// forecast them from those terms.
// Defines: RECENT, QUORUM, HISTORY, TERMS, MAX_DOUBT, SMALLEST, LARGEST, and MEMBERS (the most in a block).

constexpr int BEFORE = 16, LOOKED_BACK = RECENT + 1;  // rows before the tile's own, and how many count
static_assert(RECENT == 8 && TERMS == 3, "the sums and the terms are written out");

struct Shared {
  alignas(16) float readings[MEMBERS][BEFORE + ROWS];
  float terms[MEMBERS * TERMS][ROWS];
  int ages[THREADS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "shared memory differs from temporal.py");

struct alignas(16) Member {
  float low, high, offset, reach;  // the first two are what is trusted
};

// A member's UsedTerms, as `count` pairs.
struct Used {
  const Pair* pairs;
  const float* doubts;
  int count;
};

// As AllFeatures, for one block.
struct Members {
  const int* features;
  int count;
  __device__ int feature(int place) const { return max(features[place], 0); }
  __device__ float finished(float value) const {
    return fabsf(value) < SMALLEST ? 0.f : bounded(value, LARGEST);
  }
};

__device__ inline float gap() { return __uint_as_float(0x7fc00000u); }

// The mean of the values that were read, latest first, added up as `recent_mean` does.
template <bool CALM>
__device__ inline float recent_mean(const float* values) {
  float v[RECENT], count = 0;
#pragma unroll
  for (int lag = 0; lag < RECENT; ++lag) {
    v[lag] = CALM ? values[lag] : filled(values[lag]);
    count += values[lag] == values[lag];
  }
  const float total = ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
  return CALM ? total * (1.f / RECENT) : count < QUORUM ? gap() : total / count;
}

// A row's terms, and then its movement. CALM says that all of its past is there and is trusted.
template <bool CALM>
__device__ inline Quad look_back(const float* reading, int age, Member own) {
  float past[LOOKED_BACK + 1], steps[RECENT];
  bool was_wild = false;
#pragma unroll
  for (int lag = CALM ? RECENT : LOOKED_BACK; lag >= 0; --lag) {
    const float value = !CALM && age < lag ? gap() : reading[-lag];
    const bool wild = !CALM && (value < own.low || value > own.high);
    past[lag] = wild && !was_wild ? gap() : value;
    was_wild = wild;
  }
#pragma unroll
  for (int lag = 0; lag < RECENT; ++lag) steps[lag] = fabsf(past[lag] - past[lag + 1]);
  const float mean = recent_mean<CALM>(past + 1);
  return {mean, past[1] - mean, past[2] - mean, sqrtf(recent_mean<CALM>(steps))};
}

// Write a member's terms for this thread's quad, and its movements. Calm rows share most of their sums.
__device__ inline void write_terms(
    Shared& shared, int member, Member own, const int* ages, bool young, float* movements) {
  const int first = 4 * own_quad();
  const float* readings = &shared.readings[member][BEFORE + first];
  alignas(16) float window[RECENT + 4];
#pragma unroll
  for (int at = 0; at < RECENT + 4; at += 4) *(Quad*)&window[at] = *(const Quad*)&readings[at - RECENT];
  bool calm = !young;
#pragma unroll
  for (const float value : window) calm &= (value >= own.low) & (value <= own.high);
  if (calm) {
    Quad found[4], column;
    FOUR(i) found[i] = look_back<true>(&window[RECENT + i], 0, own);
    FOUR(kind) {
      FOUR(i) column.of[i] = found[i].of[kind];
      put(kind < TERMS ? &shared.terms[member * TERMS + kind][first] : movements, column);
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const Quad found = look_back<false>(readings + i, ages[i], own);
#pragma unroll
    for (int kind = 0; kind < TERMS; ++kind) shared.terms[member * TERMS + kind][first + i] = found.of[kind];
    movements[i] = found.of[TERMS];
  }
}

// A quad's forecasts. Without GAPS, one that lacks any term is NaN; with them, one that lacks too much.
template <bool GAPS>
__device__ inline Quad forecast(const Shared& shared, float offset, Used used) {
  Quad total = {offset, offset, offset, offset}, doubt = {};
#pragma unroll(GAPS ? 1 : 4)
  for (int at = 0; at < used.count; ++at) {
    const Pair pair = used.pairs[at];
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      const Quad values = at_byte<Quad>(&shared.terms[0][4 * own_quad()], pair.places[term]);
      const float if_missing = GAPS ? used.doubts[2 * at + term] : 0;
      FOUR(i) {
        total.of[i] = (GAPS ? filled(values.of[i]) : values.of[i]) * pair.weights[term] + total.of[i];
        if (GAPS && values.of[i] != values.of[i]) doubt.of[i] += if_missing;
      }
    }
  }
  if (GAPS) FOUR(i) if (doubt.of[i] > MAX_DOUBT) total.of[i] = gap();
  return total;
}

// Write a member's surprises for this thread's quad, and keep the tile's last readings for the next.
__device__ inline void write_surprises(
    Shared& shared, int member, Member own, Used used, const int* ages, bool young, float* surprises) {
  Quad found = forecast<false>(shared, own.offset, used);
  if (const float any = found.of[0] + found.of[1] + (found.of[2] + found.of[3]); young || any != any) {
    found = forecast<true>(shared, own.offset, used);
    FOUR(i) if (ages[i] < RECENT) found.of[i] = gap();
  }
  float* const line = &shared.readings[member][BEFORE + 4 * own_quad()];
  const Quad readings = *(const Quad*)line;
  if (4 * own_quad() >= ROWS - BEFORE) put(line - ROWS, readings);
  FOUR(i) found.of[i] = (readings.of[i] - found.of[i]) * own.reach;
  put(surprises, found);
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void views(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const int* __restrict__ starts, int runs, int blocks, int size,
    int count, const int* __restrict__ features, const float* __restrict__ facts,
    const unsigned* __restrict__ pairs, const float* __restrict__ doubts, int* __restrict__ ages,
    float* __restrict__ views) {
  Shared& shared = *(Shared*)shared_memory();
  const Input input{x, rows, row_stride, feature_stride, doubles != 0};
  const long long padded = (long long)gridDim.x * THREADS, start = (long long)blockIdx.x * THREADS;
  const long long age = min(rows_into_run(start + threadIdx.x, starts, runs), (long long)HISTORY);
  shared.ages[threadIdx.x] = ages[start + threadIdx.x] = (int)age;

#pragma unroll 1
  for (int first = 0; first < blocks * size; first += size) {
    const Members members{features + first, size};
    const Member* own = (const Member*)facts + first;
    standardise<BEFORE>(input, start - BEFORE, model, Tile<int>{shared.readings[0], BEFORE + ROWS}, members);
#pragma unroll 1
    for (int tile = 0; tile < THREADS && start + tile < rows; tile += ROWS) {
      standardise(input, start + tile, model, Tile<int>{&shared.readings[0][BEFORE], BEFORE + ROWS}, members);
      __syncthreads();
      const int* quad_ages = &shared.ages[tile + 4 * own_quad()];
      float* const out = views + start + tile + 4 * own_quad();
      bool young = false;
      FOUR(i) young |= quad_ages[i] < RECENT;
#pragma unroll 1
      for (int member = own_team(); member < size; member += TEAMS)
        if (const int feature = members.features[member]; feature >= 0)
          write_terms(shared, member, own[member], quad_ages, young, out + (FEATURES + feature) * padded);
      __syncthreads();
#pragma unroll 1
      for (int member = own_team(); member < size; member += TEAMS)
        if (const int feature = members.features[member], at = (first + member) * count; feature >= 0) {
          const Used used{(const Pair*)pairs + at, doubts + 2 * at, count};
          write_surprises(shared, member, own[member], used, quad_ages, young, out + feature * padded);
        }
      __syncthreads();
    }
  }
}
