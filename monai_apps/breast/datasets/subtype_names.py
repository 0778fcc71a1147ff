"""Normalizing subtype names, and their synonyms."""

import unicodedata

_IN_FULL = {
    "NST": "invasive carcinoma of no special type",
    "ILC": "invasive lobular carcinoma",
    "DCIS": "ductal carcinoma in situ",
    "dysplasia": "benign mammary dysplasia",
}
_SAME = {
    **{name.casefold(): full for name, full in _IN_FULL.items()},
    **dict.fromkeys(["idc", "invasive ductal carcinoma"], _IN_FULL["NST"]),
    **dict.fromkeys(["fibrocystic change", "fibrocystic changes"], _IN_FULL["dysplasia"]),
}


def normalize_text(text: str) -> str:
    """Normalize the Unicode form, case and whitespace of `text`."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def get_subtype_key(name: str) -> str:
    """Return a key that is equal for all synonyms of a subtype, to match datasets and models."""
    return _SAME.get(normalize_text(name), normalize_text(name))


def expand_abbreviation(name: str) -> str:
    """Return a subtype's name without abbreviation."""
    return _IN_FULL.get(name, name)
