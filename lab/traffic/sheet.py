"""A CSV as a spreadsheet saves it: perhaps under a title, with any common delimiter."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from typing import NamedTuple

from kvgate.lab.traffic.arrival import TrafficError
from kvgate.lab.traffic.lines import MAX_LINE_CHARS, Line

DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20


class Row(NamedTuple):
    line: int
    cells: list[str]


class Sheet:
    """`score` rates the names that a line and a delimiter give, and the best is the header. Raises TrafficError."""

    def __init__(self, lines: Iterator[Line], file: str, score: Callable[[Sequence[str]], int]) -> None:
        self._file = file
        head = list(islice(lines, _MAX_TITLE_LINES + 1))
        if not head:
            raise TrafficError(f"{file}:1: the file is empty")
        header, self.delimiter = max(product(head, DELIMITERS), key=lambda each: score(each[0].text.split(each[1])))
        above = head.index(header)
        self.title = head[:above]
        self._rows = self._read(chain(head[above:], lines), header.number)
        self.header = next(self._rows)

    def rows(self) -> Iterator[Row]:
        """Without blank ones, or the repeated header of files that were joined end to end."""
        return (row for row in self._rows if any(row.cells) and row.cells != self.header.cells)

    def _read(self, lines: Iterator[Line], first: int) -> Iterator[Row]:
        number, row_chars = first, 0

        def texts() -> Iterator[str]:
            nonlocal row_chars
            for line in lines:  # quotes let one row run over any number of them
                if (row_chars := row_chars + len(line.text)) > MAX_LINE_CHARS:
                    raise csv.Error(f"the row is longer than {MAX_LINE_CHARS} characters")
                yield line.text

        reader = csv.reader(texts(), delimiter=self.delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                yield Row(number, [cell.strip(" \t\u00a0\u202f") for cell in cells])
                number, row_chars = first + reader.line_num, 0
        except csv.Error as error:
            raise TrafficError(f"{self._file}:{number}: not valid CSV: {error}") from None
