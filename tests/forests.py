"""Random valid forests of every shape, and awkward rows for them, to compare backends on."""

from dataclasses import replace

import numpy as np

from gpu_iforest.forest import LEAF_ONE, Envelope, Forest, Normals, Relations, Scaling, Trees
from gpu_iforest.forest.columns import MAX_BLOCK
from gpu_iforest.forest.forest import to_cuts
from gpu_iforest.forest.temporal import MAX_DOUBT, TERMS, Charts, Forecast, Pooling, TemporalForest

KINDS = ("axis", "level", "envelope", "node")
RUN_STARTS = np.array([122, 128, 250, 253])


def random_relations(features, rng):
    if features <= MAX_BLOCK:
        members = np.arange(features)[None]
    else:
        members = np.r_[np.arange(features), np.full(-features % 29 + 29, -1)]
        members = rng.permutation(members).reshape(-1, 29)
    size = members.shape[1]
    mixing = rng.normal(size=(len(members), size, 2 * size + 2))
    precision = mixing @ mixing.swapaxes(1, 2) / size
    precision = precision + precision.swapaxes(1, 2)
    return Relations(members.astype(np.int32), precision, rng.normal(size=members.shape))


def random_envelope(relations, rng):
    shape = (2, relations.features)
    weights = relations.precision / np.einsum("bii->bi", relations.precision)[..., None]
    gaps = [[[start], [start + 0.05]] for start in (0.5, -0.7, 1.2, -1.5, 2, -2)[: 1 + shape[1] % 6]]
    void = np.vstack([np.where(rng.random(shape[1]) < 0.2, gap, [[np.inf], [-np.inf]]) for gap in gaps])
    ranges = [rng.normal(0, 0.1, shape), rng.uniform(0.15, 0.3, shape), *rng.uniform(4, 6, (2, *shape))]
    ranges[2] *= -1
    return Envelope(*(array.astype(np.float32) for array in (weights, *ranges, void)), 0.5, 16.0)


def random_forest(kind, features=5, trees=11, depth=8, terms=16, seed=0):
    """A forest of one of KINDS. Cuts and leaves are arbitrary, so any wrong turn shows."""
    rng, shape = np.random.default_rng(seed), (trees, 1 << depth)
    scaling = Scaling(rng.normal(size=features) * 10, 10 ** rng.uniform(-2, 2, features))
    splits = rng.random(shape) < 0.8
    cuts = to_cuts(np.where(splits, rng.normal(size=shape) * (1 if kind == "axis" else 30), np.inf))
    leaves = rng.integers(LEAF_ONE, 20 * LEAF_ONE, shape, dtype=np.uint32)
    common = (cuts, leaves, np.ones(shape, np.uint32))
    if kind == "axis":
        columns = rng.integers(features, size=shape, dtype=np.int32)
        return Forest(scaling, Trees(*common, columns, (rng.random(shape) < 0.5) | ~splits), 1 << depth)
    count, terms = trees * (20 if kind == "node" else depth), min(terms, features)
    weights = rng.multinomial(127, rng.dirichlet(np.ones(terms), count)) * rng.choice([-1, 1], (count, terms))
    chosen = rng.random((count, features)).argsort(axis=1)[:, :terms]
    normals = Normals(chosen.astype(np.int32), weights.astype(np.int8))
    columns = rng.integers(count, size=shape, dtype=np.int32) if kind == "node" else None
    relations = random_relations(features, rng)
    envelope = random_envelope(relations, rng) if kind == "envelope" else None
    return Forest(scaling, Trees(*common, columns), 1 << depth, normals, relations, envelope)


def awkward_rows(forest, count=300, dtype=np.float64, seed=0):
    """Ordinary rows for a forest, then gaps, extremes, and for axis forests values at and beside cuts."""
    rng, scaling = np.random.default_rng(seed), forest.scaling
    values = rng.normal(size=(count, forest.features))
    if forest.normals is None:
        tree, node = np.nonzero(np.isfinite(forest.trees.cuts[:, :4]))
        for row, pick in enumerate(rng.integers(len(tree), size=count // 4) if len(tree) else ()):
            cut = forest.trees.cuts[tree[pick], node[pick]]
            beside = np.nextafter(cut, cut + np.float32(row % 3 - 1))
            values[row, forest.trees.columns[tree[pick], node[pick]]] = beside
    rows = (values / scaling.scale + scaling.center).astype(dtype)
    share = rng.choice([0, 0, 0, 0.1, 0.1, 0.6, 1], (count, 1))
    rows[rng.random(rows.shape) < share] = np.nan
    extremes = [np.inf, -np.inf, 3e38, -3e38, 1e-40, -1e-40, -0.0, 0.0, 1e6]
    rows[rng.integers(count, size=27), rng.integers(forest.features, size=27)] = extremes * 3
    rows[-1] = scaling.center
    return rows


def random_series(sensors, terms=32, seed=0):
    """A temporal forest whose forecasts have up to so many `terms`. It alerts on some ordinary rows."""
    rng, size = np.random.default_rng(seed), min(sensors, 59)
    forests = [random_forest("envelope", sensors, 5, 4, 3, seed + view) for view in range(3)]
    forests[1:] = [
        replace(each, scaling=Scaling(np.full(sensors, 0.5), np.full(sensors, 0.7))) for each in forests[1:]
    ]
    members = rng.permutation(np.r_[np.arange(sensors), np.full(-sensors % size, -1)]).reshape(-1, size)
    ranks = rng.random((len(members), size * TERMS, size)).argsort(axis=1).reshape(-1, size, TERMS, size)
    used = (ranks < terms - rng.integers(3, size=size)) & (members >= 0)[..., None, None]
    weights = rng.normal(0, 0.1, used.shape) * used * (rng.random(used.shape) < 0.9)
    doubts = rng.choice([0, 1, MAX_DOUBT // 2, MAX_DOUBT + 1], used.shape) * used
    trusted, ones = np.outer([-3.5, 3.5], np.ones(sensors)), rng.uniform(0.8, 1.2, sensors)
    floats = (np.float32(each) for each in (weights, doubts, rng.normal(0, 0.1, members.shape), ones))
    forecast = Forecast(np.float32(trusted), np.int32(members), *floats)
    reach = np.outer([5, 2e-4, 1e-4, 1e-4, 5e-5], ones)
    charts = Charts(*map(np.float32, (np.rint(40 * ones), ones, reach)))
    unit = np.array([-0.2, -0.2, -0.2, 0.02 / sensors**0.5, 0.5])
    return TemporalForest(
        forests, forecast, charts, Pooling(np.array([8.0, 8, 8, 0, 2]), unit, np.array([3, 4, 0.3, 1.55]))
    )


def awkward_series(forest, count):
    """Rows with a few gaps, an empty row, lone and lasting wild readings, and a small lasting fault."""
    rng, scaling = np.random.default_rng(1), forest.level.scaling
    x = rng.normal(size=(count + 400, forest.level.features))
    x[:300][rng.random((300, x.shape[1])) < 0.1 / x.shape[1]] = np.nan
    x[100], x[126:131, -1], x[60, 0], x[255:257, 0], x[170, -1] = np.nan, 50, np.inf, -1e30, 1e-9
    x[320:380, 0] += 2
    return (x / scaling.scale + scaling.center)[:count]
