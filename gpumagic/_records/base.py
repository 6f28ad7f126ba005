"""What every result can do: become a dict, text or HTML."""

from dataclasses import asdict, dataclass
from typing import Any

SCHEMA_VERSION = 1


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, str) else value


def plain_data(record: Any) -> dict[str, Any]:
    """Turns a record into a dict, with lists for tuples, and plain strings for kinds and messages."""
    return asdict(record, dict_factory=lambda fields: {name: _plain(value) for name, value in fields})


@dataclass(frozen=True, repr=False)
class Result:
    """A record that is shown to the user."""

    def to_dict(self) -> dict[str, Any]:
        """Gives the record as plain data that survives a round trip through JSON."""
        return {"schema_version": SCHEMA_VERSION, **plain_data(self)}

    def to_text(self) -> str:
        from gpumagic._render import to_text

        return to_text(self)

    def to_html(self) -> str:
        from gpumagic._render import to_html

        return to_html(self)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()
