"""No save cuts off an increment, and none is made on a base that is known to be damaged."""

import errno
import shutil
from pathlib import Path

import pytest

import rowbank as rb
from rowbank.checkpoint.files import Draft
from tests.checkpoints.support import make_bags, manifest, reseal, train


@pytest.fixture
def bags(cluster):
    train(bags := make_bags(cluster), range(3))
    return bags


@pytest.fixture
def chain(cluster, bags, tmp_path):
    """A checkpoint and three increments."""
    folders = [tmp_path / "chain" / str(number) for number in range(4)]
    for number, folder in enumerate(folders):
        train(bags, [3 + number])
        cluster.save(folder, folders[number - 1] if number else None, extra=number)
    return folders


@pytest.mark.parametrize("method", ["save", "export"])
@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_base_is_kept_until_its_increments_are_saved_over(
    cluster, bags, elsewhere, roomy, tmp_path, store, method, place
):
    write, root = getattr(cluster, method), tmp_path if place == "folder" else "s3://bucket"
    write(f"{root}/a")
    # No row changes, so these have no parts.
    for name, base in ("ba", "cb", "da", "da"):
        write(f"{root}/{name}", base=f"{root}/{base}")
    for base, increment in [
        *[("b", "c"), ("a", "[bd]")] * 2,  # A refusal must not clear away what it rests on.
        *[("c", None), ("b", None), ("a", "d")],
    ]:
        if increment:
            with pytest.raises(rb.CheckpointError, match=f"{root}/{increment},.*first delete"):
                write(f"{root}/{base}")
            elsewhere(roomy[:1]).load(f"{root}/c")
        else:
            write(f"{root}/{base}")
    write(f"{root}/d", base=f"{root}/c")
    write(f"{root}/a")


def test_another_process_is_refused_until_they_are_deleted(cluster, chain, command, tmp_path):
    moved = chain[0].parent.rename(tmp_path / "moved")
    save = ["save", str(moved / "2"), "--shards", ",".join(cluster.addresses)]
    save += ["--namespace", cluster.namespace]
    assert command(*save).wait() == 1
    assert f"would cut off the increment in {moved / '3'}" in (tmp_path / "log").read_text()
    assert cluster.load(moved / "3") == 3
    shutil.rmtree(moved / "3")
    assert command(*save).wait() == 0
    assert not list((moved / "2").glob("*/increment-*"))


def test_a_copy_of_a_base_has_no_increments(cluster, chain):
    cluster.save(shutil.copytree(chain[0], chain[0].with_name("copy")))
    assert cluster.load(chain[3]) == 3


def test_an_increment_is_not_saved_into_its_own_chain(cluster, chain):
    for folder in chain:
        with pytest.raises(rb.CheckpointError, match="own base|cut off"):
            cluster.save(folder, base=chain[3])
    assert cluster.load(chain[3]) == 3


def test_a_chain_without_roots_and_notes_gets_them(cluster, chain, tmp_path):
    for folder in chain:
        body = manifest(folder)
        for table in body["tables"]:
            del table["root"]
        reseal(folder, body)
        for note in folder.glob("*/increment-*"):
            note.unlink()
    cluster.save(tmp_path / "next", base=chain[3])
    assert {table["root"]["path"] for table in manifest(tmp_path / "next")["tables"]} == {
        "../chain/0"
    }
    for folder in chain:
        with pytest.raises(rb.CheckpointError, match="cut off"):
            cluster.save(folder)


@pytest.mark.parametrize("end", [0, 3])
def test_damage_at_either_end_of_the_chain_is_refused(cluster, chain, tmp_path, end):
    part = chain[end] / manifest(chain[end])["tables"][1]["parts"][0]["file"]
    for damage in (
        lambda: part.write_bytes(b"cut"),
        part.unlink,
        lambda: shutil.rmtree(chain[end]),
    ):
        damage()
        with pytest.raises(rb.CheckpointError, match=f"{chain[end]}.* is (damaged|missing)"):
            cluster.save(tmp_path / "next", base=chain[3])
    assert not (tmp_path / "next").exists()


def test_a_root_that_no_table_needs_may_be_deleted(cluster, bags, chain, tmp_path):
    folders = [chain[3], *(tmp_path / name for name in "abc")]
    for name, base, folder in zip(("items", "users"), folders, folders[1:]):
        cluster.table(name).reset_optimizer(rb.optim.Adagrad())  # It is then saved whole.
        cluster.save(folder, base=base)
    shutil.rmtree(chain[0].parent)
    cluster.save(folders[3], base=folders[2], extra="last")
    assert cluster.load(folders[3]) == "last"


@pytest.mark.parametrize("first", ["base", "increment"])
def test_of_two_saves_that_overlap_the_later_is_refused(
    cluster, bags, connect, tmp_path, monkeypatch, first
):
    other, adopt = connect(cluster.addresses, read_only=True), Draft.adopt
    saves = {"base": [tmp_path / "a"], "increment": [tmp_path / "b", tmp_path / "a"]}
    cluster.save(tmp_path / "a")
    sooner, (later,) = saves.pop(first), saves.values()
    monkeypatch.setattr(Draft, "adopt", lambda *args: other.save(*sooner) or adopt(*args))
    with pytest.raises(rb.CheckpointError, match="saved over during this save|cut off"):
        cluster.save(*later, extra="later")
    assert cluster.load(sooner[0]) is None


def test_a_base_on_a_read_only_disk_serves(cluster, chain, tmp_path, monkeypatch):
    write = Path.write_bytes

    def refuse(path, data):  # Permissions would not stop root.
        if path.is_relative_to(chain[3]):
            raise OSError(errno.EROFS, "Read-only file system")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", refuse)
    cluster.save(tmp_path / "next", base=chain[3], extra=4)
    assert manifest(tmp_path / "next")["base"] and cluster.load(tmp_path / "next") == 4
