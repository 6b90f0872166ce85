"""Speaking the fast path without the client, to send what it never would."""

import fcntl
import os
import socket

from rowbank_proto import errors, streams
from rowbank_proto.streams import INLINE, REPLY, REQUEST, receive, send


def memory(data, seals=fcntl.F_SEAL_SHRINK):
    file = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.write(file, data)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


class RawStream:
    def __init__(self, info, transport, authorization=None):
        """`info` is the shard's reply to Hello, whose ticket is the default authorization."""
        offer = info.streams
        authorization = f"Bearer {info.ticket}".encode() if authorization is None else authorization
        if transport == "shm":
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.connect(f"\0{offer.socket}")
        else:
            self.socket = socket.create_connection(("127.0.0.1", offer.port))
        self.socket.settimeout(60)
        send(self.socket, nonce := bytes(streams.NONCE_BYTES))
        assert receive(self.socket, streams.PROOF_BYTES) == streams.proof(offer.key, nonce)
        send(self.socket, streams.LENGTH.pack(len(authorization)), authorization)
        self.greeting = self.reply()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def reply(self):
        """The reply's bytes, or the library's error."""
        refused, _, size = REPLY.unpack(receive(self.socket, REPLY.size))
        body = receive(self.socket, size)
        if not refused:
            return body
        name, _, text = body.decode().partition("\n")
        assert not text.startswith("INTERNAL"), text
        return errors.by_name(name)(text)

    def send(self, method, data):
        call = streams.STREAM_CALLS.index(method)
        if self.socket.family != socket.AF_UNIX or not data:
            send(self.socket, REQUEST.pack(call, INLINE, INLINE, 0, len(data)), data)
        else:
            send(
                self.socket, REQUEST.pack(call, 0, INLINE, 1, len(data)), files=[f := memory(data)]
            )
            os.close(f)
        return self.reply()
