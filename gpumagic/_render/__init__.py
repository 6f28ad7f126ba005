"""Records to text and HTML. Each record has one view, which both forms are written from."""

from gpumagic._render import (  # noqa: F401 (the views register themselves)
    cluster,
    diagnosis,
    explanations,
    fit,
    history,
    html,
    ledger,
    offload,
    parking,
    report,
    reset,
    status,
    text,
)
from gpumagic._render.view import view


def to_text(record: object) -> str:
    return text.write(view(record))


def to_html(record: object) -> str:
    return html.write(view(record))
