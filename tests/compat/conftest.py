import itertools

import pytest

from tests.compat.processes import Trainer, pair, run, start
from tests.compat.releases import LATEST, RELEASES, TODAY
from tests.compat.saved import assert_same
from tests.compat.timeline import BASE, END, INCREMENT, STAGED


@pytest.fixture(scope="session", params=RELEASES, ids=str)
def old(request):
    request.param.build()
    return request.param


@pytest.fixture(scope="session")
def latest():
    LATEST.build()
    return LATEST


@pytest.fixture(scope="session")
def trainer_of(tmp_path_factory):
    """trainer_of(release) is a trainer that the tests share, since starting one takes seconds."""
    started = {}

    def trainer_of(release):
        if release in started and started[release].owed:  # A failed test left it dead or stuck.
            started.pop(release).kill()
        if release not in started:
            started[release] = Trainer(release, tmp_path_factory.mktemp("trainer") / "log")
        return started[release]

    yield trainer_of
    for trainer in started.values():
        trainer.kill()


@pytest.fixture(scope="session")
def todays_shards(tmp_path_factory):
    with pair(tmp_path_factory.mktemp("today")) as shards:
        yield start(shards, TODAY)


@pytest.fixture
def own_shards(tmp_path):
    with pair(tmp_path) as shards:
        yield shards


@pytest.fixture(scope="session")
def reference(old, trainer_of, tmp_path_factory):
    """A folder of checkpoints from an undisturbed run of the old release alone.

    Each is named by its number of steps. One more, "increment", holds the changes from BASE to
    INCREMENT, and "export" is from BASE. For each of `old.export_types` there is such an export,
    an increment on it, and a checkpoint of what the old release loads those two as.
    """
    folder, trainer = tmp_path_factory.mktemp("reference"), trainer_of(old)
    with pair(tmp_path_factory.mktemp("old")) as shards:
        trainer.connect(start(shards, old), "default")
        trainer("open")
        stops = [0, BASE, INCREMENT, STAGED, STAGED + 1, END]
        for first, stop in itertools.pairwise(stops):
            trainer("train", first, stop)
            trainer("save", folder / str(stop))
            if stop == BASE:
                run(old, "-m", "rowbank", "export", "export", cwd=folder, shards=shards)
                for kind in old.export_types:
                    trainer("export", folder / kind, kind)
            if stop == INCREMENT:
                trainer("save", folder / "increment", folder / str(BASE))
                for kind in old.export_types:
                    trainer("export", folder / f"{kind}-increment", kind, folder / kind)
        trainer("close")
        for kind in old.export_types:
            trainer.connect(shards, kind)
            trainer("load_export", folder / f"{kind}-increment")
            trainer("save", folder / f"{kind}-loaded")
            trainer("close")
    return folder


@pytest.fixture
def assert_at(reference, tmp_path):
    """assert_at(trainer, steps) checks that its tables are the reference's after so many steps."""

    def assert_at(trainer, steps):
        trainer("save", tmp_path / f"found-{steps}")
        assert_same(tmp_path / f"found-{steps}", reference / str(steps))

    return assert_at
