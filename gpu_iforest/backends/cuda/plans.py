"""Which kernel serves a forest on a device, in what shape, and its source."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from itertools import chain, product

import numpy as np

from gpu_iforest.backends.cuda import heaps
from gpu_iforest.backends.cuda.heaps import GROUP, SLAB
from gpu_iforest.backends.cuda.packing import pack_envelope, padded
from gpu_iforest.backends.devices import Gpu
from gpu_iforest.forest import Forest, Normals
from gpu_iforest.forest.forest import MAX_LEAF
from gpu_iforest.forest.score import EXP_SERIES, LN2

OPTIONS = ("-std=c++17", "--fmad=false")
HEADERS = ("ptx.cuh", "model.cuh", "rows.cuh", "gaps.cuh", "survey.cuh", "trees.cuh")

MAX_DEPTH = 20  # past this, padding a forest to whole groups could take gigabytes
MAX_SLABS = 24  # a warp keeps its rows in registers
TENSOR_CORES = 80  # the first compute capability with bfloat16 products
STAGED_LEVELS = 9  # at least these go through shared memory: all of a default tree, leaves included
MAX_STAGED_FEATURES = 64  # more leave an axis-parallel walk too few threads, at one a row
MAX_SEARCH_WORDS = 1 << 26  # of an axis-parallel forest's search trees, which are padded to one depth
GAPS_BYTES, TOTAL_BYTES = 4, 8  # a row
PASSED_BYTES = 4000  # of an envelope: all of a kernel's arguments must fit in 4,096


@dataclass(frozen=True)
class Plan:
    """A kernel in kernels/, and the threads, rows and shared memory of each of its thread blocks."""

    name: str
    threads: int
    rows: int
    shared_bytes: int
    defines: Mapping[str, object] = field(default_factory=dict)

    def preamble(self, forest: Forest) -> str:
        """The defines. Forests for which these are the same share a compiled kernel."""
        defines = {
            "THREADS": self.threads,
            "ROWS": self.rows,
            "SHARED_BYTES": self.shared_bytes,
            "FEATURES": forest.features,
            "OBLIQUE": int(forest.normals is not None),
            "ENVELOPE": int(forest.envelope is not None),
            "DEPTH": forest.trees.depth,
            "STAGED_WORDS": 0,
            "LN2": LN2.hex(),
            "EXP_SERIES": ", ".join(term.hex() for term in EXP_SERIES),
        }
        return "".join(f"#define {name} {value}\n" for name, value in (defines | dict(self.defines)).items())


def source(name: str, preamble: str) -> str:
    """One text with no includes, so that CuPy's cache notices a change in any part."""
    folder = files(__package__) / "kernels"
    texts = (f'#line 1 "{file}"\n{(folder / file).read_text("ascii")}' for file in (*HEADERS, f"{name}.cu"))
    return preamble + "\n".join(texts)


@dataclass(frozen=True)
class Walk:
    """A plan that takes rows all the way to scores, what packs its trees, and its last arguments."""

    plan: Plan
    pack: Callable[[], np.ndarray]
    passed: tuple[np.ndarray, ...] = ()


def survey_bytes(rows: int) -> int:
    return 12 * rows + 16


PREPARE = Plan("prepare", threads=128, rows=32, shared_bytes=survey_bytes(32))


def gather_walk(forest: Forest, distance_unit: int = 0) -> Walk:
    """It applies a level's normal itself: a row meets each one, so a matmul would only add the zeros."""
    normals = forest.normals if forest.level_shared else None
    defines = {"TERMS": 0 if normals is None else normals.weights.shape[1], "DISTANCE_UNIT": distance_unit}
    plan = Plan("gather_walk", 512, 32, 32 * 2 * TOTAL_BYTES, defines)
    return Walk(plan, partial(heaps.for_gather_walk, forest, normals))


def fused_walk(forest: Forest, gpu: Gpu) -> Walk | None:
    """The best walk that covers this forest on this device, if any does."""
    if forest.trees.depth > MAX_DEPTH:
        return None
    if forest.normals is None:
        walks = _axis_walks(forest, gpu)
    elif forest.level_shared:
        walks = chain(_project_walks(forest, forest.normals, gpu), _sparse_walks(forest, forest.normals, gpu))
    else:
        return None
    return next((walk for walk in walks if walk.plan.shared_bytes <= gpu.shared_memory), None)


def two_fit(shared_bytes: int, gpu: Gpu) -> bool:
    """Whether one thread block can work while another waits. The driver keeps 1 KiB for each."""
    return 2 * shared_bytes + 1024 <= gpu.shared_memory


def staged_words(depth: int) -> list[int]:
    """How much of a group's heap might go through shared memory, most first. The leaves are level `depth`."""
    return [GROUP << levels for levels in range(depth + 1, min(depth, STAGED_LEVELS - 1), -1)]


def axis_walk(forest: Forest, threads: int, rows: int, staged: int, resident: int) -> Walk:
    """`staged` words of each group go through shared memory, which takes a thread a row."""
    shared = 4 * max(staged, 4) + rows * (4 * forest.features + GAPS_BYTES + TOTAL_BYTES)
    defines = {
        "STAGED_WORDS": staged,
        "RESIDENT": resident,
        "SEARCH_DEPTH": heaps.search_depth(forest.trees),
        "RANK_SHIFT": heaps.rank_shift(forest, rows),
    }
    return Walk(Plan("axis_walk", threads, rows, shared, defines), partial(heaps.for_axis_walk, forest, rows))


def _axis_walks(forest: Forest, gpu: Gpu) -> Iterator[Walk]:
    """Best first."""
    search, walks = heaps.search_depth(forest.trees), [axis_walk(forest, 256, 32, staged=0, resident=4)]
    if forest.features <= MAX_STAGED_FEATURES:
        shapes = product((512, 256, 128), staged_words(forest.trees.depth))
        staged = (axis_walk(forest, threads, threads, words, resident=2) for threads, words in shapes)
        walks[:0] = (each for each in staged if two_fit(each.plan.shared_bytes, gpu))
    if forest.features << search <= MAX_SEARCH_WORDS:
        yield from (each for each in walks if search + heaps.rank_shift(forest, each.plan.rows) <= 32)


def project_walk(forest: Forest, normals: Normals, warps: int, tiles: int, heap_words: int) -> Walk:
    """Each warp holds `tiles` of 16 rows. `heap_words` of each group go through shared memory."""
    slabs, groups = -(-forest.features // SLAB), -(-len(forest.trees) // GROUP)
    rows, staged = 16 * tiles * warps, 64 * forest.trees.depth * slabs + heap_words
    shared = 4 * max(forest.features * (rows + 8), 2 * staged) + survey_bytes(rows)
    passed = _passed_envelope(forest)
    defines = {
        "RESIDENT": 2 if slabs <= 10 else 1,
        "PASSED_BYTES": PASSED_BYTES * len(passed),
        "SUM": "unsigned" if 2 * groups * MAX_LEAF < 2**32 else "unsigned long long",
        "STAGED_WORDS": staged,
    }
    plan = Plan("project_walk", 32 * warps, rows, shared, defines)
    return Walk(plan, partial(heaps.for_project_walk, forest, normals), passed)


def _project_walks(forest: Forest, normals: Normals, gpu: Gpu) -> Iterator[Walk]:
    """Best first. A slab costs tensor cores about what a term costs the sparse walk, which starts higher."""
    slabs, terms = -(-forest.features // SLAB), np.count_nonzero(normals.weights) / len(normals)
    if gpu.capability < TENSOR_CORES or slabs > min(MAX_SLABS, terms + 1.5):
        return
    tiles = 4 if forest.features <= 24 else 2 if slabs <= 4 else 1  # as many as 128 registers hold
    for warps in (8, 4):
        walks = [project_walk(forest, normals, warps, tiles, n) for n in staged_words(forest.trees.depth)]
        yield from sorted(walks, key=lambda each: not two_fit(each.plan.shared_bytes, gpu))


def _passed_envelope(forest: Forest) -> tuple[np.ndarray, ...]:
    """A small envelope as project_walk's last argument, or nothing. CuPy passes a lone item by value."""
    envelope = pack_envelope(forest)
    return (
        (padded(envelope, PASSED_BYTES).view(f"V{PASSED_BYTES}"),)
        if 0 < len(envelope) <= PASSED_BYTES
        else ()
    )


def sparse_walk(forest: Forest, normals: Normals, threads: int, rows: int) -> Walk:
    """Each shape keeps at least 16 warps on a multiprocessor."""
    shared = rows * (4 * forest.features + TOTAL_BYTES) + survey_bytes(rows)
    plan = Plan("sparse_walk", threads, rows, shared, {"RESIDENT": 768 // threads, "RUN": heaps.RUN})
    return Walk(plan, partial(heaps.for_sparse_walk, forest, normals, rows))


def _sparse_walks(forest: Forest, normals: Normals, gpu: Gpu) -> Iterator[Walk]:
    """Best first."""
    walks = (sparse_walk(forest, normals, 256, rows) for rows in (128, 64, 32))
    yield from (each for each in walks if two_fit(each.plan.shared_bytes, gpu))
    yield sparse_walk(forest, normals, 512, 32)
