import pytest

import rowbank as rb
from rowbank_proto.v1 import shard_pb2 as pb
from tests.operations.support import logged_address, train
from tests.servers import Server


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A shard with three tiers that has trained, refused a call, and waited for rank 1."""
    folder = tmp_path_factory.mktemp("watched") / "shard"
    server = Server(folder, hot_memory="16k", warm_memory="16k", metrics="127.0.0.1:0")
    try:
        server.start()
        server.metrics = logged_address(server, "metrics")
        with rb.connect([server.address]) as cluster:
            train(cluster, rows=3000, steps=2)
            for rows in (50, 600, 600, 50, 50):
                train(cluster, rows=rows)
        with rb.connect([server.address], namespace="ranks") as cluster:
            wait_for_a_rank(cluster._connection.links[0])
        yield server
    finally:
        server.kill()


def wait_for_a_rank(link):
    link.shared_header.epoch = 1
    link.call("Claim", pb.ClaimRequest(job="job"))

    def stage(rank):
        turn = pb.Turn(job="job", session="steps", rank=rank, world=2, rank_timeout=600)
        return link.call("Stage", pb.StageRequest(turn=turn, kind=pb.StageRequest.SKIP))

    # The shard holds the call for a second before it says who is missing.
    assert stage(0).missing == [1]
    assert stage(1).state != pb.Verdict.WAITING
    with pytest.raises(rb.InvalidInput):
        stage(2)
