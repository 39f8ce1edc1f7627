"""Encoding chats as a stage of a stream."""

from collections import Counter

import numpy as np

from packhorse.chat.encode import ChatEncoder
from packhorse.chat.stored import chat_warnings, resolve_image_paths
from packhorse.errors import warn
from packhorse.sources.columns import take_rows
from packhorse.sources.schema import IMAGES
from packhorse.sources.visit import Visit
from packhorse.store.metadata import DatasetMetadata
from packhorse.streams.rows import Chunk, StreamRows
from packhorse.streams.stages import Stage


class ChatStage(Stage):
    """The stage that replaces records with token ids and labels, and drops those that have none."""

    needs_main_process = True

    def __init__(self, encoder: ChatEncoder) -> None:
        self._encoder, self._reported = encoder, set[str]()
        self.name = encoder.name

    def __call__(self, rows: StreamRows, visit: Visit) -> StreamRows:
        every, encoder = np.arange(len(rows)), self._encoder
        encoded = encoder(rows.read(every, None, visit), rows, every)
        if encoder.takes_images:
            encoded.columns[IMAGES] = resolve_image_paths(
                encoded.columns[IMAGES], encoder.root_of(rows)
            )
        counts = encoded.counts
        new = Counter({name: counts[name] for name in counts.keys() - self._reported})
        self._reported.update(new)
        for note in chat_warnings(new):
            warn(f"{rows.info.about.source}, so far: {note}")
        columns = {
            name: take_rows(column, encoded.kept) for name, column in encoded.columns.items()
        }
        chunk = Chunk(columns, rows.row_origins.take(encoded.kept), self.about(rows.info.about))
        chunk.left_out = encoded.revisions + Counter(
            empty_rows=counts["nothing_to_learn"], skipped_rows=counts["skipped_rows"]
        )
        return chunk

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        return self._encoder.about(about)
