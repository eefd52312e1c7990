"""Model files with one part altered, and a checksum that matches."""

import copy
import json
import math

import numpy as np

from gpu_iforest.forest import Record
from gpu_iforest.forest.record import ALIGNMENT, FORMAT, VERSION, _digest, _stored

JUNK = [None, True, -1, 0, 1, 2, 10**30, 0.5, -1e308, math.nan, "", "x", [], [None], [[1]], ["x"]]
JUNK += [{"items": {}}, {"items": {"x": None}}, np.zeros(0), np.zeros((1, 1), np.int32)]


def opened(path):
    """A file's JSON content, with each array in the place of its description."""
    with np.load(path) as members:
        content, rest = json.loads(members["metadata"].tobytes())["content"], members["arrays"]
    for holder, key, _ in list(places(content)):
        if isinstance(found := holder[key], dict) and "array" in found:
            size = math.prod(found["shape"]) * np.dtype(found["array"]).itemsize
            holder[key] = rest[:size].view(found["array"]).reshape(found["shape"])
            rest = rest[size + -size % ALIGNMENT :]
    return content


def places(node, name=""):
    """Each value's container and key, and a name that places of one kind share."""
    if isinstance(node, list):
        holder, keys = node, range(len(node))
    elif isinstance(node, dict) and "array" not in node:
        holder = keys = node.get("fields", node.get("items"))
        name = node.get("record", name)
    else:
        return
    for key in keys:
        inner = f"{name}.{key if isinstance(key, str) else ''}"
        yield holder, key, inner
        yield from places(holder[key], inner)


def save(content, path):
    arrays = []

    def described(array):
        arrays.append(np.ascontiguousarray(array))
        return {"array": array.dtype.str, "shape": array.shape}

    content = json.loads(json.dumps(content, default=described))
    stored = np.concatenate([part for array in arrays for part in _stored(array)] or [np.zeros(0, "u1")])
    metadata = {"format": FORMAT, "version": VERSION, "content": content}
    metadata["sha256"] = _digest(content, [stored])
    np.savez(path, metadata=np.frombuffer(json.dumps(metadata).encode(), np.uint8), arrays=stored)


def altered(content, rng):
    """A copy with one part changed, and words for the change. Each kind of place is as likely."""
    content, kinds = copy.deepcopy(content), {}
    for holder, key, name in places(content):
        kinds.setdefault(name, []).append((holder, key))
    name = rng.choice(list(kinds))
    holder, key = rng.choice(kinds[name])
    if rng.random() < 0.1:
        del holder[key]
        return content, f"without {name}"
    others = [each[at] for each, at in rng.choice(list(kinds.values()))]
    holder[key] = copy.deepcopy(_changed(holder[key], others, rng))
    return content, f"{name} = {str(holder[key])[:80]}"


def _changed(value, others, rng):
    if rng.random() < 0.3:
        return rng.choice(rng.choice([JUNK, JUNK, others]))
    if isinstance(value, np.ndarray) and value.size:
        if rng.random() < 0.4:
            return rng.choice([value[:0], value[1:], value[..., 1:], value.T, np.concatenate([value] * 2)])
        numbers = [0, -1, 1, value.max().item() + 1, 2**31 - 1, -(2**31)]
        numbers += [math.nan, math.inf, -math.inf, 1e308] * (value.dtype.kind == "f")
        with np.errstate(all="ignore"):
            at = rng.choice([slice(None), rng.randrange(value.size)])
            value.flat[at] = np.array(rng.choice(numbers)).astype(value.dtype)
        return value
    if isinstance(value, list):
        return rng.choice([[], value[1:], value * 2])
    if isinstance(value, dict) and "record" in value:
        return value | {"record": rng.choice(sorted(Record.kinds))}
    if isinstance(value, str):
        return rng.choice(["", "x", "auto", "robust", "standard", "window", "streaming", "deep", "extended"])
    return rng.choice(JUNK)
