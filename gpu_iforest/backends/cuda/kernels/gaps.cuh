// Filling the gaps in one block of related features, in the order of Relations.filled.
// `gaps` has a bit for each missing member.
//
// A thread solves its own row if that has few gaps, and the warp solves the others together. One
// thread's room for the largest system would be 4 KB, which the driver reserves for every thread
// that the GPU can hold.
#if OBLIQUE

constexpr int MOST_GAPS = FEATURES < 32 ? FEATURES : 32, FEW = FEATURES < 8 ? FEATURES : 8;

// One row's values in one block.
template <class Index>
struct Block {
  const Model* model;
  Tile<Index> tile;
  unsigned* peaks;  // each row's largest magnitude, as bits
  int first, row;   // the block's first slot

  __device__ int feature(int member) const { return model->members()[first + member]; }
  __device__ double precision(int i, int j) const {
    return model->precision()[(first + i) * model->size + j];
  }

  __device__ float value(int member) const {
    const int at = feature(member);
    return at < 0 ? 0.f : tile(at, row);
  }

  __device__ void fill(int member, double solution) const {
    const float value = tile(feature(member), row) = flushed(bounded(narrowed(solution)));
    atomicMax(peaks + row, __float_as_uint(fabsf(value)));
  }

  // The precision is symmetric, and reading it down a column keeps a warp's loads together.
  __device__ double right_side(int missing, unsigned gaps) const {
    double right = model->target()[first + missing];
#pragma unroll 4
    for (int member = 0; member < model->size; ++member)
      right -= precision(member, missing) * widened(gaps >> member & 1 ? 0.f : value(member));
    return right;
  }
};

__device__ inline int lowest(unsigned bits) { return __ffs(bits) - 1; }

__device__ inline unsigned without_lowest(unsigned bits) { return bits & (bits - 1); }

template <class Index>
__device__ inline void fill_alone(Block<Index> block, unsigned gaps) {
  double upper[FEW * (FEW + 1) / 2], right[FEW];
  const auto matrix = [&](int i, int j) -> double& { return upper[j * (j + 1) / 2 + i]; };
  int count = 0;
#pragma unroll 1
  for (unsigned columns = gaps; columns; columns = without_lowest(columns), ++count) {
    right[count] = block.right_side(lowest(columns), gaps);
    unsigned rows = gaps;
#pragma unroll 1
    for (int i = 0; i <= count; ++i, rows = without_lowest(rows))
      matrix(i, count) = block.precision(lowest(rows), lowest(columns));
  }
#pragma unroll 1
  for (int pivot = 0; pivot < count - 1; ++pivot) {
#pragma unroll 1
    for (int i = pivot + 1; i < count; ++i) {
      const double factor = matrix(pivot, i) / matrix(pivot, pivot);
#pragma unroll 1
      for (int j = i; j < count; ++j) matrix(i, j) -= factor * matrix(pivot, j);
      right[i] -= factor * right[pivot];
    }
  }
#pragma unroll 1
  for (int pivot = count - 1; pivot >= 0; --pivot) {
    const double solution = right[pivot] / matrix(pivot, pivot);
#pragma unroll 1
    for (int i = 0; i < pivot; ++i) right[i] -= matrix(i, pivot) * solution;
    const int member = 31 - __clz(gaps);
    block.fill(member, solution);
    gaps ^= 1u << member;
  }
}

// Lane j holds column j and right side j. What it computes below the diagonal is never used,
// and lanes past the last column repeat that one.
template <class Index>
__device__ inline void fill_together(Block<Index> block, unsigned gaps) {
  const int lane = threadIdx.x % 32, count = __popc(gaps);
  unsigned rest = gaps;
#pragma unroll 1
  for (int i = 0; i < min(lane, count - 1); ++i) rest = without_lowest(rest);
  const int member = lowest(rest);
  double column[MOST_GAPS], right = block.right_side(member, gaps);
#pragma unroll 1
  for (int i = 0; i < count; ++i) column[i] = block.precision(__shfl_sync(WARP, member, i), member);
#pragma unroll 1
  for (int pivot = 0; pivot < count - 1; ++pivot) {
    const double above = column[pivot], factor = above / __shfl_sync(WARP, above, pivot);
#pragma unroll 1
    for (int i = pivot + 1; i < count; ++i) column[i] -= __shfl_sync(WARP, factor, i) * above;
    const double change = factor * __shfl_sync(WARP, right, pivot);
    if (lane > pivot) right -= change;
  }
#pragma unroll 1
  for (int pivot = count - 1; pivot >= 0; --pivot) {
    const double solution = __shfl_sync(WARP, right, pivot) / __shfl_sync(WARP, column[pivot], pivot);
    double entry = 0;
#pragma unroll 1
    for (int i = 0; i < pivot; ++i) {
      const double offered = __shfl_sync(WARP, column[i], pivot);
      if (lane == i) entry = offered;
    }
    if (lane < pivot) right -= entry * solution;
    if (lane == pivot) right = solution;
  }
  if (lane < count) block.fill(member, right);
}

// Fill the gaps of the lanes that are `wanted`. The whole warp calls this, for one block of 32 rows.
template <class Index>
__device__ inline void fill_gaps(Block<Index> block, bool wanted) {
  unsigned gaps = 0;
#pragma unroll 4
  for (int member = 0; member < block.model->size; ++member) {
    const float value = block.value(member);
    if (wanted && value != value) gaps |= 1u << member;
  }
  const bool few = __popc(gaps) <= FEW;
  if (few) fill_alone(block, gaps);
  if (MOST_GAPS > FEW) {
    __syncwarp();
    for (unsigned lanes = __ballot_sync(WARP, !few); lanes; lanes = without_lowest(lanes)) {
      Block<Index> other = block;
      other.row = __shfl_sync(WARP, block.row, lowest(lanes));
      fill_together(other, __shfl_sync(WARP, gaps, lowest(lanes)));
    }
    __syncwarp();
  }
}

#endif
