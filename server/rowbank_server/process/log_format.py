"""Log lines, plain or JSON, on standard error."""

import json
import logging
from datetime import datetime, timezone


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat("T", "milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line) if self._as_json else " ".join(line.values())


def configure_logs(as_json: bool, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("rowbank_server").setLevel(level.upper())
    logging.captureWarnings(True)
