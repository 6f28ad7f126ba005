"""Records to text and HTML. Each record has one view, which both forms are written from."""

from gpumagic._render import html, text
from gpumagic._render.view import view


def to_text(record: object) -> str:
    return text.write(view(record))


def to_html(record: object) -> str:
    return html.write(view(record))
