"""The processor that Numba compiles for, and the vector sizes that suit it."""

from numba.core.registry import cpu_target

# After NUMBA_CPU_NAME and NUMBA_CPU_FEATURES have had their say.
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
AVX2 = "+avx2" in _FEATURES and "-avx" not in _FEATURES
AVX512 = AVX2 and "+avx512bw" in _FEATURES
VNNI = AVX512 and "+avx512vnni" in _FEATURES  # only with this do `estimates` clearly pay

# LANES  32-bit values in a register
# TILE   rows scored together: enough registers to hide latency, and few enough not to spill
# TABLE  entries that one permute instruction chooses from
LANES, TILE, TABLE = (16, 128, 32) if AVX512 else (8, 32, 8) if AVX2 else (4, 32, 1)
