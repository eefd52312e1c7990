// Walk for axis-parallel forests: a thread a row, eight trees in flight. Wide rows leave no room for
// a thread each, so then several share each row, and take different groups of trees.
// Defines: SEARCH_DEPTH, RANK_SHIFT.
//
// Each value is first replaced by its rank: how many of the forest's cuts on its feature lie below it.
// A node then fits one word, which halves its look-ups. From the top: the cut's own rank, where the feature
// starts in the tile, in bytes, and a last bit that sends a gap right.
// A node's place in its level has a bit for each turn, the first turn lowest, so that a step is one addition.

constexpr int WALKERS = THREADS / ROWS;  // threads a row
constexpr unsigned GAP = ~0u;

struct Shared {
  alignas(16) unsigned stage[STAGED_WORDS ? STAGED_WORDS : 4];
  float cells[FEATURES * ROWS];
  unsigned gaps[ROWS];
  unsigned long long leaves[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "shared memory differs from plans.py");
static_assert(WALKERS == 1 || !STAGED_WORDS, "the whole block stages one group at a time");

// `cuts` has a search tree for each feature, as a heap. Every thread calls this, and then sees the tile.
__device__ inline void to_ranks(const float* cuts, Tile<int> tile, Shared& shared) {
  unsigned gaps[4] = {};
#pragma unroll 2
  for (int feature = own_team(); feature < FEATURES; feature += TEAMS) {
    const float* search = settled(cuts + (feature << SEARCH_DEPTH));
    Quad values = tile.quad(feature);
    unsigned node[4] = {1, 1, 1, 1};
#pragma unroll
    for (int level = 0; level < SEARCH_DEPTH; ++level)
      FOUR(i) node[i] = child(node[i], values.of[i] > __ldg(search + node[i]) ? ~0u : 0);
    FOUR(i) {
      const bool missing = values.of[i] != values.of[i];
      gaps[i] += missing;
      values.of[i] = __uint_as_float(missing ? GAP : (node[i] - (1 << SEARCH_DEPTH)) << RANK_SHIFT);
    }
    tile.quad(feature) = values;
  }
  if (gaps[0] | gaps[1] | gaps[2] | gaps[3]) FOUR(i) atomicAdd(&shared.gaps[4 * own_quad() + i], gaps[i]);
  __syncthreads();
}

// The sum of a row's leaves in one group. A node is followed as if its level were at the start of `stage`.
template <bool GAPS>
__device__ inline unsigned walk(const char* stage, const unsigned* group, const float* ranks) {
  const auto heap = [&](int level, int tree, const char* node) {
    const int start = (8 + tree) << level;
    if ((16 << level) <= STAGED_WORDS) return at_byte<unsigned>(node, 4 * start);
    return __ldg((const unsigned*)((const char*)(group + start) + (node - stage)));
  };
  const char* node[8];
  unsigned sum = 0;
#pragma unroll
  for (int tree = 0; tree < 8; ++tree) node[tree] = stage;
#pragma unroll
  for (int level = 0; level < DEPTH; ++level) {
#pragma unroll
    for (int tree = 0; tree < 8; ++tree) {
      const unsigned test = heap(level, tree, node[tree]);
      const unsigned rank = at_byte<unsigned>(ranks, test & ((1 << RANK_SHIFT) - 2));
      if (GAPS && rank == GAP ? test & 1 : rank > test) node[tree] += 4 << level;
    }
  }
#pragma unroll
  for (int tree = 0; tree < 8; ++tree) sum += heap(DEPTH, tree, node[tree]);
  return sum;
}

// The search trees follow the last group.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void axis_walk(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const unsigned* __restrict__ forest, int trees, int score,
    double* __restrict__ results) {
  Shared& shared = *(Shared*)shared_memory();
  const int row = threadIdx.x % ROWS, walker = WALKERS > 1 ? threadIdx.x / ROWS : 0, groups = (trees + 7) / 8;
  if (walker == 0) shared.leaves[row] = shared.gaps[row] = 0;
  const Tile<int> tile{shared.cells, ROWS};
  standardise(Input{x, rows, row_stride, feature_stride, doubles != 0}, first_row(), model, tile);
  __syncthreads();
  to_ranks((const float*)forest + (long long)groups * HEAP_WORDS, tile, shared);
  const unsigned gaps = shared.gaps[row];
  const float* ranks = &tile(0, row);
  const bool any_gap = __any_sync(WARP, gaps);

  unsigned long long leaves = 0;
#pragma unroll 1
  for (int index = walker; index < groups; index += WALKERS) {
    const unsigned* group = settled(forest + (long long)index * HEAP_WORDS);
    if (STAGED_WORDS) {
      __syncthreads();
      prefetch(shared.stage, group);
      finish_copies();
      __syncthreads();
    }
    const char* stage = (const char*)(STAGED_WORDS ? shared.stage : group);
    leaves += any_gap ? walk<true>(stage, group, ranks) : walk<false>(stage, group, ranks);
  }
  if (WALKERS > 1) {
    atomicAdd(&shared.leaves[row], leaves);
    __syncthreads();
    leaves = shared.leaves[row];
  }
  if (walker == 0 && first_row() + row < rows)
    results[first_row() + row] = result(model, leaves, gaps < FEATURES ? 1 : not_a_number(), score);
}
