"""Restarting a server each time that a scheduled fault kills it."""

import contextlib
import re
import signal
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def crashing(server, faults):
    """Every fault must fire, in order, by the end of the block. The server is then serving."""

    def supervise():
        for fault in [*faults[1:], None]:
            assert server.process.wait(120) == -signal.SIGKILL, server.log
            server.launch(fault)
        assert server.came_up(), server.log

    start = len(server.log)
    server.start(faults[0])
    with ThreadPoolExecutor(1) as pool:
        supervising = pool.submit(supervise)
        yield
        supervising.result()
    fired = re.findall(r"fault fired: (\S+)", server.log[start:])
    assert fired == [fault.partition(":")[0] for fault in faults]
