// Fused projection and walk for level-shared oblique forests (compute capability 8.0 and up).
// Defines: SUM (a type that holds two leaves of every group).
//
// One 16x8 tensor-core product gives 16 rows' projections on one level's normal in each tree of a
// group, and leaves each thread holding two rows in two trees, which it walks itself: no projection
// reaches memory.
//
// Look-ups in shared memory limit the speed, so the heap is laid out for its banks. A warp reads four
// trees at once, and their nodes alternate, which gives each tree eight banks of its own.

constexpr int TILES = 2 * ROWS / THREADS;  // of 16 rows, in each warp
constexpr int SLABS = (FEATURES + 15) / 16;
constexpr int NORMAL_WORDS = DEPTH * SLABS * 64;  // bfloat16 pairs in fragment order
constexpr int GROUP_WORDS = NORMAL_WORDS + HEAP_WORDS;

// The rows pass through the same shared memory that then holds two groups by turns.
constexpr int WORKING_WORDS = FEATURES * ROWS > 2 * STAGED_WORDS ? FEATURES * ROWS : 2 * STAGED_WORDS;
static_assert(4 * WORKING_WORDS + sizeof(Survey) == SHARED_BYTES, "shared memory differs from plans.py");

// A small envelope comes as an argument, which instructions read with no load. Loads share the
// path to shared memory, and that is what limits the walk.
struct PassedLimits {
  Limits limits[SIZE];
};

// A warp's rows as tensor-core operands: each row's 17 bits in two bfloat16 limbs, without loss.
struct Limbs {
  unsigned high[TILES][SLABS][4], low[TILES][SLABS][4];
};

// A thread holds part of rows own_row(0) to own_row(2 * TILES - 1) of its block.
__device__ inline int own_row(int half) {
  return threadIdx.x / 32 * 16 * TILES + threadIdx.x % 32 / 4 + 8 * half;
}

__device__ inline void split_rows(Tile<int> tile, const Survey& survey, Limbs& limbs) {
#pragma unroll
  for (int half = 0; half < 2 * TILES; ++half) {
    const int row = own_row(half), quad = threadIdx.x % 4;
    const float magic = survey.magic(row);
    const auto value = [&](int feature) {
      return feature < FEATURES ? snapped(tile(feature, row), magic) : 0.f;
    };
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const float a = value(8 * i + quad), b = value(8 * i + 4 + quad);
      const unsigned top = bfloat_pair(a, b);
      limbs.high[half / 2][i / 2][half % 2 + 2 * (i % 2)] = top;
      limbs.low[half / 2][i / 2][half % 2 + 2 * (i % 2)] =
          bfloat_pair(a - __uint_as_float(top << 16), b - __uint_as_float(top & 0xffff0000u));
    }
  }
}

// A node's byte offset in its level is the XOR of these, for its right turns. Every turn moves its bank.
__device__ constexpr unsigned turn(int level) { return 16u << level | 16u << level % 3; }

// Add to each of a thread's rows its leaves in two of the group's trees.
__device__ inline void walk(
    const unsigned* stage, const unsigned* group, const Limbs& limbs, SUM (&sums)[2 * TILES]) {
  const auto heap = [&](int level, int half, unsigned offset) {
    const bool staged = NORMAL_WORDS + (16 << level) <= STAGED_WORDS;
    return at_byte<unsigned>((staged ? stage : group) + NORMAL_WORDS + ((8 + 4 * half) << level), offset);
  };
  const uint2* normals = (const uint2*)stage + threadIdx.x % 32;
  const unsigned root = threadIdx.x % 4 * 4;
  unsigned offsets[4 * TILES], reached[4 * TILES];  // `reached` is a cut, and at last a leaf
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) offsets[i] = root, reached[i] = heap(0, i % 2, root);
#pragma unroll
  for (int level = 0; level < DEPTH; ++level) {
    float projection[TILES][4] = {};
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const uint2 normal = normals[(level * SLABS + slab) * 32];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const auto &high = limbs.high[tile][slab], &low = limbs.low[tile][slab];
        if (FEATURES - 16 * slab > 8) {
          multiply_add(projection[tile], low, normal);
          multiply_add(projection[tile], high, normal);
        } else {  // both limbs of half a slab fit one product
          multiply_add(projection[tile], {high[0], high[1], low[0], low[1]}, {normal.x, normal.x});
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i) {
      const bool right = projection[i / 4][i % 4] > __uint_as_float(reached[i]);
      if (right) offsets[i] ^= turn(level);
      // A root's two children are read once for all of a thread's rows.
      const unsigned children[2] = {heap(1, i % 2, root), heap(1, i % 2, root ^ turn(0))};
      reached[i] = level ? heap(level + 1, i % 2, offsets[i]) : right ? children[1] : children[0];
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * TILES; i += 2) sums[i / 2] += reached[i] + reached[i + 1];
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void project_walk(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const unsigned* __restrict__ forest, int groups, int score,
    double* __restrict__ results
#if LIMITS_BY_VALUE
    , const __grid_constant__ PassedLimits passed) {
  const Limits* limits = passed.limits;
#else
    ) {
  const Limits* limits = model->envelope();
#endif
  unsigned* stages = shared_memory();
  Survey& survey = *(Survey*)(stages + WORKING_WORDS);
  const Tile<int> tile{(float*)stages, ROWS};
  read_and_survey(Input{x, rows, row_stride, feature_stride, doubles != 0}, model, limits, tile, survey);
  Limbs limbs;
  split_rows(tile, survey, limbs);
  __syncthreads();

  SUM sums[2 * TILES] = {};
  prefetch(stages, forest);
#pragma unroll 1
  for (int group = 0; group < groups; ++group, forest += GROUP_WORDS) {
    finish_copies();
    __syncthreads();
    if (group + 1 < groups) prefetch(stages + (~group & 1) * STAGED_WORDS, forest + GROUP_WORDS);
    walk(stages + (group & 1) * STAGED_WORDS, forest, limbs, sums);
  }

  // Four lanes share each row's sum, so each takes a different row to finish.
#pragma unroll
  for (int first = 0; first < 2 * TILES; first += 4) {
    const int mine = first + threadIdx.x % 4;
    unsigned long long leaves = 0;
#pragma unroll
    for (int half = first; half < first + 4 && half < 2 * TILES; ++half) {
      unsigned long long total = sums[half];
      total += __shfl_xor_sync(WARP, total, 1);
      total += __shfl_xor_sync(WARP, total, 2);
      if (half == mine) leaves = total;
    }
    if (const int row = own_row(mine); mine < 2 * TILES && first_row() + row < rows)
      results[first_row() + row] = result(model, leaves, survey.divisor(model, row), score);
  }
}
