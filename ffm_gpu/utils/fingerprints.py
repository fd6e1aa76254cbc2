"""Short digests that tell things apart by their content, alike in every process."""

from typing import Any

import numpy as np
from xxhash import xxh3_64


def fingerprint(*parts: Any) -> str:
    """A digest of strings, and of arrays or lists of numbers."""
    digest = xxh3_64()
    for part in parts:
        content: Any = part.encode() if isinstance(part, str) else np.ascontiguousarray(part)
        digest.update(len(content).to_bytes(8))
        digest.update(content)
    return digest.hexdigest()
