// The deep forest's networks, from their first layer's sums `x` to their outputs: `table` is (FEATURES, rows).
// Every warp covers all of the block's rows, and takes networks of its own.
// Defines: NETWORKS, FIRST (the first layer's units), LATER (the others', each after a comma), WIDEST (the
// most), ONE, SUM (a type that holds a unit's), and a network's WEIGHTS (of the later layers) and UNITS.

constexpr bool UNROLLED = UNITS <= 64;  // so that the units stay in registers

// One network's parameters, from the current layer on. `scales` is each unit's gain and offset.
struct Network {
  const int* weights;
  const double* scales;
  float* outputs;
  long long pitch;

  __device__ int activated(double sum, int unit) const {
    sum = sum * scales[2 * unit] + scales[2 * unit + 1];
    return (int)rint(sum / (fabs(sum) + 1) * ONE);
  }
};

template <int IN>
__device__ inline void pass_on(int* inputs, int*, Network own, int network) {
#pragma unroll(UNROLLED ? IN : 1)
  for (int unit = 0; unit < IN; ++unit) own.outputs[(network * IN + unit) * own.pitch] = inputs[unit];
}

template <int IN, int OUT, int... REST>
__device__ inline void pass_on(int* inputs, int* outputs, Network own, int network) {
  own.scales += 2 * IN;
#pragma unroll(UNROLLED ? OUT : 1)
  for (int unit = 0; unit < OUT; ++unit, own.weights += IN) {
    SUM sum = 0;
#pragma unroll(UNROLLED ? IN : 1)
    for (int input = 0; input < IN; ++input) sum += (SUM)own.weights[input] * inputs[input];
    outputs[unit] = own.activated((double)sum, unit);
  }
  pass_on<OUT, REST...>(outputs, inputs, own, network);
}

extern "C" __global__ __launch_bounds__(THREADS) void layers(
    const char* x, long long rows, long long row_stride, long long feature_stride, int, const Model*,
    const int* __restrict__ weights, const double* __restrict__ scales, const double* __restrict__ sizes,
    float* __restrict__ table, double* __restrict__ divisors) {
  const Input sums{x, rows, row_stride, feature_stride, true};
  const long long row = first_row() + threadIdx.x % 32;
  if (row >= rows) return;
  if (threadIdx.x < 32) divisors[row] = sizes[row] == sizes[row] ? 1 : not_a_number();
#pragma unroll 1
  for (int network = threadIdx.x / 32; network < NETWORKS; network += THREADS / 32) {
    const Network own{weights + (long long)network * WEIGHTS, scales + 2LL * network * UNITS, table + row, rows};
    // Layers take turns in these. Given an array each, NVRTC 13.0 loses some of a layer's inputs.
    int outputs[WIDEST], spare[WIDEST];
#pragma unroll(UNROLLED ? FIRST : 1)
    for (int unit = 0; unit < FIRST; ++unit)
      outputs[unit] = own.activated(sums.at(row, network * FIRST + unit), unit);
    pass_on<FIRST LATER>(outputs, spare, own, network);
  }
}
