"""A small S3 on loopback, which records its requests and lets a test interfere with them.

It has no conditional writes, as some real stores do not.
"""

import contextlib
import email.utils
import http.server
import threading
import urllib.parse
from dataclasses import dataclass
from xml.sax.saxutils import escape

import pytest
import s3fs


@dataclass(frozen=True)
class Request:
    method: str
    key: str
    query: dict
    body: bytes

    def is_commit(self):
        return self.method == "PUT" and self.key.endswith("/manifest.json")


def element(name, *children, **fields):
    inside = "".join(f"<{key}>{escape(str(value))}</{key}>" for key, value in fields.items())
    return f"<{name}>{inside}{''.join(children)}</{name}>"


class ObjectStore:
    """`interfere(request)` comes first, and may return a status and an error code to answer."""

    def __init__(self):
        self.objects, self.requests = {}, []
        self.uploads = set()  # The keys of unfinished multipart uploads.
        self.interfere = lambda request: None

    def keys(self, prefix):
        return sorted(key for key in self.objects.copy() if key.startswith(prefix))

    def answer(self, request):
        self.requests.append(request)
        if refusal := self.interfere(request):
            return refusal[0], element("Error", Code=refusal[1], Message="refused")
        prefix = request.query.get("prefix", "")
        if "uploads" in request.query:
            keys = (key for key in self.uploads if key.startswith(prefix))
            uploads = (element("Upload", Key=key, UploadId="1") for key in keys)
            return 200, element("ListMultipartUploadsResult", *uploads)
        if "list-type" in request.query:
            return 200, self._listing(prefix)
        if "uploadId" in request.query:
            self.uploads.remove(request.key)
        elif request.method == "PUT":
            self.objects[request.key] = request.body
        elif request.method == "DELETE":
            self.objects.pop(request.key, None)
        elif request.key in self.objects:
            return 200, self.objects[request.key]
        else:
            return 404, element("Error", Code="NoSuchKey")
        return 200, b""

    def _listing(self, prefix):
        entries = set()
        for key in self.keys(prefix):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash:
                entries.add(element("CommonPrefixes", Prefix=f"{prefix}{name}/"))
            else:
                entries.add(element("Contents", Key=key, Size=len(self.objects.get(key, b""))))
        return element("ListBucketResult", *sorted(entries), KeyCount=len(entries))


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        path, _, query = self.path.partition("?")
        request = Request(
            self.command,
            urllib.parse.unquote(path).removeprefix("/bucket").lstrip("/"),
            dict(urllib.parse.parse_qsl(query, keep_blank_values=True)),
            self.rfile.read(int(self.headers["Content-Length"] or 0)),
        )
        status, body = self.server.store.answer(request)
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", email.utils.formatdate(usegmt=True))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving():
    """In this block, s3://bucket is a new ObjectStore."""
    with _Server(("127.0.0.1", 0), _Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.store = ObjectStore()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        for name in ("NO_PROXY", "no_proxy"):
            patch.setenv(name, "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        s3fs.S3FileSystem.clear_instance_cache()  # Each keeps the endpoint that it began with.
        try:
            yield server.store
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            server.shutdown()
