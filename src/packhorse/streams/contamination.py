"""The stage that leaves out a stream's rows that hold test items."""

from collections import Counter

import numpy as np

from packhorse.cleaning.contamination import Contaminants
from packhorse.sources.arrow_rows import table_of
from packhorse.sources.visit import Visit
from packhorse.streams.rows import StreamRows
from packhorse.streams.stages import Stage
from packhorse.util import checks


class Decontaminate(Stage):
    """The stage that keeps the rows in which none of some runs of words is found."""

    def __init__(self, sought: Contaminants) -> None:
        self._sought, self.name = sought, f"decontaminate({sought.key[:16]})"

    def __call__(self, rows: StreamRows, visit: Visit) -> StreamRows:
        every = np.arange(len(rows))
        columns = rows.read(every, None, visit)
        for name in self._sought.columns:
            checks.has_column(name, columns, "Name the one to compare with column=.")
        table = table_of({name: columns[name] for name in self._sought.columns}, None)
        found, _ = self._sought.find(rows, every, table)
        kept = rows.subset(np.delete(every, found))
        kept.left_out = Counter(contaminated_rows=len(found))
        return kept
