"""The text form."""

from gpumagic._render.text import write
from gpumagic._render.view import Grid, Line, Section


def test_a_name_cannot_move_the_cursor_or_start_a_line():
    assert write([Section(lines=[Line("1 MiB", "a\x1b[2J\n\u202eb")])]) == r"  1 MiB  a\x1b[2J\n\u202eb"


def test_wide_characters_keep_their_column_and_a_long_name_juts_out():
    lines = [Line("1", name, "note") for name in ("実験", "abcde", "x" * 29)]
    assert write([Section(lines=lines)]).splitlines() == [
        "  1  実験   note",
        "  1  abcde  note",
        f"  1  {'x' * 29}  note",
    ]


def test_wide_characters_keep_the_columns_of_a_table():
    grid = Grid(("name", "size"), "`>", [("実験", "1"), ("a", "22")])
    assert write([Section(grid=grid)]).splitlines() == ["  name  size", "  実験     1", "  a       22"]
