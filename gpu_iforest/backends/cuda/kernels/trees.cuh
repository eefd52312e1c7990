// What the walks share. Two of them take trees in groups of eight, whose nodes lie level by level:
// level l starts at word 8 << l of the group's heap, and the leaves are level DEPTH.
// Defines: DEPTH, STAGED_WORDS (the start of a group that goes through shared memory; deeper levels
// are read where they lie), RESIDENT (thread blocks wanted a multiprocessor).

constexpr int HEAP_WORDS = 16 << DEPTH;

// Start copying a group to shared memory. Only the last round asks which threads have a part in it.
__device__ inline void prefetch(unsigned* stage, const unsigned* group) {
#pragma unroll
  for (int first = 0; first < STAGED_WORDS; first += 4 * THREADS)
    if (const int word = first + 4 * threadIdx.x; first + 4 * THREADS <= STAGED_WORDS || word < STAGED_WORDS)
      start_copy(stage + word, group + word);
}

// The child of a node in a heap: the right one if the top bit of `margin` is set.
__device__ inline unsigned child(unsigned node, unsigned margin) { return __funnelshift_l(margin, node, 1); }
