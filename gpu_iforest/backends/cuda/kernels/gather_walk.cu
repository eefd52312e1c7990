// The walk for any forest, over a table in global memory: `x` is (rows, columns), with each column's rows
// side by side. Every warp covers all of the block's rows, and takes trees of its own.
// Defines: TERMS (of a normal that the walk applies itself; 0 where the table holds the columns), and
// DISTANCE_UNIT (the deep forest's: what a score's mean distance from the cuts is a share of; else 0).
//
// A node is two words: its cut, and its column above a bit that sends a gap right.
// A term is two words: its weight, and its feature.

enum Output { PATH, SCORE, TREES };

struct Shared {
  unsigned long long leaves[ROWS], distances[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES && ROWS == 32, "shared memory differs from plans.py");

// A projection fits float32, whatever the matmul held it in.
__device__ inline float column_of(const Input& table, long long row, unsigned column, const uint2* terms) {
  if (!TERMS) return narrowed(table.at(row, column));
  float projection = 0;
#pragma unroll 4
  for (int i = 0; i != TERMS; ++i) {
    const uint2 term = __ldg(terms + (long long)column * TERMS + i);
    projection = exact_sum(projection, __uint_as_float(term.x), __ldg(table.cell<float>(row, term.y)));
  }
  return projection;
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void gather_walk(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const unsigned* __restrict__ forest, int trees, int output,
    const double* __restrict__ divisors, double* __restrict__ results) {
  Shared& shared = *(Shared*)shared_memory();
  const Input table{x, rows, row_stride, feature_stride, doubles != 0};
  const int lane = threadIdx.x % 32, slots = trees << DEPTH;
  const uint2* nodes = (const uint2*)forest;
  const unsigned* leaves = forest + 2 * slots;
  const bool wanted = first_row() + lane < rows;
  const long long row = min(first_row() + lane, rows - 1);
  const double divisor = divisors[row];
  if (threadIdx.x < ROWS) shared.leaves[lane] = shared.distances[lane] = 0;
  __syncthreads();

  unsigned long long total = 0, distances = 0;
#pragma unroll 1
  for (int tree = threadIdx.x / 32; tree < trees; tree += THREADS / 32) {
    int node = 1;
    float distance = 0, splits = 0;
#pragma unroll 1
    for (int level = 0; level < DEPTH; ++level) {
      const uint2 test = __ldg(nodes + (tree << DEPTH) + node);
      const float value = column_of(table, row, test.y >> 1, (const uint2*)(leaves + slots));
      const float cut = __uint_as_float(test.x);
      if (DISTANCE_UNIT > 0 && test.x != 0x7f800000u) distance += fabsf(value - cut), ++splits;
      node = 2 * node + (value == value ? value > cut : test.y & 1);
    }
    const unsigned leaf = __ldg(leaves + (tree << DEPTH) + node - (1 << DEPTH));
    total += leaf;
    if (DISTANCE_UNIT > 0) distances += (unsigned)rintf(distance / fmaxf(splits, 1.f));
    if (output == TREES && wanted)
      results[row * trees + tree] = divisor == divisor ? leaf / (model->leaf_units / trees) : not_a_number();
  }
  if (output == TREES) return;
  atomicAdd(&shared.leaves[lane], total);
  if (DISTANCE_UNIT > 0) atomicAdd(&shared.distances[lane], distances);
  __syncthreads();
  if (threadIdx.x >= ROWS || !wanted) return;
  double found = result<true>(model, shared.leaves[lane], divisor, output == SCORE);
  if constexpr (DISTANCE_UNIT > 0)
    if (output == SCORE) found *= (double)shared.distances[lane] / ((double)DISTANCE_UNIT * trees);
  results[row] = found;
}
