// Everything of a forest but its trees and normals, as packing.py lays it out, and the final score.
// The kernels are compiled with --fmad=false: each operation rounds once, as it does in NumPy.
// Defines: FEATURES, OBLIQUE, ENVELOPE, LN2, EXP_SERIES. The sizes that differ among the machines of a
// fleet are not compiled in, so that those share their kernels.

constexpr unsigned WARP = 0xffffffffu;

struct alignas(16) Scale {
  double center, scale;
};

struct Envelope;  // in survey.cuh

// An oblique forest's relations follow this, and then any envelope.
struct Model {
  double leaf_units;  // a sum of leaves over this is a mean path
  double normaliser, weight, breach;
  int blocks, size, envelope_start;  // the last is in bytes
  Scale scales[FEATURES];

  __device__ const double* precision() const { return (const double*)(this + 1); }
  __device__ const double* target() const { return precision() + blocks * size * size; }
  __device__ const int* members() const { return (const int*)(target() + blocks * size); }
  __device__ const Envelope* envelope() const {
    return (const Envelope*)((const char*)this + envelope_start);
  }
};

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
