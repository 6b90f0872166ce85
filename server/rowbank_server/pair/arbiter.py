"""A pair's record in etcd, which changes only by compare-and-swap."""

import base64
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format

from rowbank_proto.errors import Busy, InvalidInput
from rowbank_proto.network import split_address
from rowbank_proto.v1.pair_pb2 import PairRecord

_TIMEOUT_SECONDS = 2.0
Files = tuple[Path | None, Path | None, Path | None]  # An authority, a certificate, and its key.
Login = tuple[str | None, str | None]  # A user and a password.


class Revision(NamedTuple):
    record: PairRecord  # Of generation 0, if there is none.
    revision: int


class Arbiter:
    """Its calls raise Busy if no host of etcd answers. A swap may then still take effect."""

    def __init__(self, pair: str, url: str, tls: Files, login: Login) -> None:
        try:
            from etcd3gw.client import Etcd3Client
        except ImportError:
            raise InvalidInput('--arbiter needs etcd3gw; run pip install ".[standby]"') from None
        (scheme, _, hosts), (ca, cert, key) = url.partition("://"), tls
        if scheme != "etcd" or "@" in hosts:
            raise InvalidInput(
                "--arbiter must be etcd://HOST:PORT[,HOST:PORT]; give TLS and credentials with"
                " --arbiter-ca, --arbiter-user and the flags beside them"
            )
        if bool(cert) != bool(key) or (cert and not ca):
            raise InvalidInput("--arbiter-cert needs --arbiter-key and --arbiter-ca")
        if any(login) != all(login):
            raise InvalidInput("--arbiter-user and --arbiter-password-file go together")
        files = [own and str(own) for own in (ca, key, cert)]
        if missing := [own for own in files if own and not Path(own).is_file()]:
            raise InvalidInput(f"the arbiter's TLS file {missing[0]} is missing")
        self.key, self._login, self._clients = f"/rowbank/pairs/{pair}", login, []
        for host, port in (split_address(own, "--arbiter") for own in hosts.split(",")):
            options: Any = ("https" if ca else "http", *files, _TIMEOUT_SECONDS, "/v3/")
            self._clients.append(Etcd3Client(host.strip("[]"), port, *options))
            self._clients[-1].session.trust_env = False  # Otherwise $http_proxy would capture it.

    def read(self) -> Revision:
        return self._reading(self._post("/kv/range", {"key": _encoded(self.key)}))

    def swap(self, old: Revision, record: PairRecord) -> Revision:
        """Store the record if etcd still has `old`. Returns what it has afterwards."""
        key = {"key": _encoded(self.key)}
        value = _encoded(json_format.MessageToJson(record, indent=None))
        transaction = {
            "compare": [key | {"target": "MOD", "result": "EQUAL", "mod_revision": old.revision}],
            "success": [{"request_put": key | {"value": value}}, {"request_range": key}],
            "failure": [{"request_range": key}],
        }
        return self._reading(self._post("/kv/txn", transaction)["responses"][-1]["response_range"])

    def _reading(self, answer: Any) -> Revision:
        for entry in answer.get("kvs", ()):
            try:
                record = json_format.Parse(base64.b64decode(entry.get("value", "")), PairRecord())
            except (json_format.ParseError, ValueError):
                raise Busy(f"etcd's key {self.key} is not the record of a pair") from None
            return Revision(record, int(entry["mod_revision"]))
        return Revision(PairRecord(), 0)

    def _post(self, path: str, body: Any) -> Any:
        from etcd3gw.exceptions import Etcd3Exception

        login = dict(zip(("name", "password"), self._login))
        for _ in self._clients:
            client = self._clients[0]
            try:
                if login["name"] and "Authorization" not in client.session.headers:
                    answer = client.post(client.get_url("/auth/authenticate"), json=login)
                    client.session.headers["Authorization"] = answer["token"]
                return client.post(client.get_url(path), json=body)
            except (Etcd3Exception, OSError, KeyError) as error:
                cause = f"{client.host}:{client.port}: {getattr(error, 'detail_text', error)}"
                client.session.headers.pop("Authorization", None)  # Its token may have expired.
                self._clients.append(self._clients.pop(0))
        raise Busy(f"etcd is out of reach, at {cause}")


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
