// The rest of Forest.prepare: each row's gaps, its envelope, and the size that it is snapped to.
// Defines: LIMITS_BY_VALUE (whether the envelope is a kernel argument).

constexpr float MIN_PEAK = 0x1p-40f;

// Rows that a thread surveys at once. Loading a limit costs more than using it, so two share the load.
constexpr int TOGETHER = ENVELOPE && !LIMITS_BY_VALUE && ROWS % 64 == 0 ? 2 : 1;

// What a thread block has found of its rows. The floats are kept as bits, which order alike.
struct Survey {
  unsigned flags[ROWS];
  unsigned peak[ROWS];    // the largest magnitude
  unsigned excess[ROWS];  // how many usual ranges outside the envelope

  // Adding this to one of the row's values and taking it away again leaves 17 bits of the peak.
  __device__ float magic(int row) const { return __uint_as_float(peak[row] & 0x7f800000u) * 192.f; }

  __device__ double divisor(const Model* model, int row) const {
    if (!(flags[row] & HAS_READING)) return not_a_number();
    if (!ENVELOPE) return 1;
    const double stretch = 1 + model->weight * widened(__uint_as_float(excess[row]));
    return flags[row] & BREACHED ? stretch * model->breach : stretch;
  }
};

__device__ inline float snapped(float value, float magic) { return (value + magic) - magic; }

#if ENVELOPE
// Envelope.measure. NaN is inside every range.
struct Distance {
  float farthest = 0.5f;
  bool breached = false;

  __device__ void measure(float value, Range range) {
    farthest = fmaxf(farthest, fabsf(value - range.middle) * range.reach);
    breached |= below(value, range.low) | below(range.high, value);
  }
};

__device__ inline void measure(
    const Limits* limits, const float (&values)[TOGETHER][SIZE], const unsigned (&gaps)[TOGETHER],
    Distance (&found)[TOGETHER]) {
#pragma unroll
  for (int member = 0; member < SIZE; ++member) {
    const Limits& own = limits[member];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      const float reading = gaps[i] >> member & 1 ? __uint_as_float(0x7fc00000u) : values[i][member];
      found[i].measure(reading, own.reading);
#pragma unroll(VOIDS <= 4 ? VOIDS : 1)
      for (int gap = 0; gap < VOIDS; ++gap)
        found[i].breached |= below(own.voids[gap][0], reading) & below(reading, own.voids[gap][1]);
    }
  }
  // Unrolled whole, limits that come as a kernel argument need no loads.
#pragma unroll(LIMITS_BY_VALUE ? SIZE : 2 / TOGETHER)
  for (int member = 0; member < SIZE; ++member) {
    const Limits own = limits[member];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      float residual = times(own.weights[0], values[i][0]);
#pragma unroll
      for (int other = 1; other < SIZE; ++other)
        residual = plus(residual, times(own.weights[other], values[i][other]));
      found[i].measure(residual, own.residual);
    }
  }
}
#endif

#if OBLIQUE
// Survey one block of related features in TOGETHER rows, 32 apart.
// A row with no reading keeps its NaN: whichever leaves it reaches, its divisor discards them.
template <class Index>
__device__ inline void survey_block(const Block<Index> first, const Limits* limits, Survey& survey) {
  const auto block = [&](int i) {
    return Block<Index>{first.model, first.tile, first.index, first.row + 32 * i};
  };
  unsigned gaps[TOGETHER];
#pragma unroll
  for (int i = 0; i < TOGETHER; ++i) {
    const unsigned flags = atomicOr(&survey.flags[block(i).row], 0);  // another block may be marking a breach
    const bool gappy = (flags & HAS_READING) && (flags & HAS_GAP);
    gaps[i] = __any_sync(WARP, gappy) ? fill_gaps(block(i), gappy) : 0;
  }
  float values[TOGETHER][SIZE];
#pragma unroll
  for (int i = 0; i < TOGETHER; ++i) {
    float peak = 0;
#pragma unroll
    for (int member = 0; member < SIZE; ++member) {
      values[i][member] = block(i).value(member);
      peak = fmaxf(peak, fabsf(values[i][member]));
    }
    atomicMax(&survey.peak[block(i).row], __float_as_uint(peak));
  }
#if ENVELOPE
  Distance found[TOGETHER];
  measure(limits + first.index * SIZE, values, gaps, found);
#pragma unroll
  for (int i = 0; i < TOGETHER; ++i) {
    atomicMax(&survey.excess[block(i).row], __float_as_uint(found[i].farthest - 0.5f));
    if (found[i].breached) atomicOr(&survey.flags[block(i).row], BREACHED);
  }
#else
  (void)gaps;
#endif
}
#endif

// Fill `tile` with rows that lack only snapping, and `survey`. Every thread calls this, and sees both.
template <class Index>
__device__ inline void read_and_survey(
    const Input& input, const Model* model, const Limits* limits, Tile<Index> tile, Survey& survey) {
  for (int row = threadIdx.x; row < ROWS; row += THREADS) {
    survey.peak[row] = __float_as_uint(MIN_PEAK);
    survey.excess[row] = 0;
  }
  standardise(input, model, tile, survey.flags);
#if OBLIQUE
  constexpr int PLACES = ROWS / TOGETHER;
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < BLOCKS * PLACES; item += THREADS) {
    const int block = BLOCKS == 1 ? 0 : item / PLACES, row = item % PLACES / 32 * 32 * TOGETHER + item % 32;
    survey_block(Block<Index>{model, tile, block, row}, limits, survey);
  }
  __syncthreads();
#endif
}

// All of Forest.prepare, leaving the tile straight.
template <class Index>
__device__ inline void prepare_rows(
    const Input& input, const Model* model, Tile<Index> tile, Survey& survey) {
  read_and_survey(input, model, model->envelope(), tile, survey);
  const float magic = survey.magic(threadIdx.x % ROWS);
  straighten(tile, [&](const auto&, auto& values) {
#pragma unroll
    for (float& value : values) value = OBLIQUE ? snapped(value, magic) : value;
  });
}
