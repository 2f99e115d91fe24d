"""One line of progress for each group of cases, with a dot for each case.

It only appends, because `mpiexec` puts a pipe between a rank and the terminal.
"""

import sys

from .results import Case


class Progress:
    def __init__(self, suite: str, visible: bool) -> None:
        self._suite = suite
        self._visible = visible
        self._group: str | None = None

    def begin(self, case: Case) -> None:
        if case.group != self._group:
            self.finish()
            self._group = case.group
            self._write(f"{self._suite}: {case.group} ")
        self._write(".")

    def finish(self) -> None:
        if self._group is not None:
            self._write("\n")
        self._group = None

    def _write(self, text: str) -> None:
        if self._visible:
            print(text, end="", file=sys.stderr, flush=True)
