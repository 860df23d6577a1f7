"""Find codecs: by the id in a store, and by what a user wrote."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TypeVar

from gradstore.codecs import lossy
from gradstore.codecs.base import Codec, TileCodec, options_of
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.codecs.lossless import Lossless
from gradstore.codecs.lossy.base import LossyCodec
from gradstore.codecs.raw import Raw
from gradstore.errors import FormatVersionError, InvalidInputError
from gradstore.values.names import suggestion

CodecLike = Codec | str | Mapping[str, Codec | str]
L = TypeVar("L", bound=type[LossyCodec])

_TILE_CODECS: dict[str, TileCodec] = {codec.id: codec for codec in (Lossless(), Raw(), Fingerprint())}
_BUILT_IN = {name: type(codec) for name, codec in _TILE_CODECS.items()} | {kind.id: kind for kind in lossy.CODECS}
_KINDS = dict(_BUILT_IN)
_ID = re.compile(r"[A-Za-z][\w.-]{0,63}", re.ASCII)


def register(kind: L) -> L:
    """Make a subclass of `LossyCodec` known by its `id`, for writing and for reading. Works as a class decorator."""
    if not isinstance(kind, type) or not issubclass(kind, LossyCodec):
        raise InvalidInputError(f"register takes a subclass of gradstore.codecs.LossyCodec, not {kind!r}")
    name = vars(kind).get("id")
    if not isinstance(name, str) or not _ID.fullmatch(name):
        raise InvalidInputError(f"{kind.__name__} needs an id of its own: a letter, then letters, digits and . _ -")
    if kind.compress is LossyCodec.compress or kind.decompress is LossyCodec.decompress:
        raise InvalidInputError(f"{kind.__name__} must define compress and decompress")
    # A class of the same name is the same codec, defined again as in a notebook.
    if name in _BUILT_IN or _KINDS.get(name, kind).__qualname__ != kind.__qualname__:
        raise InvalidInputError(f"the id {name!r} is taken by {_KINDS[name].__name__}, and names that format for ever")
    _KINDS[name] = kind
    return kind


def stored_codec(codec_id: str) -> TileCodec | type[LossyCodec]:
    """What decodes the chunks that were stored under `codec_id`."""
    if codec_id in _TILE_CODECS:
        return _TILE_CODECS[codec_id]
    if (kind := _KINDS.get(codec_id)) and issubclass(kind, LossyCodec):
        return kind
    raise FormatVersionError(
        f"the codec {codec_id!r} is not known here: register it with gradstore.codecs.register if it is your own, "
        "or else upgrade gradstore"
    )


def parse_codec(codec: Codec | str) -> Codec:
    """The codec that a string `name[:key=value,...]` asks for; a codec object is returned as it is."""
    if isinstance(codec, Codec):
        if _KINDS.get(getattr(codec, "id", "")) is not type(codec):
            raise InvalidInputError(f"{type(codec).__name__} is not registered; pass it to gradstore.codecs.register")
        return codec
    if not isinstance(codec, str):
        raise InvalidInputError(f"{codec!r:.80} is not a codec; name one of {', '.join(_KINDS)}")
    if codec in _TILE_CODECS:
        return _TILE_CODECS[codec]
    name, _, text = (part.strip() for part in codec.partition(":"))
    if name not in _KINDS:
        way_out = suggestion(name, _KINDS) or f"; the codecs are {', '.join(_KINDS)}"
        raise InvalidInputError(f"unknown codec {codec!r}{way_out}")
    return _KINDS[name](**_options(_KINDS[name], text, codec))


def _options(kind: type[Codec], text: str, whole: str) -> dict[str, object]:
    fields = {field.name: field for field in options_of(kind)}
    options: dict[str, object] = {}
    for pair in text.split(",") if text else ():
        key, equals, value = (part.strip() for part in pair.partition("="))
        if key not in fields or not equals or key in options:
            takes = f"takes {', '.join(f'{name}=' for name in fields)}, each once" if fields else "takes no options"
            raise InvalidInputError(f"bad codec {whole!r}: {kind.id} {takes}")
        options[key] = _option_value(value)
    for name, field in fields.items():
        if name not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise InvalidInputError(f"the codec {kind.id} needs the option {name}=")
    return options


def _option_value(text: str) -> object:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)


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
        return next((rules[pattern] for pattern in rules if fnmatchcase(name, pattern)), _TILE_CODECS["lossless"])

    return choose
