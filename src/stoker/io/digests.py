"""Names for what is cached or shared, which follow from its content."""

import hashlib

from stoker.core.arrays import Array


def digest(*values: bytes | Array) -> str:
    whole = hashlib.sha256()
    for value in values:
        whole.update(hashlib.sha256(value if isinstance(value, bytes) else value.tobytes()).digest())
    return whole.hexdigest()[:32]
