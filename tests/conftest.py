"""Fixtures import `tests.plant` as they run, since the GPU tests must load where there is no pandas."""

import pytest

from gpu_iforest.jobs import ScoreOptions, fit_files, score_files
from gpu_iforest.tables import ReadOptions, reader


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.plant import SETTINGS, frame, save

    folder = tmp_path_factory.mktemp("model")
    fit_files([save(frame(10_000), folder / "healthy.parquet")], folder / "model.npz", SETTINGS)
    return folder / "model.npz"


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    from tests.plant import SETTINGS, frame, save

    folder = tmp_path_factory.mktemp("fleet")
    healthy = save(frame(9000, machines=[7, 8, 9]), folder / "healthy.csv")
    fit_files([healthy], folder / "fleet.npz", SETTINGS, ReadOptions(by="machine"))
    return folder / "fleet.npz"


@pytest.fixture
def score(tmp_path, model):
    """Score a frame into out.parquet."""
    from tests.plant import save

    def score(table, using=model, **options):
        options = ScoreOptions(**{"output": str(tmp_path / "out.parquet")} | options)
        return score_files(using, [save(table, tmp_path / "in.parquet")], options)

    return score


@pytest.fixture(params=[500, 1 << 21], ids=["small batches", "one batch"])
def any_batches(request, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_CELLS", request.param)
