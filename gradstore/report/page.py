"""Build HTML. Names and meta come from whoever wrote the store, so they are always escaped."""

import html
import json
from collections.abc import Iterable, Sequence
from importlib.resources import files

from gradstore.report.figures import Figure
from gradstore.runtime.text import printable

MAX_ROWS = 500

# This content security policy stops the page from making any network request.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


class Markup(str):
    """HTML that this package wrote. Every other string is escaped."""

    __slots__ = ()


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """An HTML element. Write `class_` for the attribute `class`."""
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Markup) else html.escape(printable(child)) for child in children)
    return Markup(f"<{name}{pairs}>{inside}</{name}>")


def section(title: str, *parts: str) -> Markup:
    return tag("section", tag("h2", title), *parts)


def truncation_note(count: int, verb: str) -> list[Markup]:
    text = f"{count - MAX_ROWS:,} more rows are left out; gradstore {verb} lists all of them."
    return [note(text)] if count > MAX_ROWS else []


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=kind), class_="scrolls")


def chart(name: str, figure: Figure) -> Markup:
    """An empty element and the figure's JSON after it. `page.js` draws the figure into the element."""
    data = json.dumps(figure, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Markup(tag("div", id=name, class_="chart") + tag("script", Markup(data), type="application/json"))


def document(title: str, *sections: Markup) -> str:
    from plotly.offline import get_plotlyjs  # slow to import, and only a report needs it

    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    metas = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">'
    )
    head = tag("head", Markup(metas), tag("title", title), tag("style", Markup(style)))
    warning = tag("noscript", note("The charts need JavaScript."))
    scripts = (tag("script", Markup(code)) for code in (get_plotlyjs(), script))
    return "<!doctype html>\n" + tag("html", head, tag("body", tag("main", warning, *sections), *scripts), lang="en")
