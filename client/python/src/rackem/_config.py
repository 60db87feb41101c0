"""The client file: where the controllers are, whom to trust, and who is asking."""

import codecs
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20
OF_ATTEMPT = "RACKEM_ATTEMPT_CONFIG"
SYSTEM = Path("/etc")
KEYS = {"endpoints": 'a list such as ["c1:7400"]', "ca": "a quoted path", "token": "quoted text"}


@dataclass(frozen=True)
class Config:
    """The contents of a client file."""

    endpoints: Sequence[str]
    """Any of the controllers, as `host:port`."""
    ca: str | os.PathLike[str]
    """The cluster's CA certificate. In a file, a relative path starts from the file's folder."""
    token: str = field(repr=False)
    """From `rackem token create`."""

    @staticmethod
    def find() -> Path:
        """The file named by `RACKEM_CONFIG`, else `~/.config/rackem/client.toml`, else `/etc/rackem/client.toml`.

        Inside a job on a node that has none of those, the attempt's own.
        """
        home = variable("HOME")
        folders = [variable("XDG_CONFIG_HOME") or (home and home / ".config"), SYSTEM]
        usual = (folder / "rackem/client.toml" for folder in folders if folder)
        found = variable("RACKEM_CONFIG") or next(filter(os.path.exists, usual), None)
        if not (found and os.access(found, os.R_OK)):
            found = variable(OF_ATTEMPT) or found
        if not found:
            raise ConfigError(
                "there is no client file: set RACKEM_CONFIG, or write ~/.config/rackem/client.toml "
                "(`rackem dev` starts a local cluster and prints the line to use)"
            )
        return found

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Config":
        """Reads a client file."""
        path = Path(path)
        try:
            table = parse(read_text(path))
        except ValueError as error:
            raise ConfigError(f"{path}: {error}") from None
        return Config(tuple(table["endpoints"]), path.parent / table["ca"], table["token"])


def variable(name: str) -> Path | None:
    return Path(value) if (value := os.environ.get(name)) else None


def present_token(token: str) -> str:
    """The token, or what the attempt's client file has in its place. A rotation of the CA replaces an attempt's."""
    if not token.startswith("rackem_attempt_") or not (path := variable(OF_ATTEMPT)):
        return token
    try:
        present = Config.load(path).token
    except ConfigError:
        return token
    return present if present.rpartition(".")[0] == token.rpartition(".")[0] else token


def read_text(path: str | os.PathLike[str]) -> str:
    """A small file, as any editor saves it."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is larger than the limit of 1 MiB")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError:
        raise ConfigError(f"{path}: the file is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse(text: str) -> dict[str, Any]:
    try:
        written = tomllib.loads(text)
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None
    except tomllib.TOMLDecodeError:
        # Text pasted from a web page has no-break spaces.
        if "\xa0" in text:
            return parse(text.replace("\xa0", " "))
        raise
    table = {}
    for name, value in written.items():
        key = name.lower()
        if key not in KEYS:
            raise ValueError(f"unknown key {name[:12]!r}; the keys are {', '.join(KEYS)}")
        if key in table:
            raise ValueError(f"`{key}` is given twice")
        texts = value if key == "endpoints" else [value]
        if not isinstance(texts, list) or not all(isinstance(one, str) for one in texts):
            raise ValueError(f"`{key}` must be {KEYS[key]}")
        table[key] = value
    if missing := [key for key in KEYS if key not in table]:
        raise ValueError(f"`{missing[0]}` is missing")
    return table
