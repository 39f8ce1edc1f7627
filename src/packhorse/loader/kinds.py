"""Choosing the schedule for a pipeline. That of streams is imported late, as it needs PyArrow."""

from packhorse.loader.dataset_schedule import DatasetSchedule
from packhorse.loader.schedule import PlainSchedule
from packhorse.pipeline import Pipeline


def schedule_class_for(pipeline: Pipeline) -> type[PlainSchedule]:
    """Return the class that plans a pipeline while nothing changes."""
    if not pipeline.source.info.streamed:
        return DatasetSchedule
    from packhorse.loader.streams.schedule import StreamSchedule

    return StreamSchedule
