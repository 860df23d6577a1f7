"""The codec `fingerprint`."""

from dataclasses import dataclass

from gradstore.codecs.base import TileCodec


@dataclass(frozen=True)
class Fingerprint(TileCodec):
    """Keeps no payload: only the digest and the statistics that every tensor gets."""

    id = "fingerprint"
    has_payload = False
