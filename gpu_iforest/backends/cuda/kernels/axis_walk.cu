// Walk for axis-parallel forests: a thread a row, eight trees in flight. Wide rows leave no room for
// a thread each, so then teams of threads share the rows and take different groups of trees.
// Defines: SEARCH_DEPTH, FEATURE_BITS.
//
// Each value is first replaced by its rank: how many of the forest's cuts on its feature lie below it.
// A node then fits one word, which halves its look-ups. From the top: a zero, the cut's own rank,
// a bit that sends a gap right, and the feature.

constexpr int RANK_SHIFT = FEATURE_BITS + 1;
constexpr unsigned GAP = ~0u;

struct Shared {
  alignas(16) unsigned stage[STAGED_WORDS ? STAGED_WORDS : 4];
  float cells[FEATURES * ROWS];
  unsigned flags[ROWS];
  unsigned long long leaves[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "shared memory differs from plans.py");
static_assert(TEAMS == 1 || !STAGED_WORDS, "the whole block stages one group at a time");

// `cuts` has a search tree for each feature, as a heap.
__device__ inline void to_ranks(const float* cuts, const int (&features)[BATCH], float (&values)[BATCH]) {
  const float* search[BATCH];
  unsigned node[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; ++i) search[i] = settled(cuts + (features[i] << SEARCH_DEPTH)), node[i] = 1;
#pragma unroll
  for (int level = 0; level < SEARCH_DEPTH; ++level)
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      node[i] = child(node[i], values[i] > __ldg(search[i] + node[i]) ? ~0u : 0);
#pragma unroll
  for (int i = 0; i < BATCH; ++i)
    values[i] = __uint_as_float(values[i] != values[i] ? GAP : (node[i] - (1 << SEARCH_DEPTH)) << RANK_SHIFT);
}

// The sum of a row's leaves in one group.
template <bool GAPS>
__device__ inline unsigned walk(const Shared& shared, const unsigned* group, unsigned row) {
  const auto heap = [&](int level, unsigned at) {
    return (16 << level) <= STAGED_WORDS ? shared.stage[at] : __ldg(group + at);
  };
  unsigned node[8], sum = 0;
#pragma unroll
  for (int tree = 0; tree < 8; ++tree) node[tree] = 8 + tree;
#pragma unroll
  for (int level = 0; level < DEPTH; ++level) {
#pragma unroll
    for (int tree = 0; tree < 8; ++tree) {
      const unsigned test = heap(level, node[tree]);
      const unsigned rank = at_byte<unsigned>(shared.cells, test % (1 << FEATURE_BITS) * 4 * ROWS | 4 * row);
      node[tree] = child(node[tree], GAPS && rank == GAP ? test << (31 - FEATURE_BITS) : test - rank);
    }
  }
#pragma unroll
  for (int tree = 0; tree < 8; ++tree) sum += heap(DEPTH, node[tree]);
  return sum;
}

// The search trees follow the last group.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void axis_walk(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const unsigned* __restrict__ forest, int groups, int score,
    double* __restrict__ results) {
  Shared& shared = *(Shared*)shared_memory();
  const int row = threadIdx.x % ROWS, team = TEAMS > 1 ? warp_index() / (ROWS / 32) : 0;
  if (team == 0) shared.leaves[row] = 0;
  const Tile<int> tile{shared.cells, ROWS};
  standardise(Input{x, rows, row_stride, feature_stride, doubles != 0}, model, tile, shared.flags);
  const float* cuts = (const float*)forest + (long long)groups * HEAP_WORDS;
  straighten(tile, [&](const auto& features, auto& values) { to_ranks(cuts, features, values); });
  const bool gaps = __any_sync(WARP, shared.flags[row] & HAS_GAP);

  unsigned long long leaves = 0;
#pragma unroll 1
  for (int index = team; index < groups; index += TEAMS) {
    const unsigned* group = settled(forest + (long long)index * HEAP_WORDS);
    if (STAGED_WORDS) {
      __syncthreads();
      prefetch(shared.stage, group);
      finish_copies();
      __syncthreads();
    }
    leaves += gaps ? walk<true>(shared, group, row) : walk<false>(shared, group, row);
  }
  if (TEAMS > 1) {
    atomicAdd(&shared.leaves[row], leaves);
    __syncthreads();
    leaves = shared.leaves[row];
  }
  const double divisor = shared.flags[row] & HAS_READING ? 1 : not_a_number();
  if (team == 0 && first_row() + row < rows)
    results[first_row() + row] = result(model, leaves, divisor, score);
}
