"""``ph.Dataset`` and ``ph.Stream``, which share this file because each can be turned into the other.

Most of their operators come from the base classes, which have a file each.
"""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from packhorse.api import arguments, chat_options, endings
from packhorse.api.batches import BatchOperators
from packhorse.api.cleaning import CleaningOperators
from packhorse.api.export import (
    FILE_FORMATS,
    ExportOperators,
    format_to_save,
    save_flow,
    save_source,
)
from packhorse.api.images import ImageOperators
from packhorse.api.joining import JoinOperators
from packhorse.api.orders import OrderOperators
from packhorse.api.speech import SpeechOperators
from packhorse.api.stream import StreamOperators
from packhorse.api.volume_operators import VolumeOperators, with_shapes
from packhorse.errors import PipelineError
from packhorse.fitted.classes import Classes
from packhorse.fitted.tags import unfitted_tags
from packhorse.loader.rank_sync import wait_for_ranks
from packhorse.messages import byte_size, count, listing, printable
from packhorse.passes import row_passes
from packhorse.passes.job import check_not_random
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import WINDOW
from packhorse.plan.order import Shuffle
from packhorse.plan.sample import Sample
from packhorse.sources.documents import check_documents
from packhorse.sources.sampling import is_samples
from packhorse.sources.sequences import all_lengths, contiguous_tokens, has_lengths
from packhorse.sources.windows import Windows
from packhorse.streams import build
from packhorse.streams.base import Flow
from packhorse.streams.shards import DatasetShards
from packhorse.text.tokenization import Tokenization, TokenizeOptions
from packhorse.util import checks
from packhorse.workers.runner import Workers


class Dataset(
    JoinOperators,
    CleaningOperators,
    SpeechOperators,
    ImageOperators,
    ExportOperators,
    OrderOperators,
    VolumeOperators,
    BatchOperators,
):
    """Rows that can be read in any order. It never changes: each operator gives a new one.

    A pipeline is rows, order, shape, batches, in that sequence:

    >>> import packhorse as ph
    >>> docs = ph.from_tokens([[1, 2, 3], [4, 5], [6]])
    >>> len(docs.shuffle(seed=0).pack(3).batch(2))
    1
    """

    @property
    def num_tokens(self) -> int:
        """How many token ids the rows hold. Rows that your own code makes are made, to count them."""
        source = self._pipeline.source
        if (runs := contiguous_tokens(source)) is not None:
            return int(runs.offsets[-1] - runs.offsets[0])
        if source.info.user_code and not has_lengths(source):
            return int(row_passes.measure_lengths(source).sum())
        return sum(int(lengths.sum()) for _, lengths in all_lengths(source))

    def map(
        self,
        function: Callable[..., Any],
        *,
        column: str | None = None,
        batched: bool = False,
        random: bool = False,
        adds: int | Callable[[Any], Any] = 0,
        remove_columns: str | Iterable[str] | None = None,
        version: str | int | None = None,
        shapes: Any = None,
    ) -> Self:
        """Run a function on each row whenever it is read. A dict that it returns updates the row.

        With ``column``, it takes that column's value and returns the new one. It must leave the pixels
        of an image in their places if the row has masks or boxes.

        With ``batched``, it takes and returns a dict of columns. With ``random``, it also takes a NumPy
        generator that belongs to this visit of the row. What ``cache`` and ``tokenize`` make of its
        output is kept between runs only under a ``version``.

        Batches are planned by lengths before a map runs, so one that changes a document's length says
        how many tokens it ``adds``: a number, or a function that gives them for an array of lengths.

        A map that changes the shape of scans declares their ``shapes``: one for all, one for each, or
        "measure" to have it run on each now.

        >>> import packhorse as ph
        >>> ph.from_dict({"x": [1, 2]}).map(lambda row: {"y": 10 * row["x"]})[1]
        {'x': 2, 'y': 20}
        """
        source = self._mapped(function, batched, random, remove_columns, version, adds, column)
        return self._with(source=source if shapes is None else with_shapes(source, shapes))

    def cache(
        self,
        *,
        workers: Workers = "auto",
        images: Literal["jpeg"] | None = None,
        quality: int | None = None,
    ) -> Self:
        """Run what is above once, in parallel where that is faster, and keep the rows in the cache.

        Images are kept as raw pixels. With ``images="jpeg"``, RGB and grey ones are kept as JPEG of a
        ``quality`` (90) instead, which is for data beyond memory. Masks always stay lossless.

        Whole scans are kept in the narrowest type that holds them. Slices and patches are then copied
        straight from the cache, so they get a full shuffle and can be sampled.
        """
        from packhorse.passes.scan_passes import cache_scans
        from packhorse.sources.stored import cache

        self._check_place("cache()")
        source, jpeg = self._pipeline.source, self._jpeg_encoder(images, quality)
        with wait_for_ranks():
            kept = cache_scans(source, workers)
            if kept is None:
                kept = cache(row_passes.evaluate_on_workers(source, "cache", workers, jpeg))
        if isinstance(self._pipeline.order, Sample) and len(kept) != len(source):
            raise PipelineError(
                "A map has changed the number of rows, which .sample() has weighed already. "
                "Write data.map(function).cache().sample(...)."
            )
        return self._with(source=kept)

    def tokenize(
        self,
        tokenizer: Any,
        *,
        column: str | Sequence[str] = "text",
        into: str = "input_ids",
        max_length: int | None = None,
        truncation: Literal["longest_first", "only_first", "only_second"] = "longest_first",
        target: str | None = None,
        max_target_length: int | None = None,
        word_labels: str | None = None,
        classes: Iterable[Any] | None = None,
        eos: bool | int | str | None = True,
        special_tokens: bool | None = None,
        version: str | int | None = None,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> Self:
        """Replace a column of text with ``input_ids``. The work is done now, and only once.

        ``tokenizer`` is a Hub name, a file or folder, a tokenizer object, a ``ph.Vocab``, anything
        with ``encode``, or ``"bytes"``. Each document ends with the tokenizer's end token, unless
        ``eos`` names another or is False. The ids from an ``encode`` of your own are kept between
        runs only under a ``version``. They go into the cache, or into the folder ``out``.

        ``special_tokens`` says whether a text that spells one means it. Text that does so often is
        refused until you say.

        ``into`` names the new column. Two names as ``column`` are encoded as a pair. Rows are cut to
        ``max_length`` as the tokenizer cuts them, and a pair by the rule ``truncation``. The text of
        the column ``target`` becomes ``labels``, of at most ``max_target_length``, or else
        ``max_length``. With ``word_labels``, the column holds lists of words, and their tags become
        ``labels`` on each word's first token. ``classes`` lists the tags in the order of their ids.

        >>> import packhorse as ph
        >>> ph.from_dict({"text": ["hi"]}).tokenize("bytes")[0]
        {'input_ids': array([104, 105, 256])}
        """
        from packhorse.text.tokenize import tokenize

        self._check_place("tokenize(tokenizer)")
        options = TokenizeOptions.of(
            column,
            into=into,
            max_length=max_length,
            truncation=truncation,
            target=target,
            max_target_length=max_target_length,
            word_labels=word_labels,
            classes=() if classes is None else tuple(Classes(classes)),
        )
        pipeline = self._pipeline
        source = row_passes.evaluate_on_workers(pipeline.source, "tokenize", "auto")
        if word_labels is not None and classes is None:
            split = pipeline.split is not None
            tags = unfitted_tags(pipeline.source, pipeline.whole, word_labels, split)
            options = replace(options, classes=tuple(tags))
        encoder = arguments.encoder_for(tokenizer, version)
        folder = None if out is None else checks.folder("out", out)
        work = Tokenization(encoder, options, eos, special_tokens)
        with wait_for_ranks():
            made = tokenize(source, work, folder, overwrite)
        return self._with(source=made)

    def chat(self, model: Any, **options: Any) -> Self:
        """Replace records of chats with ``input_ids`` and ``labels``. The work is done now, and once.

        ``model`` is a Hub name, a folder, or a tokenizer or processor of Transformers. The ids are
        those of its chat template, and the labels those of the assistant's turns. With a processor,
        rows also get ``images`` and ``image_spans``.

        ``learn`` is "assistant", "last" or "all". ``fields`` and ``roles`` map other names of columns
        and of roles. ``system`` is a prompt for chats that have none. ``template`` replaces the
        model's, and gets ``template_options``. With ``special_tokens``, a text may spell those. With
        ``parse_arguments``, tool calls' arguments are read as JSON. ``image_tag`` stands for an image
        in a text, and relative paths begin at ``root``. For a model of your own, each image is resized
        to ``image_size`` and takes ``image_tokens`` of ``image_token``. ``on_error="skip"`` leaves out
        and counts the rows that have a fault. With ``drop_weights``, any weight above 0 counts as 1.
        ``nulls`` is "drop" or "keep", for those in a table's tools and arguments.

        With ``generation``, the rows are prompts for a model to answer. They have no ``labels``, keep
        their messages in ``prompt`` and any answers in their own columns, and are padded on the left.
        With ``weights``, a column of that name has each token's weight. ``template="plain"`` is for a
        base model: the prompt, the completion and the end token.
        """
        from packhorse.chat.stored import store_chats

        self._check_place("chat(model)", after_sample=False)
        source = self._pipeline.source
        check_not_random(source, "chat")
        encoder = chat_options.encoder_of(model, **options)
        with wait_for_ranks():
            return self._with(
                source=store_chats(source, partial(row_passes.read_for_chats, source), encoder)
            )

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: Literal["store", "megatron", "parquet", "jsonl", "csv", "tsv"] | None = None,
        overwrite: bool = False,
        images: Literal["jpeg"] | None = None,
        quality: int | None = None,
    ) -> Self:
        """Write the rows, as iterating gives them, to a file or a store that ``ph.read(path)`` opens.

        A path that ends in .parquet, .jsonl, .csv or .tsv is a file of that format, and any other is a
        store, unless ``format`` says otherwise. One that holds just these rows is left as it is.
        Returns the saved data. ``images`` and ``quality`` are as for ``cache``.

        With ``format="megatron"``, the token ids alone go into ``path.bin`` and ``path.idx``.
        """
        from packhorse.sources.stored import save

        self._check_place("save(path)")
        chosen = format_to_save(path, format, "megatron")
        jpeg = self._jpeg_encoder(images, quality, chosen)
        source = row_passes.evaluate_on_workers(self._as_shown(), "save", "auto", jpeg)
        if chosen in FILE_FORMATS:
            file = save_source(source, path, chosen, overwrite)
            return type(self)(Pipeline(file, split=self._pipeline.split))
        if chosen == "megatron":
            from packhorse.formats.foreign.megatron import open_prefix
            from packhorse.formats.foreign.megatron_write import write_megatron

            write_megatron(source, prefix := checks.folder("path", path), overwrite=overwrite)
            return type(self)(Pipeline(open_prefix(prefix), split=self._pipeline.split))
        saved = save(source, checks.folder("path", path), overwrite)
        return type(self)(Pipeline(saved, split=self._pipeline.split))

    def stream(self, shards: int = 1) -> "Stream":
        """The rows as a Stream of so many equal shards."""
        self._check_place("stream(shards)")
        if self._pipeline.order.shuffled:
            raise PipelineError(
                "A stream has an order of its own. Write data.stream().shuffle(seed)."
            )
        shards = checks.whole("shards", shards, most=max(1, len(self)))
        return Stream._of(DatasetShards(self._pipeline.source, shards))

    def repeat(self, times: int | None = None) -> "Stream":
        """So many passes over the rows in each epoch, or no end of them, each in a new order."""
        self._check_place("repeat(times)", after_windows=True)
        return Stream._of(self._pipeline).repeat(times)

    def windows(
        self,
        length: int,
        *,
        stride: int | None = None,
        tail: Literal["drop", "pad"] = "drop",
        labels: bool | None = None,
        within_documents: bool = False,
        isolate: bool = False,
        layout: Literal["rows", "flat"] | None = None,
        lengths: Iterable[int] | None = None,
    ) -> Self:
        """Cut the documents, joined end to end, into rows of ``length`` tokens, ``stride`` apart.

        A row has ``input_ids`` and ``targets``, which are moved on by one; with ``labels=True`` it
        has unshifted ``labels`` instead, for Transformers. With ``isolate``, it has the keys of a
        pack, so that its documents can't attend to each other, and ``layout`` is as for ``pack``.

        >>> import packhorse as ph
        >>> ph.from_tokens([10, 11, 12, 13, 14]).windows(2)[1]
        {'input_ids': array([12, 13]), 'targets': array([13, 14])}
        """
        self._check_place("windows(length)", after_sample=False)
        shape = arguments.shape_of(length, stride, tail, labels, within_documents, isolate, layout)
        source, order = self._pipeline.source, self._pipeline.order
        if source.blocks.bounds is not None and not has_lengths(source.provenance.root):
            raise arguments.in_place_error("windows")
        source = row_passes.with_lengths(source, lengths)
        check_documents(source)
        if source.info.random or row_passes.has_random_tokens(source):
            raise PipelineError(
                "A random map before .windows() draws anew for each window, so one that moves a "
                "document's tokens would lose some and repeat others. Put the map after .windows(), "
                "or for one draw a document write data.stream().map(function).windows(length)."
            )
        if isinstance(order, Shuffle):
            order = replace(order, prearranged=False)
        return self._with(source=Windows(source, shape), order=order, windows=shape)

    def pack(
        self,
        length: int,
        *,
        method: Literal["ffd", "greedy", "balanced"] | None = None,
        overflow: Literal["split", "truncate", "drop", "error"] | None = None,
        window: int = WINDOW,
        layout: Literal["rows", "flat"] | None = None,
        lengths: Iterable[int] | None = None,
        max_images: int | None = None,
        images: Iterable[int] | None = None,
        dummy_image: bool = False,
        keep: str | Iterable[str] = (),
        align: int | None = None,
    ) -> Self:
        """Fill rows of ``length`` tokens with documents or chats that can't attend to each other.

        ``overflow`` says what becomes of a longer one: by default a document is split, and a chat is
        dropped. ``window`` rows are packed at a time. ``layout="flat"`` puts a batch's packs into a
        single row, with no padding. ``max_images`` is a second budget for each pack; see
        ``ph.pack_lengths`` for the methods, and ``batch`` for ``dummy_image``. Rows that your own code
        makes are measured first, unless you give their ``lengths``, and their numbers of ``images``.

        ``keep`` names columns for the packs to carry. One with a value for each token is laid out as
        the tokens are. One with a value for each row gets an entry for each number in ``seq_idx``.

        ``align`` pads each document to a multiple of so many tokens, as ``batch.shard`` needs.

        >>> import packhorse as ph
        >>> ph.from_tokens([[1, 2], [3, 4, 5]]).pack(6)[0]["position_ids"]
        array([0, 1, 2, 0, 1, 0])
        """
        self._check_place("pack(length)")
        packer = arguments.packer_of(length, method, overflow, window, layout, max_images, align)
        source = self._pipeline.source
        if is_samples(source) or max_images is not None or images is not None or dummy_image:
            source = row_passes.with_lengths_and_images(source, lengths, images)
            pipeline = replace(self._pipeline, source=source)
            return type(self)(
                endings.pack_samples(pipeline, packer, overflow, layout, dummy_image, keep)
            )
        pipeline = replace(self._pipeline, source=row_passes.with_lengths(source, lengths))
        return type(self)(endings.pack_documents(pipeline, packer, layout, keep))

    def _contents(self) -> object:
        source = self._pipeline.source
        # A map without a version has no identity. Its function is among the other contents.
        rows = source.cache_key or source.provenance.root.cache_key
        return rows, self._pipeline.description, super()._contents()

    def _describe_unread(self) -> str | None:
        """Describe the files, if they are large and are still to be converted."""
        root = self._pipeline.source.provenance.root
        if not root.is_pending:
            return None
        size = byte_size(sum(file.size for file in root.files))
        return f"{count(len(root.files), 'file')} of {size}, not read yet"

    def _repr_html_(self) -> str | None:
        from packhorse.api.notebook import data_html

        return data_html(self)

    def __repr__(self) -> str:
        pipeline = self._pipeline
        if unread := self._describe_unread():  # Counting their rows would convert them.
            return f"<Dataset: {'; '.join([unread, *self._describe_stages()])}>"
        facts = [count(len(pipeline.source), "row" if pipeline.windows is None else "window")]
        if not pipeline.source.info.user_code:  # Its columns are known only by running it.
            facts.append(f"columns {listing(pipeline.source.schema.names)}")
        return f"<Dataset: {'; '.join([*facts, *self._describe_stages()])}>"


class Stream(SpeechOperators, StreamOperators):
    """Rows that are read in order, a window at a time. All its operators are lazy.

    They take the arguments that a Dataset's do.

    >>> import packhorse as ph
    >>> rows = ph.from_generator(lambda: ({"x": x} for x in range(9)))
    >>> [row["x"] for row in rows.filter(lambda row: row["x"] % 2).take(3)]
    [1, 3, 5]
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """Become torch's IterableDataset when ``isinstance`` asks, so as never to import torch."""
        if (data := sys.modules.get("torch.utils.data")) and hasattr(data, "IterableDataset"):
            data.IterableDataset.register(Stream)
        return type(self)

    def cache(
        self,
        *,
        workers: Workers = "auto",
        images: Literal["jpeg"] | None = None,
        quality: int | None = None,
    ) -> Dataset:
        """Read the stream once, into a Dataset that lasts as long as it is in use."""
        from packhorse.loader.streams.storing import store_stream

        flow = self._whole_flow("cache()")
        if "random crop" in build.random_steps(flow):
            raise PipelineError(
                "The random crop is random, so .cache() would fix one draw for every epoch. Put it "
                "after .cache(). To keep one draw on purpose, use .save(path)."
            )
        jpeg = self._jpeg_encoder(images, quality)
        return Dataset(Pipeline(store_stream(flow, None, False, workers, jpeg)))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: Literal["store", "parquet", "jsonl", "csv", "tsv"] | None = None,
        overwrite: bool = False,
        images: Literal["jpeg"] | None = None,
        quality: int | None = None,
    ) -> Dataset:
        """Read the stream once, into a file or a store that ``ph.read(path)`` opens."""
        from packhorse.loader.streams.storing import store_stream

        chosen, flow = format_to_save(path, format), self._whole_flow("save(path)")
        jpeg = self._jpeg_encoder(images, quality, chosen)
        if chosen in FILE_FORMATS:
            return Dataset(Pipeline(save_flow(flow, path, chosen, overwrite)))
        return Dataset(
            Pipeline(store_stream(flow, checks.folder("path", path), overwrite, "auto", jpeg))
        )

    def _whole_flow(self, call: str) -> Flow:
        """Return the flow of the rows with every operator applied, for a call that reads them all."""
        self._check_place(call)
        if self._flow.endless:
            raise PipelineError(f"The stream has no end. Write stream.take(n).{call}.")
        return build.ordered_flow(build.stage_maps(self._pipeline))

    def _repr_html_(self) -> str | None:
        from packhorse.api.notebook import data_html

        return data_html(self)

    def __repr__(self) -> str:
        pipeline = self._pipeline
        facts = [printable(pipeline.source.info.label), count(self.num_shards, "shard")]
        return f"<Stream: {'; '.join([*facts, *self._describe_stages()])}>"
