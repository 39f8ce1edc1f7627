"""The classes of each split, side by side."""

from collections import Counter

from packhorse.auditing.findings import Summary
from packhorse.display.markup import Html, table
from packhorse.display.values import clip_text
from packhorse.messages import show
from packhorse.plan.sample import Sample
from packhorse.reporting.parts import SplitPart
from packhorse.reporting.wording import bar, note, scrolling

MOST = 30


def largest(summaries: dict[str, Summary]) -> tuple[list[str], int]:
    """The names of the largest classes over all splits, and how many others there are."""
    sizes = sum((Counter(each.classes) for each in summaries.values()), Counter[str]())
    return [name for name, _ in sizes.most_common(MOST)], max(0, len(sizes) - MOST)


def html(parts: list[SplitPart], summaries: dict[str, Summary]) -> str:
    """A row for each class, with its count and its share of each split."""
    known = {name: each for name, each in summaries.items() if each.classes}
    if not known:
        return note("No column of classes was found. To name one, pass label= or --label.")
    names, others = largest(known)
    totals = {split: sum(each.classes.values()) for split, each in known.items()}
    widest = max(max(each.classes.values()) / totals[split] for split, each in known.items())

    def cell(split: str, name: str) -> Html:
        size = known[split].classes.get(name, 0)
        share = size / totals[split]
        return bar(share / widest, f"{size:,} ({share:.1%})") if size else Html("<em>none</em>")

    lines = [[clip_text(name, 80, 1), *(cell(split, name) for split in known)] for name in names]
    notes = [f"These are the largest {MOST} classes; there are {others:,} more."] * bool(others)
    for part in (part for part in parts if part.name in known):
        notes += [f"Of {show(part.name)}, these are {part.sampled}."] * bool(part.sampled)
        if isinstance(part.pipeline.order, Sample):
            notes += [f"{show(part.name)} is counted as it is before .sample() draws from it."]
    label = next(iter(known.values())).label
    return scrolling(table([label, *known], lines), "classes") + "".join(map(note, notes))
