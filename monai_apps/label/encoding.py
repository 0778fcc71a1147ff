"""Validation of text and JSON, so that everything stored or listed can be encoded in a response."""

import json
import re
from typing import Any

from monai_apps.errors import InputError


def decode_surrogates(text: str) -> str:
    """Decode as Latin-1 the bytes of a file name that are not valid UTF-8."""
    return re.sub("[\udc80-\udcff]", lambda match: chr(ord(match[0]) - 0xDC00), text)


def parse_json_object(content: str | bytes, name: str) -> dict[str, Any]:
    """Parse the request parameter `name`.

    Raises:
        InputError: Unless `content` is a JSON object with finite numbers and valid Unicode.
    """
    try:
        value = json.loads(content)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: invalid JSON ({error}). Expected an object without NaN.") from error
    if not isinstance(value, dict):
        raise InputError(f"{name}: expected a JSON object, got {type(value).__name__}.")
    return value
