"""Lays out rows of text as a table, for a terminal or for Markdown. The first row holds the headings."""

from collections.abc import Container, Sequence

Rows = Sequence[Sequence[str]]


def text_table(rows: Rows, *, right_aligned: Container[int]) -> str:
    """Pad each column to its widest cell. `right_aligned` holds the indexes of the columns of numbers."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cells.append(cell.rjust(width) if column in right_aligned else cell.ljust(width))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def markdown_table(rows: Rows) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    rule = "|" + "---|" * len(rows[0])
    return "\n".join([heading, rule, *body])
