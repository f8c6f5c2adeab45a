"""Fetch a dataset's file once, and check it."""

from collections.abc import Sequence
from pathlib import Path

import pooch

from medlib.errors import InputError, notify
from medlib.store import Store

TIMEOUT_SECONDS = 30


def download(url: str, filename: str, md5s: Sequence[str], store: Store) -> Path:
    """`md5s` starts with the checksum of the file at `url`; the rest are older releases."""
    path = store.folder("downloads") / filename
    with store.lock(filename):
        if path.exists():
            if md5(path) in md5s:
                return path
            notify(f"downloads/{filename} in the store is damaged, so it is downloaded again.")
        try:
            fetch = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=2**20)
            pooch.retrieve(url, f"md5:{md5s[0]}", filename, path.parent, downloader=fetch)
        except (OSError, ValueError) as error:
            cause = "wrong checksum" if "hash" in str(error) else type(error).__name__
            raise InputError(
                f"Could not download {url} ({cause}). Fetch it by hand and save it as {path}, "
                "or give the folder that holds it as data."
            ) from None
    return path


def md5(path: Path) -> str:
    return pooch.file_hash(str(path), "md5")
