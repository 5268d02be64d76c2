"""All randomness derives from the run's seed and a label, so no generator state is ever saved.

Changing a label, or this hash, changes how every stored run carries on.
"""

import hashlib
import json


def digest(*parts: object) -> str:
    """A short name for these values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def derive_seed(seed: int, *label: object) -> int:
    return int(digest(seed, *label)[:15], 16)
