"""A model of what a disk holds, as against the page cache, and of what a loss of power leaves.

A watched shard hands each file or directory that it flushes to the test's process, which notes its
contents or its entries. Files are known by inode, so a renamed file keeps what it had on the disk,
and so does one that is being written over. RocksDB's own flushes are not seen, and count for
nothing, since a shard must not rely on them.
"""

import contextlib
import functools
import os
import signal
import socket
import stat
import threading
import time
from pathlib import Path

PAGE = 512  # Smaller than a real one, since the tests' records are small too.


class Disk:
    """Holds the data directories in `root`, which starts empty.

    `before_flush(path)` is called while the shard waits for a flush. If it returns True, the shard
    is killed there.
    """

    def __init__(self, root):
        root.mkdir()
        self.root, self.before_flush = root, lambda path: False
        self._open = {}  # By inode. Keeping them open stops their numbers from being used again.
        self._flushed = {}  # By inode: a file's bytes, or a directory's inodes by name.
        self._lock = threading.RLock()
        self._top = self._hold(os.open(root, os.O_RDONLY))
        self._watchers, self._errors = [], []

    def start(self, server, **flags):
        """Start a `ForkedServer` whose flushes are noted. Returns whether it came up."""
        server.kill()
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            server.launch(prepare=functools.partial(_report_flushes, theirs), **flags)
            self._watchers.append(threading.Thread(target=self._watch, args=[server, ours]))
            self._watchers[-1].start()
        return server.came_up()

    def image(self, server, target, reached):
        """Write what a loss of power now would leave. The shard goes on as if nothing happened.

        `reached(path, page)` says whether a change that was not flushed reached the disk anyway:
        a page of a file or, for page None, a file's length or a directory's entries.
        """
        with self._lock, _frozen(server.process):
            self._write(self._top, target, Path(), reached)
        return target / server.data_dir.relative_to(self.root)

    def close(self):
        """Call once its shards have ended."""
        for watcher in self._watchers:
            watcher.join()
        for fd in self._open.values():
            os.close(fd)
        assert not self._errors

    def _watch(self, server, line):
        with line, contextlib.suppress(ConnectionError):
            while fds := socket.recv_fds(line, 1, 1)[1]:
                try:
                    self._flush(server, fds[0])
                except Exception as error:
                    self._errors.append(error)
                    raise
                line.send(b"!")

    def _flush(self, server, fd):
        link = f"/proc/self/fd/{fd}"
        path, readable = Path(os.readlink(link)), os.open(link, os.O_RDONLY)
        os.close(fd)
        with self._lock:
            inode = self._hold(readable)
            if not path.is_relative_to(self.root):
                return
            if self.before_flush(path.relative_to(self.root)):
                server.process.kill()
            else:
                self._flushed[inode] = self._cached(inode)

    def _hold(self, fd):
        inode = os.fstat(fd).st_ino
        if self._open.setdefault(inode, fd) != fd:
            os.close(fd)
        return inode

    def _cached(self, inode):
        fd = self._open[inode]
        status = os.fstat(fd)
        if not stat.S_ISDIR(status.st_mode):
            return os.pread(fd, status.st_size, 0)
        entries = {}
        for name in sorted(os.listdir(fd)) if status.st_nlink else ():
            with contextlib.suppress(FileNotFoundError):
                entries[name] = self._hold(os.open(name, os.O_RDONLY, dir_fd=fd))
        return entries

    def _write(self, inode, target, path, reached):
        cached = self._cached(inode)
        flushed = self._flushed.get(inode, type(cached)())
        kept = cached if reached(path, None) else flushed
        if isinstance(kept, dict):
            (target / path).mkdir()
            for name, child in kept.items():
                self._write(child, target, path / name, reached)
            return
        data = bytearray(flushed[: len(kept)].ljust(len(kept), b"\0"))
        for at in range(0, min(len(kept), len(cached)), PAGE):
            if reached(path, at // PAGE):
                page = cached[at : min(at + PAGE, len(kept))]
                data[at : at + len(page)] = page
        (target / path).write_bytes(data)


@contextlib.contextmanager
def _frozen(process):
    def is_running():
        for task in Path(f"/proc/{process.pid}/task").glob("*/stat"):
            with contextlib.suppress(OSError):
                if task.read_text().rpartition(")")[2].split()[0] not in "TZX":
                    return True
        return False

    process.send_signal(signal.SIGSTOP)
    try:
        while is_running():
            time.sleep(0.001)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def _report_flushes(line):
    """In the shard's process."""
    lock = threading.Lock()

    def flush(fd):
        with lock:
            socket.send_fds(line, [b"?"], [fd])
            line.recv(1)

    os.fsync = os.fdatasync = flush


def use_boot_id(path):
    """In a shard's process: act as if the machine had been restarted, with this as its boot id."""
    from rowbank_server.recovery import power

    power.BOOT_ID = path
