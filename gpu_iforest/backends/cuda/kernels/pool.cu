// Charts.signs and Pooling.paths of gpu_iforest.forest.temporal, a quad of rows to each thread. `x` is the
// views, as (rows, 2 * FEATURES) float, in columns of whole, aligned quads. A block's first BEFORE rows are
// the past of its own, and get no result. Nor do the first `skipped` rows of all.
// Defines: RECENT, CHART, GRID, SOFTNESS, CHART_CLIP, POOLING, and the other constants there.
//
// A sum over recent rows is the difference of two running totals, which are whole numbers and so exact.
// Each warp totals its own rows, and a sum reaches no further back than the warp before.

constexpr int BEFORE = LONG_CHART + CHART, WARP_ROWS = 4 * 32;
static_assert(4 * THREADS == ROWS + BEFORE && LONG_CHART <= WARP_ROWS, "a sum spans at most two warps");

struct alignas(8) Both {
  float of[2];  // the surprise's, and the movement's
};

struct Shared {
  Both totals[2][4 * THREADS];  // for sensors by turns, so that each needs only one barrier
  double now[4 * THREADS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "shared memory differs from temporal.py");

struct alignas(16) Sensor {
  float scatter, middle, reach, chart_reach[2][2];
};

struct Rules {
  double usual[5], unit[5], lasting, sudden, level, surprise;
};

template <class T>
__device__ inline T larger(T a, T b) { return a > b ? a : b; }

// Where one of the block's rows is kept, so that a warp's threads read side by side.
__device__ inline unsigned kept_at(unsigned place) { return place % 4 * THREADS + place / 4; }

// The `length` rows that end with one of this thread's, as far back as its age allows.
struct Window {
  unsigned before;  // where the total before them is kept, in bytes
  float crosses;    // 1 if that is the earlier warp's

  __device__ void open(int place, int length, int age) {
    const int earlier = max(place - min(length, age + 1), 0);
    before = kept_at(earlier) * sizeof(Both), crosses = earlier / WARP_ROWS < place / WARP_ROWS;
  }
  __device__ Both sum(const Both* totals, Both own, Both earlier_warp) const {
    const Both start = at_byte<Both>(totals, before);
    return {exact_sum(own.of[0] - start.of[0], crosses, earlier_warp.of[0]),
            exact_sum(own.of[1] - start.of[1], crosses, earlier_warp.of[1])};
  }
};

// Turn a quad's terms into running totals, and keep those. Returns the earlier warp's last total.
// Every thread calls this, and sees all the totals afterwards.
__device__ inline Both add_up(Both (&terms)[4], Both* totals) {
#pragma unroll
  for (int view = 0; view < 2; ++view) {
    FOUR(i) if (i) terms[i].of[view] += terms[i - 1].of[view];
    float through = terms[3].of[view];
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      const float earlier = __shfl_up_sync(WARP, through, lanes);
      if (threadIdx.x % 32 >= lanes) through += earlier;
    }
    const float before = through - terms[3].of[view];
    FOUR(i) terms[i].of[view] += before;
  }
  FOUR(i) totals[i * THREADS + threadIdx.x] = terms[i];
  __syncthreads();
  return totals[kept_at(max((int)threadIdx.x / 32 * WARP_ROWS - 1, 0))];
}

// rint(value * GRID), without the unit that converts numbers, which is slow.
__device__ inline float on_grid(float value) { return exact_sum(0x1.8p23f, value, GRID) - 0x1.8p23f; }

__device__ inline float chart_term(float value) {
  return on_grid(fminf(fmaxf(filled(value), -CHART_CLIP), CHART_CLIP));
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void pool(
    const char* x, long long rows, long long, long long feature_stride, int, const Model* __restrict__ model,
    const int* __restrict__ ages, const float* __restrict__ sensors, const double* __restrict__ limits,
    const double* __restrict__ levels, const double* __restrict__ surprises,
    const double* __restrict__ movements, int score, long long skipped, double* __restrict__ results) {
  Shared& shared = *(Shared*)shared_memory();
  const int place = 4 * threadIdx.x;
  const long long wanted = first_row() + place - BEFORE, first = max(0LL, min(wanted, (rows - 1) & -4));
  Window windows[4][2];
  FOUR(i) {
    windows[i][0].open(place + i, CHART, ages[first + i]);
    windows[i][1].open(place + i, LONG_CHART, ages[first + i]);
  }

  float scatter[4] = {}, chart[4] = {};
  const char* cell = x + 4 * first;
  Quad coming[2] = {*(const Quad*)cell, *(const Quad*)(cell + FEATURES * feature_stride)};
#pragma unroll 2
  for (int feature = 0; feature < FEATURES; ++feature) {
    const Sensor own = ((const Sensor*)sensors)[feature];
    const Quad surprise = coming[0], moving = coming[1];
    if (cell += feature_stride; feature + 1 < FEATURES)  // No load passes the barrier by itself.
      coming[0] = *(const Quad*)cell, coming[1] = *(const Quad*)(cell + FEATURES * feature_stride);
    Both terms[4], *totals = shared.totals[feature % 2];
    FOUR(i) {
      const float square = surprise.of[i] * surprise.of[i];
      scatter[i] += filled(on_grid(square / (square + SOFTNESS)) - own.scatter);
      terms[i] = {chart_term(surprise.of[i]), chart_term((moving.of[i] - own.middle) * own.reach)};
    }
    const Both earlier = add_up(terms, totals);
    FOUR(i) {
      const Both short_sum = windows[i][0].sum(totals, terms[i], earlier);
      const Both long_sum = windows[i][1].sum(totals, terms[i], earlier);
#pragma unroll
      for (int view = 0; view < 2; ++view) {
        const float recent = fabsf(short_sum.of[view]) * own.chart_reach[view][0];
        const float lasting = fabsf(long_sum.of[view]) * own.chart_reach[view][1];
        chart[i] = fmaxf(chart[i], fmaxf(recent, fminf(lasting, recent * CHART_LEAD)));
      }
    }
  }

  const Rules& rules = *(const Rules*)limits;
  const auto counted = [&](int sign, double value) {
    return filled((value - rules.usual[sign]) * rules.unit[sign]);
  };
  double paths[4], surprising[4], lasting[4] = {}, evidence[4];
  FOUR(i) {
    const long long row = min(first + i, rows - 1);
    paths[i] = levels[row], surprising[i] = counted(1, surprises[row]);
    shared.now[kept_at(place + i)] =
        counted(0, paths[i]) + surprising[i] + counted(2, movements[row]) + counted(3, widened(scatter[i]));
  }
  __syncthreads();
  Both alerts[4], *totals = shared.totals[0];
  FOUR(i) {
    const bool has_past = ages[first + i] >= RECENT && place >= RECENT;
    double alone = rules.level / (filled(paths[i]) + SHORTEST_PATH);
    if (has_past) {
      const double pooling[RECENT] = {POOLING}, now = shared.now[kept_at(place + i)];
      const double drift = counted(4, widened(chart[i]));
      double pooled = now * pooling[0];
#pragma unroll
      for (int lag = 1; lag < RECENT; ++lag) pooled += shared.now[kept_at(place + i - lag)] * pooling[lag];
      lasting[i] = (pooled + drift / (fabs(drift) / CHART_MOST + 1)) / rules.lasting;
      alone = larger(alone, larger(now / rules.sudden, surprising[i] / rules.surprise));
    }
    alone = alone > 1 ? sqrt(sqrt(alone)) : alone * STEEPNESS - (STEEPNESS - 1);
    evidence[i] = paths[i] != paths[i] ? 0 : has_past ? larger(lasting[i], alone) : alone;
    alerts[i] = {evidence[i] > 1 ? 1.f : 0.f, 0.f};
  }
  const Both earlier = add_up(alerts, totals);
  FOUR(i) {
    if (place < BEFORE || wanted + i < skipped || wanted + i >= rows) continue;
    const bool held = lasting[i] > DEADBAND && windows[i][0].sum(totals, alerts[i], earlier).of[0] > 0;
    if (held && evidence[i] <= 1) evidence[i] = lasting[i] * HELD + 1;
    const double relative = 1 - evidence[i] / (fabs(evidence[i]) + 1);
    results[wanted + i - skipped] =
        paths[i] != paths[i] ? not_a_number() : score ? half_power(relative) : relative * model->normaliser;
  }
}
