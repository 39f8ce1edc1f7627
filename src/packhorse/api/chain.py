"""What every operator needs: a check of its place, and the next link of the chain."""

from dataclasses import replace
from types import FunctionType
from typing import Any, Self

from packhorse.api.splits import check_drawable
from packhorse.errors import PipelineError
from packhorse.fitted.base import Fitted
from packhorse.loader.view import Loadable
from packhorse.messages import count, listing, show
from packhorse.plan.batchers import Packer
from packhorse.plan.buckets import Bucketer
from packhorse.plan.groups import UniqueBatcher
from packhorse.plan.order import Shuffle
from packhorse.plan.per_class import PerClass
from packhorse.plan.sample import Sample
from packhorse.plan.whole_blocks import WholeBlocks
from packhorse.sources.base import Call
from packhorse.sources.code_names import code_outline, name_of
from packhorse.sources.column_map import ColumnMapped
from packhorse.sources.mapped import Mapped
from packhorse.sources.sampling import is_prompts
from packhorse.sources.schema import Role
from packhorse.sources.selected import Selected
from packhorse.sources.torchvision_names import takes_only_images
from packhorse.util import checks
from packhorse.util.arrays import Ints
from packhorse.util.wrong_arguments import explains_arguments

LONGEST = 2**31 - 1
"""Flash attention counts a batch's tokens in 32 bits."""


class Chain(Loadable):
    """The base of Dataset and Stream, which holds a pipeline that operators extend."""

    def __init_subclass__(cls) -> None:
        for name, member in vars(cls).copy().items():
            if isinstance(member, FunctionType) and not name.startswith("_"):
                setattr(cls, name, explains_arguments(member))

    def _with(self, **changes: Any) -> Self:
        """Return data of the same class with some fields of the pipeline changed."""
        return type(self)(replace(self._pipeline, **changes))

    def _keep(self, rows: Ints) -> Self:
        """Keep the given rows, which are numbered as they lie beneath the order."""
        source, order = self._pipeline.source, self._pipeline.order
        if isinstance(order, Sample):
            order = check_drawable(order.subset(rows))
        return self._with(source=Selected(source, rows), order=order)

    def _stage(self, function: object) -> str:
        """Check that a function is one, and return a name for it that no earlier map has."""
        if not callable(function):
            fitted = " What is fitted goes into .apply()." * isinstance(function, Fitted)
            raise PipelineError(f"Expected a function, found {show(function)}.{fitted}")
        name = name_of(function)
        uses = sum(name_of(call.function) == name for call in self._pipeline.source.info.calls)
        return f"{name} ({uses + 1})" if uses else name

    def _mapped(
        self,
        function: Any,
        batched: bool,
        random: bool,
        remove_columns: Any,
        version: Any,
        adds: Any,
        column: Any,
    ) -> Mapped:
        """Check the arguments of ``map``, and return the rows after it."""
        self._check_place("map(function)", after_windows=True)
        removed = () if remove_columns is None else checks.names("remove_columns", remove_columns)
        key = None if version is None else f"{version}:{code_outline(function)}"
        stage = self._stage(function)
        if not callable(adds):
            adds = checks.whole("adds", adds, least=-LONGEST, most=LONGEST)
        source = self._pipeline.source
        call = Call(function, stage, bool(batched), bool(random), tuple(removed), key, adds)
        if column is not None:
            return ColumnMapped(source, replace(call, column=checks.names("column", [column])[0]))
        if takes_only_images(function) and source.schema.names:
            name = next(iter(source.schema.having(Role.IMAGE)), "image")
            raise PipelineError(
                f"{stage} is of torchvision's first transforms, which take an image, and a row is a "
                f"dict. Write .map(transform, column={show(name)})."
            )
        return Mapped(source, call)

    def _contents(self) -> object:
        """Return what stands for the data in the cache key of a user's function that refers to it."""
        pipeline = self._pipeline
        maps = [
            (c.function, c.batched, c.random, c.removed, *filter(None, [c.column]))
            for c in pipeline.source.info.calls
        ]
        ids = self.vocab_size, self.eos_id, self.pad_id
        return maps, ids, pipeline.batcher.describe(), pipeline.size, pipeline.drop_last

    def _describe_stages(self) -> list[str]:
        """Describe the maps, the order, the shape and the batches, for a ``repr``."""
        pipeline = self._pipeline
        facts = [f"mapped by {call.stage}" for call in pipeline.source.info.calls]
        if pipeline.order.shuffled:
            verb = "sampled" if isinstance(pipeline.order, Sample) else "shuffled"
            facts.append(f"{verb} with seed {pipeline.order.seed}")
        if isinstance(pipeline.batcher, Packer):
            facts.append(f"packed into {pipeline.batcher.length:,} tokens")
        facts += [f"each row {pipeline.copies:,} times"] * (pipeline.copies > 1)
        if isinstance(pipeline.batcher, UniqueBatcher):
            columns = listing(pipeline.batcher.columns)
            facts.append(f"in batches of {pipeline.rows_in_batch:,}, with {columns} unique")
        elif isinstance(pipeline.batcher, Bucketer):
            size, cells = pipeline.rows_in_batch, pipeline.batcher.max_tokens
            facts.append(f"in buckets of {size:,}" if size else f"in buckets of {cells:,} tokens")
        elif isinstance(pipeline.batcher, WholeBlocks):
            facts.append(f"in batches of {pipeline.batcher.size:,}, by whole scans")
        elif pipeline.size is not None:
            facts.append(f"in batches of {pipeline.rows_in_batch:,}")
        return facts

    def _check_unshuffled(self) -> None:
        """Refuse a second shuffle, unless a subset was taken after the first."""
        order = self._pipeline.order
        if order.shuffled and not (isinstance(order, Shuffle) and order.prearranged):
            raise PipelineError("The data is shuffled already. Keep one .shuffle(seed).")

    def _check_keeps_classes(self, what: str) -> None:
        """Refuse what would break up the batches of ``.sample(per_class=)``."""
        if isinstance(order := self._pipeline.order, PerClass):
            raise PipelineError(
                f"{what} would break up the batches of {order.classes:,} classes with "
                f"{count(order.each, 'row')} each. Follow .sample(per_class=) with "
                f".batch({order.batch_size}) alone. Its size= makes the epoch longer."
            )

    def _check_not_causal(self, name: str) -> None:
        """Refuse to lay out the rows of a masked language model as those of a causal one."""
        pipeline = self._pipeline
        masked = name in ("pack", "windows") and pipeline.source.info.about.never_masked
        if masked or (name == "mask_tokens" and pipeline.isolated):
            raise PipelineError(
                "Packs and windows are labelled for a model that predicts the next token, which a "
                "masked language model does not. Write data.mask_tokens(tokenizer).bucket(size), or "
                "for rows of one length data.windows(length).mask_tokens(tokenizer).batch(size)."
            )

    def _check_not_isolated(self, call: str) -> None:
        """Refuse an operator that would make rows of its own from isolated windows."""
        if self._pipeline.isolated and not self._pipeline.packed:
            raise PipelineError(
                f".{call.partition('(')[0]}() can't follow isolated windows, whose batches are made "
                f"from the documents. Write data.{call}.windows(length, isolate=True), or change "
                "the batch in your loop."
            )

    def _check_place(
        self, call: str, *, after_windows: bool = False, after_sample: bool = True
    ) -> None:
        """Refuse an operator that stands after a later stage, and show the sequence that works."""
        pipeline = self._pipeline
        if call.startswith(("pack(", "windows(")) and is_prompts(pipeline.source):
            raise PipelineError(
                f"A model answers each prompt at the end of its own row, so .{call} can't follow "
                "generation=True. Use .batch(size) or .bucket(size)."
            )
        self._check_not_causal(call.partition("(")[0])
        if call.startswith(("pack(", "repeat(", "repeat_each(")):
            self._check_keeps_classes(f".{call}")
        if call.startswith("map("):
            self._check_not_isolated(call)
        later = [] if after_windows or pipeline.windows is None else ["windows(length)"]
        later += ["sample(...)"] * (isinstance(pipeline.order, Sample) and not after_sample)
        later += ["repeat_each(n)"] * (pipeline.copies > 1)
        later += ["pack(length)"] * pipeline.packed + ["batch(size)"] * (pipeline.size is not None)
        if not later:
            return
        name, first = call.partition("(")[0], later[0].partition("(")[0]
        if {name, first} <= {"windows", "pack", "repeat_each"}:
            raise PipelineError(
                f".{name}() can't follow .{first}(): a pipeline has one shape. Keep one of them."
            )
        steps = " For a number of steps, use loader.take(steps)." if name == "take" else ""
        if first == "sample" and name in ("split", "folds"):
            steps = " Otherwise one row would be drawn into both parts."
        raise PipelineError(
            f".{name}() can't follow .{first}(): a pipeline is rows, order, shape, batches. "
            f"Write data.{'.'.join([call, *later])}.{steps}"
        )
