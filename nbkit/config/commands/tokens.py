"""Keeps access tokens out of settings and messages.

A token can look like anything, so messages elsewhere in this package name flags and variables and quote no values.
"""

import re
from collections.abc import Iterable

# Not every name with TOKEN in it: DreamBooth commands often keep their trigger word in $TOKEN or $UNIQUE_TOKEN.
_SECRET_NAME = re.compile(r"(^|_)(HF|HUB|HUGGING_?FACE|ACCESS|AUTH|API|WRITE)_?(TOKEN|KEY)|PASSWORD", re.IGNORECASE)
# Shorter ones are stand-ins, such as "x" or "token", that may also be a word of a prompt.
_SHORTEST_TOKEN = 6


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def holds_token(text: str, known: Iterable[str]) -> bool:
    if re.search(r"hf_[A-Za-z0-9]{20,}", text):
        return True
    return any(token in text for token in known if len(token) >= _SHORTEST_TOKEN)


def without_tokens(message: str) -> str:
    return re.sub(r"hf_[A-Za-z0-9]{12,}|(?<=--hub_token)\w{2,}", "...", message)
