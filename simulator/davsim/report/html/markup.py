"""HTML in which text stays text, and whose size has a bound."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from importlib.resources import files

from davsim.jobs import ExitStatus

from ..calls import Headline
from ..text import printable

_LONGEST_TEXT = 1000
_LONGEST_UNBROKEN = 40


class Html(str):
    """Markup. Every other string is text, and is escaped on its way into a tag."""


def _markup(part: object) -> str:
    if isinstance(part, Html):
        return part
    text = "" if part is None else str(part)
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "..."
    return html.escape(printable(text))


def tag(name: str, *parts: object, **attributes: str) -> Html:
    """`class_` stands for `class`, and `aria_label` for `aria-label`."""
    spelled = "".join(
        f' {key.strip("_").replace("_", "-")}="{_markup(value)}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{spelled}>{''.join(map(_markup, parts))}</{name}>")


def within(budget: int, parts: Iterable[Html]) -> tuple[list[Html], bool]:
    """The first parts that fit so many bytes, and whether that is all of them."""
    kept: list[Html] = []
    for part in parts:
        budget -= len(part.encode())
        if budget < 0:
            return kept, False
        kept.append(part)
    return kept, True


def cut_short(complete: bool) -> Html:
    return Html() if complete else tag("p", "There is more; --json lists it all.", class_="faint")


def _cell(content: object) -> Html:
    is_long = not isinstance(content, Html) and len(str(content)) > _LONGEST_UNBROKEN
    return tag("td", content, class_="long") if is_long else tag("td", content)


def table_section(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[object]], budget: int
) -> Html:
    """Nothing, if there are no rows."""
    kept, complete = within(budget, (tag("tr", *map(_cell, row)) for row in rows))
    head = tag("tr", *(tag("th", header) for header in headers))
    section = tag("section", tag("h2", title), tag("table", head, *kept), cut_short(complete))
    return section if kept else Html()


def labelled(pairs: Iterable[tuple[str, str]], budget: int = 20_000) -> Html:
    kept, complete = within(budget, (Html(tag("dt", k) + tag("dd", v)) for k, v in pairs))
    return Html(tag("dl", *kept) + cut_short(complete)) if kept else Html()


def tone(status: ExitStatus) -> str:
    return status.name.lower()


def page(headline: Headline, top: Html, *sections: Html) -> str:
    """One file that needs no other, and that the browser forbids to load any."""
    style, script = (
        files(__package__).joinpath(f"page.{x}").read_text("utf-8") for x in ("css", "js")
    )
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{checksum}'"
    word, status, cause, counts = headline
    below = tag("small", counts) if cause else None
    title = tag("h1", tag("b", word), " ", cause or counts, below)
    header = tag("header", title, top, class_=tone(status))
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', f'davsim: {headline}')}<style>{style}</style></head>\n"
        f'<body>{tag("main", header, *sections)}\n<div id="tip" role="tooltip" hidden></div>'
        f"<script>{script}</script></body></html>\n"
    )
