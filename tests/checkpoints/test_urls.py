"""Checkpoints at URLs. Those on S3 use a real SeaweedFS, and are run by `make test-deploy`."""

import functools
import json
import os
import signal
import subprocess
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import rowbank as rb
from rowbank.checkpoint import files, parts, remote
from tests.checkpoints.support import assert_same, everything, make_bags, train
from tests.operations.support import eventually, free_address

SECRET = "hush-hush-1234"


class Flaky(MemoryFileSystem):
    """Its first attempt at each transfer fails, with a message that gives a password away."""

    protocol, tried = "flaky", set()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2])

    def _fail_once(self, *call):
        if call not in self.tried:
            self.tried.add(call)
            raise ConnectionError(f"flaky://me:{SECRET}@host?sig=signed refused {SECRET}")

    def pipe_file(self, path, value, **options):
        self._fail_once("write", path)
        super().pipe_file(path, value, **options)

    def cat_file(self, path, **options):
        self._fail_once("read", path)
        return super().cat_file(path, **options)


fsspec.register_implementation("flaky", Flaky, clobber=True)


def round_trip(cluster, other, url, tmp_path):
    bags = make_bags(cluster)
    for name, base in (("base", None), ("base", None), ("next", f"{url}/base/")):
        train(bags, range(cluster.table("items").step, cluster.table("items").step + 3))
        cluster.save(f"{url}/{name}", base, extra={"dense": torch.ones(3)})
    assert (
        other.load(f"{url}/next")["dense"].sum() == rb.read_extra(f"{url}/next")["dense"].sum() == 3
    )
    assert_same(everything(other, tmp_path), everything(cluster, tmp_path))
    store, path = fsspec.core.url_to_fs(f"{url}/base", use_listings_cache=False)
    assert len({own.split("/")[-2] for own in store.find(path) if "data-" in own}) == 1
    cluster.export(f"{url}/served", dtype="fp16")
    other.load(f"{url}/served")
    assert other.table("users").config.dtype == torch.float16
    for call, kind, message in [
        (lambda: other.load(f"{url}/absent"), rb.CheckpointError, "no checkpoint at"),
        (lambda: cluster.save(f"{url}/base", f"{url}/next"), rb.CheckpointError, "own base"),
        (lambda: cluster.save(tmp_path, f"{url}/next"), rb.InvalidInput, "in the same store"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    store.pipe_file(part := max(store.find(path), key=lambda own: ("table" in own, own)), b"cut")
    with pytest.raises(rb.CheckpointError, match=f"{part.split('/')[-1]} is damaged"):
        other.load(f"{url}/next")


def test_failures_that_pass_are_retried_and_show_no_password(
    cluster, elsewhere, roomy, tmp_path, caplog, monkeypatch, namespace
):
    url, other = f"flaky://me:{SECRET}@host/{namespace}", elsewhere(roomy[2:])
    monkeypatch.setattr(remote, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(Flaky, "tried", set())
    train(make_bags(cluster), range(2))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(rb.CheckpointError) as failure:
        patch.setattr(remote, "_RETRY_SECONDS", -1)
        cluster.save(url)
    cluster.save(url)
    other.load(url)
    said = caplog.text + "".join(traceback.format_exception(failure.value))
    assert other.tables() == ["items", "users"] and caplog.text.count("again") >= 5
    assert f"flaky://host/{namespace}" in str(failure.value)
    assert SECRET not in said and "signed" not in said


def test_a_store_in_memory(cluster, elsewhere, roomy, tmp_path, namespace, small_parts):
    round_trip(cluster, elsewhere(roomy[1:]), f"memory://{namespace}/run@1", tmp_path)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (f"s3://key:a/{SECRET}@bucket/a", "set them in the environment"),
        (Path("s3://bucket/a"), "has lost a slash"),
        ("nothing://a/b", "cannot be used"),
    ],
)
def test_bad_urls(cluster, path, message):
    with pytest.raises(rb.InvalidInput, match=message) as failure:
        cluster.save(path)
    assert SECRET not in str(failure.value)


class Seaweed:
    def __init__(self, folder):
        services = [
            f"{s}.port{kind}" for s in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = {}
        while len(set(ports.values())) < len(services):
            ports = {name: free_address().rpartition(":")[2] for name in services}
        user = {"name": "test", "credentials": [{"accessKey": "tester", "secretKey": SECRET}]}
        identities = {"identities": [user | {"actions": ["Admin", "Read", "Write", "List"]}]}
        (folder / "s3.json").write_text(json.dumps(identities))
        self._command = ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", "-ip=127.0.0.1"]
        self._command += ["-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        self._command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
        self._command += [f"-{name}={port}" for name, port in ports.items()]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen(self._command, cwd=folder, stdout=log, stderr=log)

    def has_bucket(self):
        assert self.process.poll() is None
        try:
            store = fsspec.filesystem("s3")
            store.makedirs("bucket", exist_ok=True)
            store.pipe_file("bucket/ready", b"yes" * 1000)
        except Exception:
            return False
        return True


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            eventually(server.has_bucket)
            yield server
    finally:
        server.process.kill()
        server.process.wait()


@pytest.mark.deploy
def test_s3(s3, cluster, elsewhere, roomy, tmp_path, namespace, small_parts):
    round_trip(cluster, elsewhere(roomy[1:]), f"s3://bucket/{namespace}", tmp_path)


def die_at_upload(environment, name):
    os.environ.update(environment)
    parts._PART_BYTES, write = 1000, remote.Url.write_bytes

    def dying(url, data):
        if url.name.startswith(name):
            os.kill(os.getpid(), signal.SIGKILL)
        return write(url, data)

    remote.Url.write_bytes = dying


@pytest.mark.deploy
def test_a_killed_save_to_s3_leaves_the_previous(
    s3, cluster, elsewhere, roomy, command, namespace, tmp_path, monkeypatch
):
    url, bags, other = f"s3://bucket/{namespace}", make_bags(cluster), elsewhere(roomy[2:])
    store = fsspec.filesystem("s3", use_listings_cache=False)
    train(bags, range(5))
    cluster.save(url)
    expected = everything(cluster, tmp_path)
    train(bags, range(5, 9))
    arguments = ["save", url, "--shards", ",".join(roomy[:2]), "--namespace", namespace]
    for name in ("table0001-part00000", "manifest.json"):
        before, dying = len(store.find(url)), functools.partial(die_at_upload, s3.environment, name)
        assert command(*arguments, prepare=dying).wait() == -signal.SIGKILL
        assert len(store.find(url)) > before
        other.load(url)
        assert_same(everything(other, tmp_path), expected)
    monkeypatch.setattr(files, "_ABANDONED_SECONDS", -10)
    cluster.save(url)
    assert len(store.find(url)) == 3

    wrong = s3.environment | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    assert command(*arguments, prepare=functools.partial(die_at_upload, wrong, "-")).wait() == 1
    said = (tmp_path / "log").read_text()
    assert f"cannot save in {url}" in said and "wrong-secret" not in said
