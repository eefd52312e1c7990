// Fused projection and walk for level-shared oblique forests, without tensor cores. It reads only the
// features that a normal weighs, so the walk costs the same at any width. Teams take trees in turn.
// Defines: RUN.
//
// A tree is the first Pair of each level's normal, and a heap of its cuts and then its leaves. The rest
// of its normals come in runs of RUN pairs: the heap's unused first word says where, and the low bits of a
// first pair's first place say how many.

constexpr int TREE_WORDS = 4 * DEPTH + (2 << DEPTH);
constexpr unsigned RUNS = 31;

struct Shared {
  alignas(16) float cells[FEATURES * ROWS];
  Survey survey;
  unsigned long long leaves[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "shared memory differs from plans.py");

__device__ inline void add_terms(float (&projection)[4], Pair pair, const Quad* cells) {
#pragma unroll
  for (int term = 0; term < 2; ++term) {
    const Quad values = at_byte<Quad>(cells, pair.places[term]);
    FOUR(i) projection[i] = exact_sum(projection[i], pair.weights[term], values.of[i]);
  }
}

// Add to each of a quad's rows its leaf in one tree.
__device__ inline void walk(
    const unsigned* forest, int tree, const Quad* cells, unsigned long long (&leaves)[4]) {
  const Pair* firsts = (const Pair*)(forest + (long long)tree * TREE_WORDS);
  const unsigned* heap = settled((const unsigned*)(firsts + DEPTH));
  const Pair* rest = (const Pair*)forest + __ldg(heap);
  unsigned node[4], reached[4];  // `reached` is a cut, and at last a leaf
  FOUR(i) reached[i] = __ldg(heap + (node[i] = 1));
  Pair coming = firsts[0];
#pragma unroll(DEPTH <= 8 ? DEPTH : 1)
  for (int level = 0; level < DEPTH; ++level) {
    Pair first = coming;
    if (level + 1 < DEPTH) coming = firsts[level + 1];
    unsigned runs = first.places[0] & RUNS;
    first.places[0] -= runs;
    float projection[4] = {};
    add_terms(projection, first, cells);
#pragma unroll 1
    for (; runs; --runs)
#pragma unroll
      for (int pair = 0; pair < RUN; ++pair) add_terms(projection, *rest++, cells);
    // No cut is -0.0, so a projection that equals its cut leaves +0.0, and goes left.
    FOUR(i) {
      const float margin = minus(__uint_as_float(reached[i]), projection[i]);
      reached[i] = __ldg(heap + (node[i] = child(node[i], __float_as_uint(margin))));
    }
  }
  FOUR(i) leaves[i] += reached[i];
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void sparse_walk(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const unsigned* __restrict__ forest, int trees, int score,
    double* __restrict__ results) {
  Shared& shared = *(Shared*)shared_memory();
  const Tile<int> tile{shared.cells, ROWS};
  if (threadIdx.x < ROWS) shared.leaves[threadIdx.x] = 0;
  prepare_rows(Input{x, rows, row_stride, feature_stride, doubles != 0}, model, tile, shared.survey);

  unsigned long long leaves[4] = {};
#pragma unroll 1
  for (int tree = own_team(); tree < trees; tree += TEAMS) walk(forest, tree, &tile.quad(0), leaves);
  FOUR(i) atomicAdd(&shared.leaves[4 * own_quad() + i], leaves[i]);
  __syncthreads();
  if (const int row = threadIdx.x; row < ROWS && first_row() + row < rows)
    results[first_row() + row] = result(model, shared.leaves[row], shared.survey.divisor(model, row), score);
}
