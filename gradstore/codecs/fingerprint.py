from dataclasses import dataclass

from gradstore.codecs.base import TileCodec


@dataclass(frozen=True)
class Fingerprint(TileCodec):
    """Stores only a tensor's digest and statistics, so `get` raises `NoPayloadError` for that tensor.

    Example: `store.put(grads, codec={"embed.*": "fingerprint"})`.
    """

    id = "fingerprint"
    has_payload = False
