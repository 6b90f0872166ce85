import itertools

import pytest

from tests.compat.processes import Trainer, pair, start
from tests.compat.releases import RELEASES, TODAY
from tests.compat.saved import assert_same
from tests.compat.timeline import BASE, END, INCREMENT, STAGED


@pytest.fixture(scope="session", params=RELEASES, ids=str)
def old(request):
    request.param.build()
    return request.param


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
def old_shards(old, tmp_path_factory):
    with pair(tmp_path_factory.mktemp("old")) as shards:
        yield start(shards, old)


@pytest.fixture(scope="session")
def todays_shards(tmp_path_factory):
    with pair(tmp_path_factory.mktemp("today")) as shards:
        yield start(shards, TODAY)


@pytest.fixture
def own_shards(tmp_path):
    with pair(tmp_path) as shards:
        yield shards


@pytest.fixture(scope="session")
def reference(old, old_shards, trainer_of, tmp_path_factory):
    """A folder of checkpoints from an undisturbed run of the old release alone.

    Each is named by its number of steps. One more, "increment", holds the changes from BASE to
    INCREMENT.
    """
    folder, trainer = tmp_path_factory.mktemp("reference"), trainer_of(old)
    trainer.connect(old_shards, "reference")
    trainer("open")
    stops = [0, BASE, INCREMENT, STAGED, STAGED + 1, END]
    for first, stop in itertools.pairwise(stops):
        trainer("train", first, stop)
        trainer("save", folder / str(stop))
        if stop == INCREMENT:
            trainer("save", folder / "increment", folder / str(BASE))
    trainer("close")
    return folder


@pytest.fixture
def assert_at(reference, tmp_path):
    """assert_at(trainer, steps) checks that its tables are the reference's after so many steps."""

    def assert_at(trainer, steps):
        trainer("save", tmp_path / f"found-{steps}")
        assert_same(tmp_path / f"found-{steps}", reference / str(steps))

    return assert_at
