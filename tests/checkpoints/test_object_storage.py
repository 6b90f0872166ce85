"""What saves ask of S3, and what they do when its answers are late, lost or refusals."""

import threading

import pytest

import rowbank as rb
from rowbank.checkpoint import files, remote
from tests.checkpoints.support import make_bags, train

RUN = "s3://bucket/run"


@pytest.fixture(autouse=True)
def trained(cluster, small_parts, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE_SECONDS", 0)
    train(make_bags(cluster), range(8))


@pytest.fixture
def other(cluster, connect):
    return connect(cluster.addresses, read_only=True)


def drafts(store):
    return {key.split("/")[1] for key in store.keys("run/data-")}


def once(store, is_due, action):
    def interfere(request):
        if is_due(request):
            store.interfere = lambda request: None
            return action(request)

    store.interfere = interfere


# botocore repeats the first by itself, and leaves the second to rowbank.
@pytest.mark.parametrize("failure", [(500, "InternalError"), (409, "OperationAborted")])
@pytest.mark.parametrize("arrival", ["before the other save", "after both saves"])
def test_a_manifest_that_arrives_twice_has_its_files(
    cluster, other, store, failure, arrival, monkeypatch
):
    copies = []

    def fail(request):
        copies.append(request)
        if arrival == "before the other save":
            store.objects[request.key] = request.body
            other.save(RUN, extra="second")
        return failure

    once(store, lambda request: request.is_commit(), fail)
    cluster.save(RUN, extra="first")
    if arrival == "after both saves":
        other.save(RUN, extra="second")
        store.answer(copies[0])
    assert len(copies) == 1 and cluster.load(RUN) == "first"

    monkeypatch.setattr(files, "_ABANDONED_SECONDS", -10)
    cluster.save(RUN)
    assert len(drafts(store)) == 1


def test_another_save_may_come_at_any_request_of_a_save(cluster, other, store):
    cluster.save(RUN)
    store.requests.clear()
    cluster.save(RUN)
    # Those for the parts are all alike, so the first of each run of them stands for the rest.
    for_parts = [False, *("/table" in request.key for request in store.requests)]
    places = [at for at in range(len(store.requests)) if not all(for_parts[at : at + 2])]
    assert len(places) > 10
    for place in places:
        store.requests.clear()
        overlaps = []
        once(
            store,
            lambda _, place=place: len(store.requests) == place + 1,
            lambda _, overlaps=overlaps: overlaps.append(other.save(RUN)),
        )
        cluster.save(RUN)
        assert len(overlaps) == 1 and len(drafts(store)) == 1
        cluster.load(RUN)


def test_a_save_that_was_taken_for_dead_does_not_commit(cluster, other, store, monkeypatch):
    monkeypatch.setattr(files, "_ABANDONED_SECONDS", -10)
    once(store, lambda request: "table0001" in request.key, lambda _: other.save(RUN, extra=2))
    with pytest.raises(rb.CheckpointError, match="is missing"):
        cluster.save(RUN, extra=1)
    assert cluster.load(RUN) == 2


def test_no_request_is_made_for_each_part_of_a_base(cluster, store):
    cluster.save(RUN)
    parts = [key for key in store.keys("run/") if key.endswith(".safetensors")]
    store.requests.clear()
    cluster.save("s3://bucket/next", base=RUN)
    assert len(parts) > 4 and not [r for r in store.requests if r.key in parts]
    store.objects[parts[0]] = b"cut"
    with pytest.raises(rb.CheckpointError, match=f"{parts[0]} is damaged"):
        cluster.save("s3://bucket/next", base=RUN)


def test_old_parts_are_deleted_together(cluster, store):
    cluster.save(RUN)
    old = store.keys("run/data-")
    together = threading.Barrier(len(old), timeout=60)
    store.interfere = lambda r: r.method == "DELETE" and r.key in old and together.wait() < 0
    cluster.save(RUN)
    assert len(old) > 4 and not together.broken and not store.objects.keys() & old


@pytest.mark.parametrize(
    "refusal",
    [(400, "ExpiredToken"), (400, "KMS.DisabledException"), (403, "AccessDenied"), (501, "501")],
)
def test_a_refusal_is_not_repeated(cluster, store, refusal, caplog):
    cluster.save(RUN)
    for method in ("GET", "PUT"):
        store.interfere = lambda request, method=method: request.method == method and refusal
        with pytest.raises(rb.CheckpointError, match=f"cannot save in {RUN}.*refused"):
            cluster.save(RUN)
    store.interfere = lambda request: refusal
    with pytest.raises(rb.CheckpointError, match="manifest.json cannot be read"):
        rb.read_extra(RUN)
    assert "again" not in caplog.text


def test_a_400_that_may_pass_is_repeated(cluster, store, caplog):
    once(store, lambda request: "table" in request.key, lambda _: (400, "IncompleteBody"))
    cluster.save(RUN, extra=1)
    assert caplog.text.count("again") == 1 and cluster.load(RUN) == 1


def test_the_unfinished_uploads_of_dead_saves_are_aborted(cluster, store, monkeypatch):
    running, cleared = (f"run/data-{digit * 32}" for digit in "01")
    foreign = {"run/data-mine/extra.pt", f"run2/data-{'2' * 32}/extra.pt"}
    store.objects[f"{running}/manifest.tmp"] = b"begun"
    store.uploads |= {f"{running}/extra.pt", f"{cleared}/extra.pt", *foreign}
    cluster.save(RUN)
    assert store.uploads == {f"{running}/extra.pt", *foreign}
    monkeypatch.setattr(files, "_ABANDONED_SECONDS", -10)
    cluster.save(RUN)
    assert store.uploads == foreign

    store.interfere = lambda request: "uploads" in request.query and (403, "AccessDenied")
    cluster.save(RUN)
    assert len(drafts(store)) == 1


def test_a_read_only_base_serves(cluster, store, caplog):
    cluster.save(RUN)
    store.interfere = lambda r: r.method == "PUT" and r.key[:4] == "run/" and (403, "AccessDenied")
    cluster.save("s3://bucket/next", base=RUN, extra=1)
    assert cluster.load("s3://bucket/next") == 1
    assert f"nothing will keep a save from replacing the base {RUN}" in caplog.text


def test_a_base_whose_notes_cannot_be_listed_is_kept(cluster, store):
    cluster.save(RUN)
    cluster.save("s3://bucket/next", base=RUN, extra=1)
    store.interfere = lambda request: "list-type" in request.query and (403, "AccessDenied")
    with pytest.raises(rb.CheckpointError, match="cannot save in"):
        cluster.save(RUN)
    assert cluster.load("s3://bucket/next") == 1


def test_an_increment_costs_the_same_however_long_its_chain(cluster, store):
    cluster.save(f"{RUN}0")
    counts = []
    for number in range(1, 9):
        store.requests.clear()
        cluster.save(f"{RUN}{number}", base=f"{RUN}{number - 1}")
        counts.append(len(store.requests))
    assert len(set(counts[1:])) == 1, counts
