// The rest of Forest.prepare: each row's gaps, its envelope, and the size that it is snapped to.

constexpr float MIN_PEAK = 0x1p-40f;
constexpr unsigned BREACHED = 1u << 31;

// What a thread block has found of its rows. The floats are kept as bits, which order alike.
struct alignas(16) Survey {
  unsigned gaps[ROWS];    // how many, and BREACHED
  unsigned peak[ROWS];    // the largest magnitude
  unsigned excess[ROWS];  // how many usual ranges outside the envelope
  unsigned any_gap;

  // Adding this to one of the row's values and taking it away again leaves 17 bits of the peak.
  __device__ float magic(int row) const { return __uint_as_float(peak[row] & 0x7f800000u) * 192.f; }

  __device__ double divisor(const Model* model, int row) const {
    if ((gaps[row] & ~BREACHED) == FEATURES) return not_a_number();
    if (!ENVELOPE) return 1;
    const double stretch = 1 + model->weight * widened(__uint_as_float(excess[row]));
    return gaps[row] & BREACHED ? stretch * model->breach : stretch;
  }
};

__device__ inline float snapped(float value, float magic) { return (value + magic) - magic; }

struct alignas(16) Range {
  float middle, reach, low, high;
};

struct alignas(16) Void {
  int feature;
  float start, end;
};

struct alignas(16) Terms {
  struct alignas(16) {
    int of[4];
  } features;
  Quad weights[4];  // by member, then residual
};

// The voids follow this, then a panel for every four residuals of a block: their Ranges, and `fours` Terms.
struct Envelope {
  int voids, panels, fours;
  Range readings[FEATURES];
  __device__ const Void* first_void() const { return (const Void*)(this + 1); }
};

// Envelope.measure for this thread's quad. NaN is inside every range.
struct Distances {
  Survey& survey;
  float farthest[4] = {0.5f, 0.5f, 0.5f, 0.5f};

  __device__ void breach(int i) const { atomicOr(&survey.gaps[4 * own_quad() + i], BREACHED); }

  __device__ void measure(const Quad& values, Range range) {
    const auto& of = values.of;
    FOUR(i) farthest[i] = fmaxf(farthest[i], fabsf(of[i] - range.middle) * range.reach);
    // Few quads come near a fence. This first look takes subnormals for zero, so a tie passes it too.
    const float lowest = fminf(fminf(of[0], of[1]), fminf(of[2], of[3]));
    const float highest = fmaxf(fmaxf(of[0], of[1]), fmaxf(of[2], of[3]));
    if ((lowest <= range.low) | (highest >= range.high))
      FOUR(i) if (below(of[i], range.low) | below(range.high, of[i])) breach(i);
  }

  __device__ void measure(const Quad& values, Void gap) const {
    FOUR(i) if (below(gap.start, values.of[i]) & below(values.of[i], gap.end)) breach(i);
  }
};

// Bound the readings, and find their gaps, peaks and distances.
template <class Index>
__device__ inline void survey_readings(
    const Envelope* envelope, Tile<Index> tile, Survey& survey, Distances& found) {
  unsigned gaps[4] = {};
  float peak[4] = {};
#pragma unroll 2
  for (int feature = own_team(); feature < FEATURES; feature += TEAMS) {
    Quad values = tile.quad(feature);
    auto& of = values.of;
    if (!(fabsf(of[0]) + fabsf(of[1]) + (fabsf(of[2]) + fabsf(of[3])) <= MAX_VALUE)) {  // as few are
      FOUR(i) gaps[i] += of[i] != of[i], of[i] = bounded(of[i]);
      if (OBLIQUE) tile.quad(feature) = values;
    }
    FOUR(i) peak[i] = fmaxf(peak[i], fabsf(of[i]));
    if (ENVELOPE) found.measure(values, envelope->readings[feature]);
  }
  if (OBLIQUE) FOUR(i) atomicMax(&survey.peak[4 * own_quad() + i], __float_as_uint(peak[i]));
  if (gaps[0] | gaps[1] | gaps[2] | gaps[3]) {
    FOUR(i) atomicAdd(&survey.gaps[4 * own_quad() + i], gaps[i]);
    atomicOr(&survey.any_gap, 1);
  }
}

template <class Index>
__device__ inline void survey_residuals(const Envelope* envelope, Tile<Index> tile, Distances& found) {
  const char* panels = (const char*)(envelope->first_void() + envelope->voids);
  const int fours = envelope->fours, panel_bytes = 4 * sizeof(Range) + fours * sizeof(Terms);
#pragma unroll 1
  for (int panel = own_team(); panel < envelope->panels; panel += TEAMS) {
    const Range* ranges = (const Range*)(panels + panel * panel_bytes);
    Quad residuals[4] = {};
#pragma unroll 1
    for (int four = 0; four < fours; ++four) {
      const Terms& terms = ((const Terms*)(ranges + 4))[four];  // a copy of it all would spill registers
      const auto features = terms.features;
      FOUR(member) {
        const Quad values = tile.quad(features.of[member]), weights = terms.weights[member];
        FOUR(own) FOUR(i)
          residuals[own].of[i] = plus(residuals[own].of[i], times(weights.of[own], values.of[i]));
      }
    }
    FOUR(own) found.measure(residuals[own], ranges[own]);
  }
}

// Fill `tile` with rows that lack only snapping, and `survey`. Every thread calls this, and sees both.
// A row with no reading keeps its NaN: whichever leaves it reaches, its divisor discards them.
template <class Index>
__device__ inline void read_and_survey(
    const Input& input, const Model* model, const Envelope* envelope, Tile<Index> tile, Survey& survey) {
  for (int row = threadIdx.x; row < ROWS; row += THREADS)
    survey.gaps[row] = survey.excess[row] = 0, survey.peak[row] = __float_as_uint(MIN_PEAK);
  if (threadIdx.x == 0) survey.any_gap = 0;
  standardise(input, first_row(), model, tile);
  __syncthreads();
  Distances found{survey};
  survey_readings(envelope, tile, survey, found);
  __syncthreads();
#if OBLIQUE
  const Void* voids = envelope->first_void();
#pragma unroll 1
  for (int at = own_team(); ENVELOPE && at < envelope->voids; at += TEAMS)
    found.measure(tile.quad(voids[at].feature), voids[at]);
  if (survey.any_gap) {
    __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x; item < model->blocks * ROWS; item += THREADS) {
      const int row = item % ROWS;
      const bool wanted = (survey.gaps[row] & ~BREACHED) % FEATURES;
      if (__any_sync(WARP, wanted))
        fill_gaps(Block<Index>{model, tile, survey.peak, item / ROWS * model->size, row}, wanted);
    }
    __syncthreads();
  }
  if (ENVELOPE) {
    survey_residuals(envelope, tile, found);
    FOUR(i) atomicMax(&survey.excess[4 * own_quad() + i], __float_as_uint(found.farthest[i] - 0.5f));
    __syncthreads();
  }
#endif
}

// All of Forest.prepare. Every thread calls this, and sees the tile afterwards.
template <class Index>
__device__ inline void prepare_rows(
    const Input& input, const Model* model, Tile<Index> tile, Survey& survey) {
  read_and_survey(input, model, model->envelope(), tile, survey);
#if OBLIQUE
  float magic[4];
  FOUR(i) magic[i] = survey.magic(4 * own_quad() + i);
#pragma unroll 4
  for (int feature = own_team(); feature < FEATURES; feature += TEAMS) {
    Quad values = tile.quad(feature);
    FOUR(i) values.of[i] = snapped(values.of[i], magic[i]);
    put(&tile.quad(feature), values);
  }
  __syncthreads();
#endif
}
