"""Look up codecs: by the id that a store recorded, and from a user's `codec=` argument."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TypeVar

from gradstore.codecs import lossy
from gradstore.codecs.base import Codec, TileCodec, options_of, refuse
from gradstore.codecs.fingerprint import Fingerprint
from gradstore.codecs.lossless import Lossless, Lossless2
from gradstore.codecs.lossy.base import LossyCodec
from gradstore.codecs.raw import Raw
from gradstore.errors import FormatVersionError, InvalidInputError
from gradstore.values.names import suggestion

CodecLike = Codec | str | Mapping[str, Codec | str]
L = TypeVar("L", bound=type[LossyCodec])

MAX_TEXT_LENGTH = 1 << 16  # for a codec's text form, which is stored with every tensor, and for a key of a codec map

_TILE_CODECS: dict[str, TileCodec] = {codec.id: codec for codec in (Lossless(), Raw(), Fingerprint())}
_BUILT_IN = {name: type(codec) for name, codec in _TILE_CODECS.items()} | {kind.id: kind for kind in lossy.CODECS}
_TILE_CODECS[Lossless2.id] = Lossless2()  # it can be read, but not asked for by name
_KINDS = dict(_BUILT_IN)
_ID = re.compile(r"[A-Za-z][\w.-]{0,63}", re.ASCII)


def register(kind: L) -> L:
    """Register `kind`, a subclass of `LossyCodec`, under its `id`, for writing and reading. Returns `kind`.

    Raises `InvalidInputError` if the id is missing, malformed or taken, or `compress` or `decompress` is not defined.
    Use it as a class decorator, `@gradstore.codecs.register`; `LossyCodec` has an example.
    """
    if not isinstance(kind, type) or not issubclass(kind, LossyCodec):
        refuse("the argument of register", "a subclass of gradstore.codecs.LossyCodec", kind)
    name = vars(kind).get("id")
    if not isinstance(name, str) or not _ID.fullmatch(name):
        raise InvalidInputError(f"{kind.__name__} needs an id of its own: a letter, then letters, digits and . _ -")
    if kind.compress is LossyCodec.compress or kind.decompress is LossyCodec.decompress:
        raise InvalidInputError(f"{kind.__name__} must define compress and decompress")
    # A class with the same name counts as the same codec, so that a notebook can run its definition again.
    if name in _BUILT_IN or _KINDS.get(name, kind).__qualname__ != kind.__qualname__:
        raise InvalidInputError(f"the id {name!r} is taken by {_KINDS[name].__name__}; choose another id")
    _KINDS[name] = kind
    return kind


def stored_codec(codec_id: str) -> TileCodec | type[LossyCodec]:
    """The codec that decodes chunks stored under `codec_id`."""
    if codec_id in _TILE_CODECS:
        return _TILE_CODECS[codec_id]
    if (kind := _KINDS.get(codec_id)) and issubclass(kind, LossyCodec):
        return kind
    raise FormatVersionError(
        f"the codec {codec_id[:80]!r} is not known here: register it with gradstore.codecs.register if it is your own, "
        "or else upgrade gradstore"
    )


def parse_codec(codec: Codec | str) -> Codec:
    """Return the codec object for a string `name[:key=value,...]`. A codec object is returned unchanged.

    Raises `InvalidInputError` for an unknown name, an invalid option, an unregistered class, or a text form of
    more than 65,536 characters.

        assert parse_codec("topk:ratio=0.01") == TopK(ratio=0.01)
    """
    if not isinstance(codec, Codec | str):
        refuse("a codec", f"a codec object or one of {', '.join(_KINDS)}", codec)
    if isinstance(codec, Codec) and _KINDS.get(getattr(codec, "id", "")) is not type(codec):
        raise InvalidInputError(f"{type(codec).__name__} is not registered; pass it to gradstore.codecs.register")
    if len(text := str(codec)) > MAX_TEXT_LENGTH:
        raise InvalidInputError(f"the codec {text[:80]!r}... has more than {MAX_TEXT_LENGTH} characters")
    if isinstance(codec, Codec):
        return codec
    name, _, options = (part.strip() for part in codec.partition(":"))
    if name == "tape":
        raise InvalidInputError('"tape" must be the whole codec= of a recorded PyTorch run, and takes no options')
    if name not in _KINDS:
        hint = suggestion(name[:80], _KINDS) or f"; the codecs are {', '.join(_KINDS)}"
        raise InvalidInputError(f"unknown codec {codec[:80]!r}{hint}")
    return _KINDS[name](**_parse_options(_KINDS[name], options))


def _parse_options(kind: type[Codec], text: str) -> dict[str, object]:
    fields = {field.name: field for field in options_of(kind)}
    options: dict[str, object] = {}
    for pair in text.split(",") if text else ():
        key, equals, value = (part.strip() for part in pair.partition("="))
        if key not in fields or not equals or key in options:
            takes = f"takes {', '.join(f'{name}=' for name in fields)}, each once" if fields else "takes no options"
            raise InvalidInputError(f"bad codec option {pair[:80]!r}: {kind.id} {takes}")
        options[key] = value if fields[key].type in (str, "str") else _parse_value(value)
    for name, field in fields.items():
        if name not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise InvalidInputError(f"the codec {kind.id} needs the option {name}=")
    return options


def _parse_value(text: str) -> object:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return None if text == "None" else {"true": True, "false": False}.get(text.lower(), text)


def codec_chooser(codec: CodecLike) -> Callable[[str], Codec]:
    """Map each tensor name to its codec. In a dict, an exact key wins, then the first matching pattern."""
    if not isinstance(codec, Mapping):
        only = parse_codec(codec)
        return lambda name: only
    for pattern in codec:
        if not isinstance(pattern, str) or len(pattern) > MAX_TEXT_LENGTH:
            refuse("a key of a codec map", f"a name or pattern of at most {MAX_TEXT_LENGTH} characters", pattern)
    rules = {pattern: parse_codec(choice) for pattern, choice in codec.items()}

    def choose(name: str) -> Codec:
        if name in rules:
            return rules[name]
        return next((rules[pattern] for pattern in rules if fnmatchcase(name, pattern)), _TILE_CODECS["lossless"])

    return choose
