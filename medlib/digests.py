"""Hashes that name settings and data, alike on every machine."""

import hashlib
import json
from dataclasses import fields, is_dataclass
from typing import Any


def settings(spec: Any) -> Any:
    """A spec as JSON data. An option that is off stays out, so adding one changes no key."""
    if isinstance(spec, tuple):
        return [settings(item) for item in spec]
    if not is_dataclass(spec):
        return spec
    values = {item.name: getattr(spec, item.name) for item in fields(spec) if item.compare}
    return {
        name: settings(value)
        for name, value in values.items()
        if value is not None and value is not False and value != ()
    }


def digest_of(*parts: Any) -> str:
    """128-bit hash of JSON data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
