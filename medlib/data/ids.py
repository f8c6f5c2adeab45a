"""IDs as people type them, and their hashes."""

import hashlib
import re
import unicodedata
from functools import lru_cache

import numpy as np

PLACEHOLDER = re.compile(
    r"\W*(n\W?a|nan|nat|nil|none|null|unk|unknown|missing|blank|tbd|anon|anonymous|anonymi[sz]ed"
    r"|not\W?(available|known|recorded|given|applicable))?\W*|-1(\.0+)?"
)


@lru_cache(maxsize=2**16)
def spelling_free(name: str) -> str:
    """The same for `7`, `007` and `7.0`, or `P1` and `p-01`. Blank for `NA` or `unknown`."""
    name = unicodedata.normalize("NFKC", name).casefold().strip()
    if PLACEHOLDER.fullmatch(name):
        return ""
    name = re.sub(r"^(\d+)[.,]0+$", r"\1", name)
    # Numbers stay apart, or 1-11 would be 11-1.
    parts = re.findall(r"\d+|[^\W\d_]+", name)
    return "".join(f"<{part.lstrip('0')}>" if part.isdigit() else part for part in parts)


def hash_of_id(name: str) -> int:
    """0 for no ID."""
    return short_hash(plain.encode()) if (plain := spelling_free(name)) else 0


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: a fixed one-to-one mixing of uint64."""
    numbers = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> 31)
