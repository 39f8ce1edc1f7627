"""``ph.Standardizer``, which measures the means and deviations of columns and scales by them."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np

from packhorse.errors import DataError, PipelineError
from packhorse.fitted.base import Fitted, rows_to_fit
from packhorse.loader.view import View
from packhorse.messages import listing, show
from packhorse.passes.column_passes import place_in, read_columns
from packhorse.sources.base import Source
from packhorse.sources.steps import Derived
from packhorse.sources.table_steps import Scale, numbers_in
from packhorse.util import checks
from packhorse.util.arrays import Array


class _SavedStandardizer(msgspec.Struct):
    mean: dict[str, Any]
    std: dict[str, Any]


class Standardizer(Fitted):
    """Moves and scales columns to a mean of 0 and a standard deviation of 1.

    Make one with `fit` on the training split, and pass it to every split's `.apply()`.

    Args:
        mean: Each column's mean, by its name. It is also an attribute.
        std: Each column's standard deviation, likewise.

    Example:
        >>> import packhorse as ph
        >>> data = ph.from_dict({"x": [1.0, 3.0]})
        >>> data.apply(Standardizer.fit(data, "x"))["x"].tolist()
        [-1.0, 1.0]
    """

    format = "packhorse-standardizer"
    saved = _SavedStandardizer

    def __init__(self, mean: Mapping[str, Any], std: Mapping[str, Any]) -> None:
        try:
            self.mean = {name: np.array(value, np.float64) for name, value in mean.items()}
            self.std = {name: np.array(std[name], np.float64) for name in mean}
            sound = all(
                centre.shape == spread.shape
                and np.isfinite(centre + spread).all()
                and spread.min() > 0
                for centre, spread in zip(self.mean.values(), self.std.values(), strict=True)
            )
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            sound = False
        if not sound or not mean:
            raise PipelineError(
                "A Standardizer needs a finite mean, and a deviation above 0, for each column. "
                "Make one with Standardizer.fit(data, columns)."
            )

    @classmethod
    def fit(cls, data: View, columns: str | Iterable[str]) -> Self:
        """Measure the mean and the standard deviation (over N) of each number.

        Missing values are passed over. What never varies gets a deviation of 1, and so becomes 0.

        Args:
            data: The training split. One that is named like `val`, `dev` or `test` is refused.
            columns: Columns of numbers, or of vectors.
        """
        source = rows_to_fit(data, "Standardizer.fit()")
        moments = {name: _Moments(name) for name in checks.names("columns", columns)}
        for rows, found in read_columns(source, list(moments), "Measuring"):
            place = partial(place_in, source, rows)
            for name, column in found.items():
                moments[name].add(numbers_in(name, column, place).astype(np.float64), place)
        results = {name: each.result() for name, each in moments.items()}
        return cls({k: v[0] for k, v in results.items()}, {k: v[1] for k, v in results.items()})

    @property
    def columns(self) -> list[str]:
        """The columns that it was fitted on."""
        return list(self.mean)

    def inverse(self, column: str, values: Any) -> Any:
        """Turn standardized values back into a column's own units.

        Args:
            column: The column whose mean and deviation apply.
            values: The standardized values, such as a model's predictions.
        """
        checks.has_column(column, self.mean)
        convert = getattr(values, "new_tensor", np.asarray)
        return values * convert(self.std[column]) + convert(self.mean[column])

    def __repr__(self) -> str:
        return f"<Standardizer of {listing(self.mean, 10)}>"

    def _applied(self, source: Source) -> Source:
        return Derived(source, Scale((*self.mean,), (*self.mean.values(),), (*self.std.values(),)))

    def _fields(self) -> dict[str, Any]:
        return {
            key: {name: value.tolist() for name, value in values.items()}
            for key, values in (("mean", self.mean), ("std", self.std))
        }

    @classmethod
    def _from_fields(cls, fields: _SavedStandardizer) -> Self:
        return cls(fields.mean, fields.std)


class _Moments:
    """The running count, mean and spread of one column.

    Runs are merged by their means, since sums of squares lose a small spread far from zero.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._shape: tuple[int, ...] | None = None
        self._count: Any = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, values: Array, place: Any) -> None:
        self._shape = values.shape[1:] if self._shape is None else self._shape
        endless = np.isinf(values).reshape(len(values), -1).any(axis=1)
        if values.shape[1:] != self._shape or endless.any():
            raise DataError(
                f"{place(int(endless.argmax()))}, column {show(self._name)}: expected finite numbers, "
                "as many in every row. Mend or leave out the row."
            )
        count = np.count_nonzero(values == values, axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        total, gap = self._count + count, mean - self._mean
        share = count / np.maximum(total, 1)
        self._squares += np.nansum((values - mean) ** 2, axis=0) + gap**2 * self._count * share
        self._mean, self._count = self._mean + gap * share, total

    def result(self) -> tuple[Array, Array]:
        if not np.all(self._count):
            raise DataError(f"Column {show(self._name)} has only missing values. Leave it out.")
        std = np.sqrt(self._squares / self._count)
        return self._mean, np.where(std > 1e-13 * np.abs(self._mean), std, 1.0)
