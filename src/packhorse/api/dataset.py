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
from packhorse.sources.block_source import redrawn_at_each_visit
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
        """Run a function on each row, whenever the row is read.

        A dict that the function returns updates the row, and anything else replaces it. The
        function gets its own copy of the row, images included, so it may change that in place. It
        must keep the number of rows, unless `cache` follows.

        Args:
            function: Takes a row, and returns what changes.
            column: The function takes only this column's value, and returns the new one. If the row
                has masks or boxes, it must leave an image's pixels in their places.
            batched: The function takes and returns a dict of columns. With `column`, it takes the
                values of many rows and returns as many.
            random: The function also takes a NumPy generator, which depends on the seed, the epoch
                and this draw of the row. A batched map gets one generator for the batch.
            adds: How many tokens the map adds to each document, since `pack`, `windows` and
                `bucket` plan by lengths before it runs. It is a number, which may be negative, or a
                function from an array of lengths to the amounts.
            remove_columns: Columns to leave out of the result.
            version: A name for this version of the function. Only with one do `cache`, `tokenize`,
                `chat` and `save` keep their result between runs.
            shapes: The shapes of the scans that it returns, if it changes them. It has the forms of
                `ph.volumes(shapes=)`, or is `"measure"` to run the map on each scan now.

        Example:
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
        """Run the pipeline so far once, and keep its rows in the cache on disk.

        After code of your own, the result is kept between runs only if every map has a `version`
        and any `from_dataset` a `fingerprint`. It is refused after random code, since it would fix
        one draw for every epoch. A batched map before it gets 1,024 rows at a time, and may change
        their number.

        A column must hold JSON values, bytes, dates, images, or arrays of one type. Tensors come
        back as arrays, and tuples as lists. Whole scans are kept in the narrowest type that holds
        them.

        For images, it first says how much room it will take, and is refused if the disk has less.
        It judges by up to 32 rows from all over the data, or after a map by the first rows. A
        stream has no length, and so gets no estimate.

        Args:
            workers: How many workers make the rows. `"auto"` starts them where they are faster.
            images: `"jpeg"` keeps RGB and grey images as JPEG, with colour at half the resolution,
                instead of as raw pixels. Masks, columns with "mask" in their name, RGBA and
                `mode="F"` stay lossless. Images that a store holds as JPEG already are copied as
                they are.
            quality: The quality of the JPEG, up to 100. The default is 90.

        Example:
            >>> import packhorse as ph
            >>> data = ph.from_dict({"x": [1, 2]}).map(lambda row: {"x": -row["x"]})
            >>> data.cache()["x"].tolist()
            [-1, -2]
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
        """Replace a column of text with `input_ids`, and keep the other columns.

        The work is done now, with a progress bar if it takes long, and the result is kept in the
        cache. The ids are the tokenizer's own, with the special tokens that it adds.

        `counts` then has `empty_documents` and `null_documents`; `truncated_rows` and
        `dropped_tokens`; for targets, `truncated_targets` and `dropped_target_tokens`; and for
        tags, `truncated_tags`. It counts the documents that spell a special token as
        `special_token_text` and `end_token_text`, and the spellings as `special_token_spellings`.

        Args:
            tokenizer: A Hub name, a folder, a `tokenizer.json`, a tokenizer object, a `ph.Vocab` or
                its file, anything with `encode(text)`, or `"bytes"`.
            column: The column of text. Two names are encoded as a pair.
            into: The name of the new column. A column that exists is never overwritten.
            max_length: The most tokens in a row, with its special tokens. Rows are cut as the
                tokenizer cuts them: on its `truncation_side`, and without losing the special tokens
                that it adds. An end token that only Packhorse has added goes with the end of the
                text.
            truncation: Which text of a pair is cut.
            target: A column of text for the model to write, which becomes `labels`.
            max_target_length: The most tokens in the target. The default is `max_length`.
            word_labels: A column with a tag for each word, where `column` holds lists of words. The
                tags become `labels` on each word's first token.
            classes: The names of the tags, in the order of their ids. By default they are sorted.
            eos: The token that ends each document, as a spelling or an id. True is the tokenizer's
                own, and False adds none.
            special_tokens: Whether a text that spells a special token means that token. If you
                don't say, it is ordinary text, but data that often spells one is refused.
            version: A name for this version of an `encode` of your own. Without it, the ids of such
                a tokenizer are not kept between runs.
            out: A folder for the result, in place of the cache.
            overwrite: Replace another store in `out`.

        Example:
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
        """Replace records of chats with `input_ids` and `labels`, which are int64 arrays.

        The work is done now, and the result is kept in the cache. The ids are those of
        `apply_chat_template`. The labels are -100 on all but the assistant's turns and their
        end-of-turn tokens. With a processor, rows also get `images` and `image_spans`. It needs
        Transformers.

        `counts` then has `nothing_to_learn` and `skipped_rows`.

        Args:
            model: A Hub name, a folder, or a fast tokenizer or a processor of Transformers.
            **options: Any of the following.

        Keyword Args:
            learn (str): `"assistant"` (the default), `"last"` for the last answer only, or `"all"`.
            generation (bool): Make prompts for a model to answer. They have no `labels`, keep their
                messages in `prompt` and any answers in their own columns, and are padded on the
                left.
            fields (dict): Your names for columns, as in `{"prompt": "q", "completion": "a"}`. None
                does without one. The keys are `messages`, `prompt`, `input`, `completion`,
                `chosen`, `rejected`, `system`, `history`, `tools`, `images`, `template_options`,
                `enable_thinking`, `documents`, `label`, `sample_weight`, `audios` and `videos`; and
                for the keys of a message, `role`, `content` and `weight`. What you name beats the
                usual names. So with `{"messages": "messages"}` or `{"completion": "chosen"}`, a row
                that also has `chosen` and `rejected` is one chat, and no pair. A named prompt is
                used in place of a column `messages`, and a named completion replaces the last
                answer in it.
            roles (dict): Your names for roles, as in `{"customer": "user"}`.
            system (str): A system prompt for the chats that have none.
            template (str): The text of a Jinja template, in place of the model's. `"plain"` is for
                a base model: any beginning token, the prompt, the completion and the end token.
            template_options (dict): Variables for the template, such as
                `{"enable_thinking": False}`. They beat a row's own.
            special_tokens (bool): Let a text spell control tokens. By default, `<|im_end|>` in a
                message is ordinary text, with a warning, where `apply_chat_template` would make a
                token of it.
            parse_arguments (bool): Read the arguments of tool calls as JSON, also for a template
                that would show the text as it is.
            weights (bool): Add a float32 column `weights`, with a weight for each token.
            drop_weights (bool): Count any weight above 0 as 1.
            nulls (str): `"drop"` or `"keep"`, for null values in tools and in the arguments of
                calls. Parquet, Arrow and `datasets` fill in null for the keys of other rows, so by
                default nulls are refused unless the file is JSON.
            image_tag (str | None): What stands for an image in a text. The default is `"<image>"`.
                None makes that ordinary text.
            root (str): The folder at which relative paths of images begin. By default they begin
                beside the file that holds them.
            image_token (str): For a model of your own, the token that stands for an image.
            image_tokens (int): How many of `image_token` each image takes.
            image_size (int | tuple): The size to which such an image is stretched, by default 224.
            on_error (str): `"skip"` leaves out the rows that have a fault, and counts them.

        Example:
            ```python
            chats = ph.read("train.jsonl").chat("HuggingFaceTB/SmolLM2-135M-Instruct")
            loader = ph.Loader(chats.shuffle(seed=0).pack(2048).batch(4))
            ```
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
        """Write the rows, as iterating gives them, to a file or a store, and return the saved data.

        `ph.read(path)` opens it. A file that could not give the same values again is refused, with
        the name of the column. A file or a store appears whole or not at all, and one that holds
        just these rows already is left as it is.

        Every rank may make the call. In a process group, the first to come writes, and the others
        wait. Memory is bounded. For a file, the rows of a stream or of your own code are first kept
        beside it, as a late row may widen a column's type, so they need that room on the disk for a
        while.

        Args:
            path: A name that ends in `.parquet`, `.pq`, `.jsonl`, `.ndjson`, `.csv` or `.tsv` is
                one file of that format. Text formats may also end in `.gz`, `.bz2`, `.xz` or
                `.zst`. Any other path is the folder of a store.
            format: Overrides the path's ending. `"megatron"` writes `path.bin` and `path.idx`, with
                one sequence for each document. Its ids are uint16 where they and the vocabulary
                fit, and else int32 or int64.
            overwrite: Replace a file or a store that holds other rows. A file that the rows were
                read from is never replaced, and neither is a folder with other files in it.
            images: `"jpeg"` keeps a store's images as JPEG, as for `cache`.
            quality: The quality of the JPEG, as for `cache`.

        Example:
            >>> ph.read("orders.csv").drop_missing().save("orders.parquet")  # doctest: +SKIP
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
        return Stream._of(DatasetShards(redrawn_at_each_visit(self._pipeline.source), shards))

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
        """Join the documents end to end, and cut them into rows of one length, as nanoGPT does.

        A row has `input_ids` and `targets`, which are moved on by one. Attention runs across
        documents unless you pass `isolate`.

        Args:
            length: The tokens in a window.
            stride: The distance between windows, by default `length`. Memory does not depend on it.
            tail: With `"drop"`, N tokens make `max(0, 1 + (N - (length + 1)) // stride)` windows,
                and the rest is counted as dropped. With `"pad"`, one more window holds the rest,
                with targets of -100 on its padding.
            labels: Give unshifted `labels` in place of `targets`, for Transformers. A window's
                first token is then no target; `stride=length - 1` learns every token.
            within_documents: Let no window cross the end of a document.
            isolate: Give the windows of `labels=True` the keys of a pack, so that their documents
                can't see each other.
            layout: With `isolate`, `"flat"` puts a batch into one row.
            lengths: Each document's length. Without it, rows that your own code makes are measured.

        Example:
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
        """Fill rows of `length` tokens with documents or chats that can't see each other.

        A batch of packs goes straight into a model of Transformers. Don't add a 2D
        `attention_mask`, which undoes the isolation.

        Args:
            length: The tokens in a pack. It must be within the model's context.
            method: `"ffd"` (the default), `"greedy"` or `"balanced"` (the default with
                `max_images`), as for `ph.pack_lengths`. After `shuffle`, the packs of `"ffd"` come
                in random order.
            overflow: What becomes of a longer row. `"split"` is the default for documents, and
                makes each piece a document. `"drop"` is the default for chats, which are never
                split. `"error"` raises at once. `loader.stats()` counts what is dropped or
                truncated.
            window: How many rows are packed together.
            layout: With `"rows"`, a batch is B x L. With `"flat"`, it is one row with no padding.
            lengths: Each row's length. Without it, rows that your own code makes are measured.
            max_images: The most images in a pack. It counts images, and not their tiles.
            images: Each row's number of images, for rows that your own code makes.
            dummy_image: As for `batch`.
            keep: Other columns for the packs to carry. One with a value for each token is laid out
                as the tokens are. One with a value for each row gets an entry for each number in
                `seq_idx`.
            align: Pad each document to a multiple of so many tokens, as `batch.shard` needs.
                `length` must be a multiple too.

        Example:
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
