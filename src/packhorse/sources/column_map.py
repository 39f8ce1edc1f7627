"""The operator behind ``map(function, column=)``, whose function takes and returns one value."""

from typing import Any

from packhorse.errors import DataError, PipelineError
from packhorse.messages import listing, show
from packhorse.sources.base import Call, Source, as_columns
from packhorse.sources.columns import Fetched, values_of
from packhorse.sources.mapped import Mapped
from packhorse.sources.schema import Role
from packhorse.sources.torchvision_names import find_geometric
from packhorse.sources.visit import Visit
from packhorse.util import checks
from packhorse.util.arrays import Ints

_MOST_CHANNELS = 4


class ColumnMapped(Mapped):
    """The rows of ``inner`` after a function of one column. It may not move an image from its masks."""

    def __init__(self, inner: Source, call: Call) -> None:
        super().__init__(inner, call)
        assert call.column is not None
        self._column, schema = call.column, inner.schema
        checks.has_column(call.column, schema.names)
        role, tied = schema[call.column].role, []
        if role is Role.IMAGE:
            tied = schema.having(Role.MASK, Role.BOXES)
        elif role is Role.MASK and schema.having(Role.IMAGE):
            tied = schema.having(Role.IMAGE, Role.MASK, Role.BOXES)
        self._tied = [name for name in tied if name not in (call.column, *call.removed)]
        """The columns that must stay lined up with the one that is changed."""
        if self._tied and (name := find_geometric(call.function)):
            raise self._left_behind(f"{name} moves the pixels of {show(call.column)}")

    def apply(self, given: Fetched, rows: Ints, visit: Visit) -> tuple[Any, Any]:
        column, columns = self._column, as_columns(self, given, rows)
        checks.has_column(column, columns)
        values = values_of(column, columns[column]) if self._tied else []
        before = list(map(_sizes, values))  # First, as the function may change them in place.
        inputs, results = super().apply(given, rows, visit)

        def place(at: int) -> str:
            return self.provenance.place(int(rows[min(at, len(rows) - 1)]))

        if self._call.batched:
            made = self._as_column(column, results[column])
            results = {column: made}
        else:
            made = [each[column] for each in results]
            for at, value in enumerate(made):
                if value is None and inputs[at][column] is not None:
                    raise DataError(
                        f"{place(at)}: {self.stage} returned None. Return the new value of "
                        f"{show(column)}."
                    )
        for at, (sizes, value) in enumerate(zip(before, made, strict=False)):
            if sizes and sizes.isdisjoint(_sizes(value)):
                raise self._left_behind(
                    f"{place(at)}: {self.stage} changes the size of {show(column)}"
                )
        return inputs, results

    def _left_behind(self, cause: str) -> PipelineError:
        column = show(self._column)
        return PipelineError(
            f"{cause}, so {listing(self._tied)} would no longer line up with it. Use .random_crop(), "
            ".resize() or .center_crop(), which move them together. If the others are to stay as they "
            f"are, map the row, and return copies of them beside the new {column}."
        )


def _sizes(image: Any) -> set[tuple[int, ...]]:
    """Return the heights and widths that a value may have, as its channels may come first or last."""
    if hasattr(image, "getbands"):
        return {(image.height, image.width)}
    shape = tuple(getattr(image, "shape", ()))
    if len(shape) != 3 or shape[2] > _MOST_CHANNELS:
        return {shape[-2:]} if len(shape) > 1 else set()
    return {shape[:2], shape[1:]} if shape[0] <= _MOST_CHANNELS else {shape[:2]}
