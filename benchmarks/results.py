"""What a suite measured, and its JSON form. Needs no MPI, so results can be read anywhere."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

NATIVE = "native"
OURS = "osc_rdma"
MICROSECONDS = "µs"


@dataclass(frozen=True)
class Case:
    """One line of a table. The cases of a group share a panel: a curve over `x` if they have one, or else bars."""

    group: str
    name: str
    x: float | None = None
    axis: str = ""
    nbytes: int = 0  # moved by one operation, where a bandwidth is of interest
    unit: str = MICROSECONDS

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}"


@dataclass
class Row:
    """The costs of one case by window, lower being better, and the reason for any that is missing."""

    case: Case
    costs: dict[str, float] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        """How many times faster osc_rdma is; below 1 for a loss."""
        if self.case.unit == MICROSECONDS and self.costs.get(NATIVE) and self.costs.get(OURS):
            return self.costs[NATIVE] / self.costs[OURS]
        return None

    def bandwidth(self, window: str) -> float:
        """In GB/s."""
        return self.case.nbytes / self.costs[window] / 1e3


@dataclass
class Report:
    suite: str
    quick: bool
    machine: dict[str, Any]
    rows: list[Row]

    @property
    def caption(self) -> str:
        return "{mpi}, {ranks} ranks on {hosts} host(s), {processor}".format_map(self.machine)

    def groups(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.case.group, []).append(row)
        return groups

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Report":
        fields = json.loads(path.read_text())
        rows = [Row(Case(**row.pop("case")), **row) for row in fields.pop("rows")]
        return cls(rows=rows, **fields)


def size_name(nbytes: int) -> str:
    for unit, size in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:g} {unit}"
    return f"{nbytes} B"
