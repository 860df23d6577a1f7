"""Find codecs: by the id in a store, and by what a user wrote."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from gradstore.codecs.base import Codec
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.raw import Raw
from gradstore.errors import FormatVersionError, InvalidInputError
from gradstore.values.names import suggestion

CodecLike = Codec | str | Mapping[str, Codec | str]

_CODECS: dict[str, Codec] = {codec.id: codec for codec in (Lossless(), Raw(), Fingerprint())}


def stored_codec(codec_id: str) -> Codec:
    """The codec that decodes what was stored under `codec_id`."""
    if codec_id not in _CODECS:
        raise FormatVersionError(f"this release does not know the codec {codec_id!r}; upgrade gradstore")
    return _CODECS[codec_id]


def parse_codec(codec: Codec | str) -> Codec:
    """The codec that a string `name[:key=value,...]` asks for; a codec object is returned as it is."""
    if isinstance(codec, Codec) and _CODECS.get(getattr(codec, "id", "")) == codec:
        return codec
    if not isinstance(codec, str):
        raise InvalidInputError(f"{codec!r} is not a codec; name one of {', '.join(_CODECS)}")
    name, _, options = (part.strip() for part in codec.partition(":"))
    if name not in _CODECS:
        way_out = suggestion(name, _CODECS) or f"; the codecs are {', '.join(_CODECS)}"
        raise InvalidInputError(f"unknown codec {codec!r}{way_out}")
    if options:
        raise InvalidInputError(f"bad codec {codec!r}: {name} takes no options")
    return _CODECS[name]


def codec_chooser(codec: CodecLike) -> Callable[[str], Codec]:
    """The codec for each tensor name: an exact key, else the first pattern that fits, else `lossless`."""
    if not isinstance(codec, Mapping):
        only = parse_codec(codec)
        return lambda name: only
    for pattern in codec:
        if not isinstance(pattern, str):
            raise InvalidInputError(f"the keys of a codec map are names or patterns, not {pattern!r}")
    rules = {pattern: parse_codec(choice) for pattern, choice in codec.items()}

    def choose(name: str) -> Codec:
        if name in rules:
            return rules[name]
        return next((rules[pattern] for pattern in rules if fnmatchcase(name, pattern)), _CODECS["lossless"])

    return choose
