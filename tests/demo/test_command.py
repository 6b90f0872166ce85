"""The command as a user runs it, against real servers."""

import random
import re
import subprocess
import sys

import pytest
import torch

import rowbank as rb


def demo(*options, exit_code=0):
    command = [sys.executable, "-c", "from rowbank.cli import main; main()", "demo"]
    done = subprocess.run([*command, *map(str, options)], capture_output=True, text=True)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done


def aucs(done):
    return [float(figure) for figure in re.findall(r"held-out AUC (\d\.\d+)", done.stdout)]


def tiers(done):
    figures = re.search(r"^ *all +(.*)$", done.stdout, re.MULTILINE)[1]
    return dict(zip(["rows", "hot", "warm", "cold"], map(int, figures.replace(",", "").split())))


@pytest.fixture
def movielens(tmp_path):
    """Everyone likes the even movies."""
    rng = random.Random(0)
    ratings = [
        f"{user},{movie},{2 if movie % 2 else 5},{time}\n"
        for user in range(100)
        for time, movie in enumerate(rng.sample(range(200), 30))
    ]
    movies = [f"{movie},Movie {movie},{'Drama|War' if movie % 3 else ''}\n" for movie in range(200)]
    (tmp_path / "ratings.csv").write_text("userId,movieId,rating,timestamp\n" + "".join(ratings))
    (tmp_path / "movies.csv").write_text("movieId,title,genres\n" + "".join(movies))
    return tmp_path


@pytest.mark.programs
def test_the_default_run_spills_rows_and_matches_plain_torch():
    done = demo("--compare", "--epochs", 1)

    assert "generated click log" in done.stdout
    remote, in_process = aucs(done)
    assert remote > 0.75
    assert remote == pytest.approx(in_process, abs=0.001)
    counts = tiers(done)
    assert 0 < counts["hot"] < counts["rows"] / 2
    assert counts["cold"] > 0
    assert counts["hot"] + counts["warm"] + counts["cold"] >= counts["rows"]


@pytest.mark.programs
def test_runs_on_given_shards_repeat_and_leave_other_tables_alone(movielens):
    with rb.local_cluster(shards=2) as cluster:
        users = rb.Table("users", embedding_dim=2, feature_names=["user"])
        rb.EmbeddingBagCollection(cluster, [users], optimizer=rb.optim.SGD(lr=0.1))
        cluster.table("users").write(torch.tensor([1]), torch.tensor([[3.0, 4.0]]))

        options = "--data", movielens, "--shards", ",".join(cluster.addresses), "--compare"
        first, again = demo(*options), demo(*options, "--wire-dtype", "fp16")

        assert cluster.table("users").read(torch.tensor([1])).tolist() == [[3, 4]]
    remote, in_process = aucs(first)
    assert remote > 0.9
    assert remote == pytest.approx(in_process, abs=0.001)
    # The in-process run starts from the shards' rows, so it would show any left from before.
    assert aucs(again) == [pytest.approx(remote, abs=0.002), in_process]
    assert tiers(first)["rows"] == 100 + 200 + 2


@pytest.mark.programs
def test_a_bad_file_gets_one_line(movielens):
    with (movielens / "ratings.csv").open("a") as file:
        file.write("1,2,great,3\n")
    done = demo("--data", movielens / "ratings.csv", exit_code=1)
    (line,) = done.stderr.splitlines()
    assert "ratings.csv, line 3002: rating is 'great'" in line


@pytest.mark.programs
def test_its_shards_are_on_the_cpu_unless_it_is_asked(movielens):
    assert "on this machine's cpu" in demo("--data", movielens, "--epochs", 1).stdout
    done = demo("--data", movielens, "--device", "cuda:99", exit_code=1)
    assert "a local shard did not start" in done.stderr and "cuda" in done.stderr.lower()


@pytest.mark.programs
def test_a_missing_path_gets_one_line(tmp_path):
    (line,) = demo("--data", tmp_path / "absent", exit_code=1).stderr.splitlines()
    assert "absent does not exist" in line
