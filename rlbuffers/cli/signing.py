"""Signs the pickles in checkpoints with a key of the user's, because loading a stranger's pickle runs code.

The signature is HMAC-SHA256. The key is made on first use, and is not trusted if anybody else can read it.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import sys
import tempfile
from pathlib import Path

from rlbuffers.core.files import sync

_KEY_BYTES = 32


class KeyUnavailable(Exception):
    """The user has no key that can be trusted. The message says why."""


def key_path() -> Path:
    base = os.environ.get("XDG_STATE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.local/state")
    if not os.path.isabs(base):  # a relative path might lead into the untrusted run's folder
        raise KeyUnavailable("there is no home folder for a signing key; set XDG_STATE_HOME")
    return Path(base, "rlbuffers", "checkpoint.key")


def sign(data: bytes) -> str:
    return hmac.new(_key(create=True), data, "sha256").hexdigest()


def is_signed(data: bytes, signature: str) -> bool:
    expected = hmac.new(_key(create=False), data, "sha256").hexdigest()
    return hmac.compare_digest(expected.encode(), ascii(signature)[1:-1].encode())


def _key(create: bool) -> bytes:
    path = key_path()
    try:
        if create and not path.exists():
            _make_key(path)
        with open(path, "rb") as file:
            status, key = os.fstat(file.fileno()), file.read(_KEY_BYTES + 1)
    except OSError as error:
        raise KeyUnavailable(f"the signing key {path} is not available ({error.strerror})") from None
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
        raise KeyUnavailable(f"the signing key {path} is not yours alone (it needs the mode 600)")
    if len(key) != _KEY_BYTES:
        raise KeyUnavailable(f"the signing key {path} is damaged (delete it to get a new one)")
    return key


def _make_key(path: Path) -> None:
    """Create the key atomically, so that two runs that start together use the same key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(secrets.token_bytes(_KEY_BYTES))
        sync(draft)
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
