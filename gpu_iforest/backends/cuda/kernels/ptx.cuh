// All that the kernels need of PTX. The tests supply their own versions, to run them on the host.
#ifdef __CUDACC__

__device__ inline unsigned* shared_memory() {
  extern __shared__ __align__(16) unsigned words[];
  return words;
}

// The same pointer, from where the compiler can't tell, so that it isn't worked out again at each use.
template <class T>
__device__ inline const T* settled(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// CuPy compiles with -ftz=true, which makes C++'s float operators treat subnormals as zero.
// These six keep them, as NumPy does.

__device__ inline double widened(float value) {
  double result;
  asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
  return result;
}

__device__ inline float narrowed(double value) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
  return result;
}

#define FLOAT_OPERATION(name, instruction)                                  \
  __device__ inline float name(float a, float b) {                          \
    float result;                                                           \
    asm(instruction ".rn.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    return result;                                                          \
  }
FLOAT_OPERATION(times, "mul")
FLOAT_OPERATION(plus, "add")
FLOAT_OPERATION(minus, "sub")

__device__ inline bool below(float a, float b) {
  unsigned result;
  asm("{ .reg .pred p; setp.lt.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }" : "=r"(result) : "f"(a), "f"(b));
  return result;
}

// With 0.0 for a subnormal or -0.0.
__device__ inline float flushed(float value) {
  asm("add.rn.ftz.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
}

// sum + a * b in one instruction, for a product that needs no rounding.
__device__ inline float exact_sum(float sum, float a, float b) {
  asm("fma.rn.f32 %0, %1, %2, %0; /* exact */" : "+f"(sum) : "f"(a), "f"(b));
  return sum;
}

// `offset`, with the bits of `turn` flipped if `value` is above `cut`: a comparison and one predicated step.
__device__ inline unsigned turned(unsigned offset, unsigned turn, float value, float cut) {
  asm("{ .reg .pred p; setp.gt.f32 p, %2, %3; @p xor.b32 %0, %0, %1; }"
      : "+r"(offset) : "r"(turn), "f"(value), "f"(cut));
  return offset;
}

// Start copying four words from global to shared memory, and wait for the copies that this thread started.
#if __CUDA_ARCH__ >= 800
__device__ inline void start_copy(unsigned* to, const unsigned* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::
               "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from) : "memory");
}
__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
__device__ inline void start_copy(unsigned* to, const unsigned* from) { *(uint4*)to = *(const uint4*)from; }
__device__ inline void finish_copies() {}
#endif

// The rest needs compute capability 8.0.

// Two bfloat16, `first` in the low half.
__device__ inline unsigned bfloat_pair(float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// sum (16 x 8) += rows (16 x 16) times normals (16 x 8), each spread over the warp.
__device__ inline void multiply_add(float (&sum)[4], const unsigned (&rows)[4], uint2 normals) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(normals.x), "r"(normals.y));
}

#endif
