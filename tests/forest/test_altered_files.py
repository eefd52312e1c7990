"""A model that was altered, and given a valid checksum, either works or is refused in plain words."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpu_iforest
from gpu_iforest.detectors import Model, Settings
from gpu_iforest.errors import InputError, ModelFileError
from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.tables import ReadOptions
from gpu_iforest.tasks.info import fact_lines, model_facts
from tests.forest.altering import altered, opened, save

SAVED = Path(__file__).with_name("saved") / "v1"
FILES = sorted(SAVED.glob("*.npz"))
ROWS = np.array(json.loads((SAVED / "expected.json").read_text())["rows"], float)


def load(path, original):
    """NumPy raises on a bad index, where a kernel would read on."""
    for backend in ("numpy", "cpu"):
        loaded = gpu_iforest.load(path, backend)
        for model in loaded.values() if isinstance(loaded, dict) else [loaded]:
            if model.n_features_in_ == ROWS.shape[1]:
                model.predict(ROWS)
                repr(model)


def info(path, original):
    facts = model_facts(path)
    json.dumps(facts)
    list(fact_lines(facts))


def score(path, original):
    model = Model.load(original)
    group, lines = next(iter(model.detectors)), [",".join([*"abcde", model.by or "mode"])]
    lines += [",".join([*map(str, row), group or "run"]) for row in ROWS]
    (rows := path.with_name("rows.csv")).write_text("\n".join(lines))
    options = ScoreOptions(str(path.with_name("out.csv")), "cpu", explain=2)
    summary = score_files(path, [rows], options)
    json.dumps(summary.to_dict())
    summary.lines()


USES = [load, info, score]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """A model with the parts that those in SAVED lack: limits, states, steps and a column left out."""
    folder, rng = tmp_path_factory.mktemp("fresh"), np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc"))
    rows = rows.assign(d=rng.random(300).cumsum(), e=rng.choice([0, 50, 100], 300) + rows.a, note="fine")
    rows.assign(mode=rng.choice(["run", "stop", "idle"], 300)).to_csv(folder / "rows.csv", index=False)
    settings = Settings(n_estimators=3, max_samples=16, random_state=0)
    fit_files([folder / "rows.csv"], folder / "fresh.npz", settings, ReadOptions(include=("mode",)))
    return folder / "fresh.npz"


@pytest.mark.parametrize("original", [*FILES, None], ids=lambda path: path.stem if path else "fresh")
@pytest.mark.filterwarnings("ignore")
def test_an_altered_model_works_or_is_refused(original, fresh, tmp_path):
    original = original or fresh
    content, path, rng = opened(original), tmp_path / "model.npz", random.Random(original.stem)
    uses = [load] if original.stem == "ensemble" else USES
    save(content, path)
    for use in uses:
        use(path, original)
    for _ in range(60):
        changed, change = altered(content, rng)
        save(changed, path)
        try:
            for use in uses:
                use(path, original)
        except (InputError, ModelFileError):
            continue
        except Exception as error:
            error.add_note(change)
            raise
