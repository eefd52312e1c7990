"""The processor that kernels are compiled for, and the vector sizes that suit it."""

import os
from contextlib import suppress
from functools import partial

import llvmlite.binding as llvm

# Numba compiles the same code first, so its variables have their say.
TRIPLE, NAME, FEATURES = llvm.get_process_triple(), "generic", ""
with suppress(RuntimeError):  # LLVM can't tell the features on some systems.
    _name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    if _name != "generic" and os.environ.get("NUMBA_ENABLE_AVX") != "0":
        NAME, FEATURES = _name, os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())

AVX2 = "+avx2" in FEATURES.split(",") and "-avx" not in FEATURES.split(",")
AVX512 = AVX2 and "+avx512bw" in FEATURES.split(",")
VNNI = AVX512 and "+avx512vnni" in FEATURES.split(",")  # only with this do `estimates` clearly pay

# LANES  32-bit values in a register
# TILE   rows scored together: enough registers to hide latency, and few enough not to spill
# TABLE  entries that one permute instruction chooses from
LANES, TILE, TABLE = (16, 128, 32) if AVX512 else (8, 32, 8) if AVX2 else (4, 32, 1)

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
new_machine = partial(llvm.Target.from_triple(TRIPLE).create_target_machine, NAME, FEATURES, opt=3, jit=True)
