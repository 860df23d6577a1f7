"""What the environment says about buckets: how to talk to them, and which of its values must never be printed."""

import os
import re

from gradstore.errors import InvalidInputError

PREFIXES = {"s3": "AWS_", "s3a": "AWS_", "gs": "GOOGLE_"} | dict.fromkeys(("az", "azure", "abfs", "abfss"), "AZURE_")
"""Of the variables that each scheme of URL reads."""

_CLIENT_OPTION = re.compile(
    r"ALLOW_(HTTP|INVALID_CERTIFICATES)|(CONNECT_|READ_|POOL_IDLE_)?TIMEOUT|HTTP[12]_ONLY|USER_AGENT"
    r"|PROXY_(URL|CA_CERTIFICATE|EXCLUDES)|POOL_MAX_IDLE_PER_HOST|RANDOMIZE_ADDRESSES"
)
_ENDPOINT = re.compile(r"AWS_ENDPOINT(_URL(_S3)?)?|AZURE_(STORAGE_)?ENDPOINT|GOOGLE_BASE_URL")
_ONE_WORD = re.compile(r"(SECRET_)?ACCESS_KEY(_ID)?|(SESSION_|STORAGE_|BEARER_)?TOKEN|(DEFAULT_)?REGION")
_SECRET = re.compile(r"(AWS|GOOGLE|AZURE)_.*(KEY|SECRET|TOKEN|PASSWORD|SERVICE_ACCOUNT).*", re.IGNORECASE)


def client_options(scheme: str) -> dict[str, str]:
    """obstore drops those of the environment once it is given any, and panics at the values that are refused here."""
    prefix, options = PREFIXES[scheme], {}
    for name, value in os.environ.items():
        if (key := name.removeprefix(prefix)) == name:
            continue
        if _CLIENT_OPTION.fullmatch(key):
            options[key.lower()] = value
        elif _ENDPOINT.fullmatch(name):
            if not (url := re.fullmatch(r"(https?)://\S+", value, re.IGNORECASE)):
                raise InvalidInputError(f"{name} must be a URL that begins with https:// or http://, or else be unset")
            if url[1].lower() == "http":
                options.setdefault("allow_http", "true")
        elif _ONE_WORD.fullmatch(key) and not value.isprintable():
            raise InvalidInputError(f"{name} holds a line break or another control character; set it without that")
    return options


def without_secrets(text: str) -> str:
    """A server's answer may quote the key, and a URL may carry a signature."""
    text = re.sub(r"(://)[^/\s]*@|\?\S+", lambda found: found[1] or "", text)
    for name, value in os.environ.items():
        if len(value) >= 4 and _SECRET.fullmatch(name):
            text = re.sub(rf"(?<![\w/.-]){re.escape(value)}(?![\w/-])", "***", text)
    return text
