"""Where servers and clients get their tokens. Errors never quote one."""

import os
from pathlib import Path

from .errors import InvalidInput
from .network import check_token


def read_token(value: str | None, file: Path | None, names: tuple[str, str]) -> str | None:
    """The token given as a value or in a file. `names` are what the user calls those two."""
    token = None if value is None else check_token(value, names[0])
    if file is None:
        return token
    try:
        with open(file, encoding="utf-8-sig") as stream:
            text = stream.read(1 << 16)  # Far more than a token, in case it is the wrong file.
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not text")
        raise InvalidInput(f"cannot read the token in {file}: {cause}") from None
    stored = check_token(text, f"the token in {file}")
    if token not in (None, stored):
        raise InvalidInput(f"{names[0]} and {names[1]} give different tokens; set only one")
    return stored


def token_from_environment() -> str | None:
    names = ("ROWBANK_TOKEN", "ROWBANK_TOKEN_FILE")
    value, file = (os.environ.get(name) or None for name in names)
    return read_token(value, Path(file) if file else None, names)
