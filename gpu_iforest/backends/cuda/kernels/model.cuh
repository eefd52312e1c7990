// Everything of a forest but its trees and normals, as packing.py lays it out, and the final score.
// The kernels are compiled with --fmad=false: each operation rounds once, as it does in NumPy.
// Defines: FEATURES, OBLIQUE, ENVELOPE, VOIDS (of a feature), BLOCKS and SIZE (of the relations),
// MODEL_BYTES, LN2, EXP_SERIES.

constexpr unsigned WARP = 0xffffffffu;

struct alignas(16) Range {
  float middle, reach, low, high;
};

// The envelope of one member of a block. A padding member's holds every value.
struct alignas(16) Limits {
  Range reading, residual;
  float weights[SIZE];
  float voids[VOIDS][2];
};

struct Model {
  alignas(16) double leaf_units;  // a sum of leaves over this is a mean path
  double normaliser, weight, breach;
  alignas(16) double center[FEATURES];
  alignas(16) double scale[FEATURES];
#if OBLIQUE
  alignas(16) int members[BLOCKS][SIZE];
  alignas(16) double precision[BLOCKS][SIZE][SIZE];
  alignas(16) double target[BLOCKS][SIZE];
#endif
#if ENVELOPE
  Limits limits[BLOCKS * SIZE];
  __device__ const Limits* envelope() const { return limits; }
#else
  __device__ const Limits* envelope() const { return nullptr; }
#endif
};
static_assert(sizeof(Model) == MODEL_BYTES, "Model differs from packing.py");

__device__ inline double not_a_number() { return __longlong_as_double(0x7ff8000000000000LL); }

// gpu_iforest.forest.score.half_power, for an exponent from 0 to 64.
__device__ inline double half_power(double exponent) {
  const double series[] = {EXP_SERIES};
  const double whole = rint(exponent), x = (whole - exponent) * LN2;
  double total = series[0];
#pragma unroll
  for (unsigned term = 1; term < sizeof(series) / sizeof(double); ++term) total = total * x + series[term];
  return total * __longlong_as_double((long long)(1023 - (int)whole) << 52);
}

// A row's anomaly score or mean path. `divisor` is NaN for an empty row, and else 1 unless DIVIDED.
template <bool DIVIDED = ENVELOPE>
__device__ inline double result(const Model* model, unsigned long long leaves, double divisor, bool score) {
  if (divisor != divisor) return not_a_number();
  double path = (double)leaves / model->leaf_units;
  if (DIVIDED) path /= divisor;
  return score ? half_power(path / model->normaliser) : path;
}
