// Fused projection and walk for level-shared oblique forests (compute capability 8.0 and up).
// Defines: SUM (a type that holds two leaves of every group), PASSED_BYTES (of an envelope, or 0).
//
// One 16x8 tensor-core product gives 16 rows' projections on one level's normal in each tree of a
// group, and leaves each thread holding two rows in two trees, which it walks itself: no projection
// reaches memory.
//
// Look-ups in shared memory limit the speed, so the heap is laid out for its banks. A warp reads four
// trees at once, and their nodes alternate, which gives each tree eight banks of its own.

constexpr int TILES = 2 * ROWS / THREADS;  // of 16 rows, in each warp
constexpr int SUMS = TILES > 1 ? 2 * TILES : 4;
constexpr int SLABS = (FEATURES + 15) / 16;
constexpr int NORMAL_WORDS = DEPTH * SLABS * 64;  // bfloat16 pairs in fragment order
constexpr int GROUP_WORDS = NORMAL_WORDS + HEAP_WORDS;

// The rows pass through the same shared memory that then holds two groups by turns.
constexpr int PITCH = ROWS + 8;  // so that the features that a warp splits at once are in different banks
constexpr int WORKING_WORDS = FEATURES * PITCH > 2 * STAGED_WORDS ? FEATURES * PITCH : 2 * STAGED_WORDS;
static_assert(4 * WORKING_WORDS + sizeof(Survey) == SHARED_BYTES, "shared memory differs from plans.py");

// A small envelope comes as an argument, through the constant cache. Other loads share the
// path to shared memory, and that is what limits the walk.
struct PassedEnvelope {
  Range parts[PASSED_BYTES ? PASSED_BYTES / sizeof(Range) : 1];
};

// A warp's rows as tensor-core operands: each row's 17 bits in two bfloat16 limbs, without loss.
struct Limbs {
  unsigned high[TILES][SLABS][4], low[TILES][SLABS][4];
};

// A thread holds part of rows own_row(0) to own_row(2 * TILES - 1) of its block.
__device__ inline int own_row(int half) { return threadIdx.x / 4 * 2 * TILES + half; }

__device__ inline void split_rows(Tile<int> tile, const Survey& survey, Limbs& limbs) {
  struct alignas(TILES > 1 ? 16 : 8) Values {
    float of[2 * TILES];
  };
  const auto values = [&](int feature) {
    return feature < FEATURES ? *(Values*)&tile(feature, own_row(0)) : Values{};
  };
#pragma unroll
  for (int i = 0; i < 2 * SLABS; ++i) {
    const Values first = values(8 * i + threadIdx.x % 4), second = values(8 * i + 4 + threadIdx.x % 4);
#pragma unroll
    for (int half = 0; half < 2 * TILES; ++half) {
      const float magic = survey.magic(own_row(half));
      const float a = snapped(first.of[half], magic), b = snapped(second.of[half], magic);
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
    const unsigned* stage, const unsigned* group, const Limbs& limbs, SUM (&sums)[SUMS]) {
  const auto heap = [&](int level, int half, unsigned offset) {
    const bool staged = NORMAL_WORDS + (16 << level) <= STAGED_WORDS;
    const unsigned* moved = (const unsigned*)((const char*)(staged ? stage : group) + offset);
    return moved[NORMAL_WORDS + ((8 + 4 * half) << level)];
  };
  const uint2* normals = (const uint2*)stage + threadIdx.x % 32;
  const unsigned root = threadIdx.x % 4 * 4;
  unsigned offsets[4 * TILES], reached[4 * TILES];  // `reached` is a cut, and at last a leaf
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) offsets[i] = root, reached[i] = heap(0, i % 2, root);
#pragma unroll
  for (int level = 0; level < DEPTH; ++level) {
    if (level && level % 2 == 0) __syncwarp();  // or the assembler loads so far ahead that registers spill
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
      const float value = projection[i / 4][i % 4], cut = __uint_as_float(reached[i]);
      if (level) {
        reached[i] = heap(level + 1, i % 2, offsets[i] = turned(offsets[i], turn(level), value, cut));
      } else {  // A root's two children are read once for all of a thread's rows.
        const unsigned left = heap(1, i % 2, root), right = heap(1, i % 2, root ^ turn(0));
        offsets[i] = value > cut ? root ^ turn(0) : root, reached[i] = value > cut ? right : left;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * TILES; i += 2) sums[i / 2] += reached[i] + reached[i + 1];
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void project_walk(
    const char* x, long long rows, long long row_stride, long long feature_stride, int doubles,
    const Model* __restrict__ model, const unsigned* __restrict__ forest, int trees, int score,
    double* __restrict__ results
#if PASSED_BYTES
    , const __grid_constant__ PassedEnvelope passed) {
  const Envelope* envelope = (const Envelope*)&passed;
#else
    ) {
  const Envelope* envelope = model->envelope();
#endif
  unsigned* stages = shared_memory();
  Survey& survey = *(Survey*)(stages + WORKING_WORDS);
  const Tile<int> tile{(float*)stages, PITCH};
  read_and_survey(Input{x, rows, row_stride, feature_stride, doubles != 0}, model, envelope, tile, survey);
  Limbs limbs;
  split_rows(tile, survey, limbs);
  __syncthreads();

  const int groups = (trees + 7) / 8;
  SUM sums[SUMS] = {};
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
    const auto swapped = [](auto even, auto odd, int flip) {
      const auto given = __shfl_xor_sync(WARP, threadIdx.x & flip ? even : odd, flip);
      return (unsigned long long)(threadIdx.x & flip ? odd : even) + given;
    };
    const SUM* own = sums + first;
    const auto leaves = swapped(swapped(own[0], own[1], 1), swapped(own[2], own[3], 1), 2);
    if (const int row = own_row(mine); mine < 2 * TILES && first_row() + row < rows)
      results[first_row() + row] = result(model, leaves, survey.divisor(model, row), score);
  }
}
