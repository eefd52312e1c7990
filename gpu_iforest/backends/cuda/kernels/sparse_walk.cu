// Fused projection and walk for level-shared oblique forests, without tensor cores. It reads only the
// features that a normal weighs, so the walk costs the same at any width.
// Defines: CHUNKS (of eight terms, in a normal).
//
// Every warp covers all of the block's rows, and takes groups of trees of its own.
// A term is one word: the weight as a bfloat16 above the feature. A normal's unused terms are zero, and last.

constexpr int EACH = ROWS / 32;  // rows a thread
constexpr int NORMAL_WORDS = DEPTH * CHUNKS * 64;
constexpr int GROUP_WORDS = NORMAL_WORDS + HEAP_WORDS;

struct Shared {
  alignas(16) float cells[FEATURES * ROWS];
  Survey survey;
  unsigned long long leaves[ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "shared memory differs from plans.py");

// One feature of a thread's rows, or one projection of them.
struct alignas(4 * EACH) Values {
  float of[EACH];
};

// Add the two terms that `lane` holds.
__device__ inline void add_terms(Values& projection, uint2 held, int lane, const float* cells) {
  const unsigned terms[2] = {__shfl_sync(WARP, held.x, lane), __shfl_sync(WARP, held.y, lane)};
#pragma unroll
  for (const unsigned term : terms) {
    const Values values = at_byte<Values>(cells, (term & 0xffffu) * 4 * ROWS | threadIdx.x % 32 * 4 * EACH);
#pragma unroll
    for (int row = 0; row < EACH; ++row)
      projection.of[row] = exact_sum(projection.of[row], __uint_as_float(term & 0xffff0000u), values.of[row]);
  }
}

// Add to each of a thread's rows its leaves in one group. Four lanes hold a chunk of each tree's normal.
__device__ inline void walk(const unsigned* group, const float* cells, unsigned long long (&leaves)[EACH]) {
  const unsigned* heap = settled(group + NORMAL_WORDS);
  const uint2* normals = (const uint2*)group + threadIdx.x % 32;
  uint2 coming = __ldg(normals);
  unsigned node[8 * EACH], reached[8 * EACH];  // `reached` is a cut, and at last a leaf
#pragma unroll
  for (int i = 0; i < 8 * EACH; ++i) reached[i] = __ldg(heap + (node[i] = 8 + i / EACH));
#pragma unroll 1
  for (int level = 0; level < DEPTH; ++level) {
    Values projections[8] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const uint2 held = coming;
      coming = __ldg(normals + 32 * min(level * CHUNKS + chunk + 1, DEPTH * CHUNKS - 1));
#pragma unroll
      for (int tree = 0; tree < 8; ++tree) add_terms(projections[tree], held, 4 * tree, cells);
      // Most of a robust forest's normals end here.
      const unsigned used = __ballot_sync(WARP, held.x != 0);
#pragma unroll
      for (int tree = 0; tree < 8; ++tree)
        if (used >> 4 * tree & 2) {
#pragma unroll
          for (int lane = 1; lane < 4; ++lane) add_terms(projections[tree], held, 4 * tree + lane, cells);
        }
    }
    // No cut is -0.0, so a projection that equals its cut leaves +0.0, and goes left.
#pragma unroll
    for (int i = 0; i < 8 * EACH; ++i) {
      const float margin = minus(__uint_as_float(reached[i]), projections[i / EACH].of[i % EACH]);
      reached[i] = __ldg(heap + (node[i] = child(node[i], __float_as_uint(margin))));
    }
  }
#pragma unroll
  for (int i = 0; i < 8 * EACH; ++i) leaves[i % EACH] += reached[i];
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void sparse_walk(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const unsigned* __restrict__ forest, int groups, int score,
    double* __restrict__ results) {
  Shared& shared = *(Shared*)shared_memory();
  if (threadIdx.x < ROWS) shared.leaves[threadIdx.x] = 0;
  const Input input{x, rows, row_stride, feature_stride, doubles != 0};
  prepare_rows(input, model, Tile<int>{shared.cells, ROWS}, shared.survey);

  unsigned long long leaves[EACH] = {};
#pragma unroll 1
  for (int group = warp_index(); group < groups; group += THREADS / 32)
    walk(forest + (long long)group * GROUP_WORDS, shared.cells, leaves);
#pragma unroll
  for (int row = 0; row < EACH; ++row) atomicAdd(&shared.leaves[threadIdx.x % 32 * EACH + row], leaves[row]);
  __syncthreads();
  if (const int row = threadIdx.x; row < ROWS && first_row() + row < rows)
    results[first_row() + row] = result(model, shared.leaves[row], shared.survey.divisor(model, row), score);
}
