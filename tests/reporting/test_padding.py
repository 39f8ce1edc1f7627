"""Every figure of the padding picture is what Loaders then give."""

import html
import re
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import documents, loader, output_of, python

import packhorse as ph
from packhorse.api.isolation import _leaking_type
from packhorse.display import grid
from packhorse.reporting import padding as module
from packhorse.reporting.padding import padding

LENGTHS = np.random.default_rng(0).geometric(1 / 14, 203) - 1
"""Some are empty, and some are longer than 32."""


def made(code, data):
    return eval(code, {"data": data, "ph": ph})


def documents_in(batch):
    """The lengths of each row's documents, from what the model is given."""
    if "attention_mask" in batch:
        return [[length] for length in batch["attention_mask"].sum(1).tolist()]
    return [np.bincount(row)[1:].tolist() for row in batch.segment_ids()]


def check_against_loaders(data, found, images=None, drawn=True):
    world = found.world_size
    for strategy in found.strategies:
        batches = made(strategy.code, data)
        loaders = [loader(batches, rank=rank, world_size=world) for rank in range(world)]
        assert {len(each) for each in loaders} == {strategy.steps}
        steps = list(zip(*map(list, loaders), strict=True))
        cells = np.array([[0 if b.filler else b["input_ids"].size for b in s] for s in steps])
        tokens = sum(int(batch.lengths.sum()) for step in steps for batch in step)
        assert strategy.tokens == tokens == sum(each.stats().tokens for each in loaders)
        assert strategy.waste == pytest.approx(1 - tokens / cells.sum())
        assert strategy.balance == pytest.approx(cells.mean(1).sum() / cells.max(1).sum())

        # Each rank counts all that the plan leaves out, but only its own share of what is cut later.
        own = (
            type(batches._pipeline.collator).__name__ == "RowCollator"
            and "drop" not in strategy.code
        )
        lost = Counter()
        for each in loaders if own else loaders[:1]:
            lost.update({k: v for k, v in vars(each.stats()).items() if k[:4] in ("drop", "trun")})
        assert lost == Counter({name: getattr(strategy, name) for name in lost})
        assert strategy.tokens + strategy.dropped_tokens == data.num_tokens

        if images is not None:
            each = np.array([[images[batch.rows].sum() for batch in step] for step in steps])
            assert strategy.image_balance == pytest.approx(each.mean(1).sum() / each.max(1).sum())
        dealt = [batch for step in steps for batch in step if not batch.filler]
        assert strategy.batches
        for picture, batch in zip(strategy.batches, dealt, strict=False):
            assert picture.width in (None, batch["input_ids"].shape[1])
            assert sum(map(sum, picture.rows)) == batch.lengths.sum()
            if drawn and picture.width:
                assert picture.rows == documents_in(batch)


@pytest.mark.parametrize("overflow", [None, "drop", "truncate"])
@pytest.mark.parametrize(("size", "world"), [(4, 1), (3, 4), (1, 7)])
def test_the_figures_of_documents_are_a_loaders(size, world, overflow):
    data = documents(LENGTHS)
    found = padding(data, 32, size, world_size=world, seed=5, overflow=overflow)
    check_against_loaders(data, found)
    assert found["longest"].dropped_tokens > 0


def test_with_fewer_rows_than_ranks():
    data = documents([3, 9, 4])
    check_against_loaders(data, padding(data, world_size=8))


@pytest.mark.slow
def test_over_several_windows():
    data = documents(np.random.default_rng(1).integers(1, 40, 140_000))
    found = padding(data, 32, 20, world_size=3)
    assert found.sampled is None
    check_against_loaders(data, found)


def test_data_keeps_an_order_of_its_own():
    data = documents(LENGTHS).shuffle(seed=9)
    found = padding(data, 32, world_size=2)
    assert "shuffle" not in found.code
    check_against_loaders(data, found)
    drawn = documents([5, 9, 20]).sample(weights=[1, 1, 8], size=400)
    assert padding(drawn, world_size=2)["fixed"].steps == 25


def test_rows_that_are_read_by_blocks_or_made_by_code(tmp_path):
    ids = [[1] * (length + 1) for length in LENGTHS]
    pq.write_table(pa.table({"input_ids": ids}), tmp_path / "a.parquet", row_group_size=20)
    own = ph.from_dataset([{"input_ids": row} for row in ids])
    for data in (ph.read(tmp_path / "a.parquet", cache=False), own):
        found = padding(data, 32, 4, world_size=2)
        for each in found.strategies:
            ranks = [loader(made(each.code, data), rank=r, world_size=2) for r in range(2)]
            cells = sum(batch["input_ids"].size for rank in ranks for batch in rank)
            assert each.waste == pytest.approx(1 - sum(r.stats().tokens for r in ranks) / cells)


def chats_of(count):
    import chats

    rows = [{"messages": chats.turns("Two?", "four " * (n * 7 % 23 + 1))} for n in range(count)]
    return chats.records(*rows).chat(chats.tokenizer())


@pytest.mark.slow
@pytest.mark.parametrize("overflow", [None, "truncate"])
def test_the_figures_of_chats_are_a_loaders(overflow):
    data = chats_of(61)
    found = padding(data, 32, 3, world_size=2, overflow=overflow)
    check_against_loaders(data, found)
    assert len({each.dropped_tokens for each in found.strategies} - {0}) == 1


@pytest.mark.slow
def test_packing_is_not_recommended_where_it_drops_more_pairs():
    import chats

    rows = [
        {"prompt": "Two?", "chosen": "four " * (n % 11 + 1), "rejected": "two " * (n % 7 + 1)}
        for n in range(50)
    ]
    data = chats.records(*rows).chat(chats.tokenizer())
    found = padding(data, 48, 3, world_size=2)
    check_against_loaders(data, found, drawn=False)
    assert found["best"].dropped_rows > found["buckets"].dropped_rows == 0
    assert ".pack(" not in found.code


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smolvlm", "llava"])
def test_chats_with_images_have_two_budgets(family):
    import chats

    counts = np.array([0, 1, 0, 0, 2, 1, 0, 3] * 4)
    data = chats.records(*chats.pictured(counts)).chat(chats.processor(family))
    found = padding(data, 512, 2, world_size=2)
    assert f"max_images={found.max_images}" in found["best"].code
    assert {each.dropped_rows for each in found.strategies} == {0}
    check_against_loaders(data, found, counts)
    assert "with images" in found.html()

    tight = padding(data, 512, 2, world_size=2, max_images=2)
    check_against_loaders(data, tight, counts)
    assert tight["best"].dropped_rows == 4
    assert ".pack(" not in tight.code


def test_the_recommended_line_runs_and_has_labels():
    data = documents(LENGTHS)
    found = padding(data, 32, world_size=2)
    assert found.recommended.name == "best"
    assert found.code == "data.shuffle(seed=0).pack(32).batch(8)"
    assert f"keeps {np.maximum(0, LENGTHS - 32).sum()} tokens" in found.reason
    for each in found.strategies:
        assert "labels" in loader(made(each.code, data))[0]


def test_one_that_wins_by_cutting_is_not_recommended():
    found = padding(documents([100] * 64), 64, world_size=1)
    assert found["longest"].waste == 0 < found["best"].waste
    assert found.recommended.dropped_tokens == 0


def test_the_simplest_is_recommended_where_nothing_is_gained():
    assert padding(documents([16] * 64), world_size=2).recommended.name == "longest"


@pytest.mark.parametrize(("name", "given"), [("label", None), ("labels", None), ("kind", "kind")])
def test_classification_is_not_packed(name, given):
    data = ph.from_dict({"input_ids": [[1] * (n + 1) for n in LENGTHS], name: LENGTHS % 3})
    found = padding(data, world_size=1, labels=given)
    assert found.recommended.name == "buckets"
    assert loader(made(found.code, data))[0]["labels"].ndim == 1


def test_a_model_that_lets_documents_see_each_other_is_not_given_packs():
    data = ph.from_dict({"input_ids": [[1] * (n + 1) for n in LENGTHS], "topic": LENGTHS % 3})
    assert ".pack(" in padding(data, 32, labels=True).code
    found = padding(data, 32, labels=True, packing=False)
    assert ".pack(" not in found.code
    assert "see each other" in found.reason


def test_the_models_that_the_advice_warns_of_are_those_whose_packs_are_refused():
    named = re.search(r"as (\w+) does and (.+) do not", padding(documents(LENGTHS), 32).reason)
    assert _leaking_type({"model_type": named[1].lower()}, False) is None
    for name in re.split(", | and ", named[2]):
        assert _leaking_type({"model_type": name.lower()}, False), name


def test_the_length_holds_the_longest_row_or_is_that_of_the_packs():
    assert padding(documents([3, 64])).length == 64
    assert padding(documents([3, 65])).length == 128
    assert padding(documents([3, 20_000])).length == 8192
    assert padding(documents([3, 65]).pack(100).batch(2)).length == 100


def test_large_data_is_sampled_at_random_and_says_so(monkeypatch):
    data = documents(np.sort(np.random.default_rng(2).integers(1, 60, 20_000)))
    whole = padding(data, world_size=2)
    monkeypatch.setattr(module, "_MOST_ROWS", 5000)
    found = padding(data, world_size=2)
    for shown in (found.sampled, str(found), found.html()):
        assert "5,000 random rows of 20,000" in shown
    for exact, estimate in zip(whole.strategies, found.strategies, strict=True):
        assert estimate.steps == pytest.approx(exact.steps, rel=0.03)
        assert estimate.waste == pytest.approx(exact.waste, abs=0.02)


def test_an_endless_stream_is_read_only_so_far(monkeypatch):
    monkeypatch.setattr(module, "_MOST_MADE", 300)
    data = documents(LENGTHS + 1).stream().repeat()
    found = padding(data, 32, world_size=2)
    assert "the first 300 rows of the stream" in found.sampled
    assert next(iter(loader(made(found.code, data))))["input_ids"].shape == (8, 32)


def test_the_line_runs_on_a_stream_of_named_classes_and_on_a_mixture():
    named = ph.from_dict({"input_ids": [[1], [2, 3], [4]], "topic": ["b", "a", "b"]}).stream()
    batch = next(iter(loader(made(padding(named, world_size=1).code, named))))
    assert sorted(batch["labels"].tolist()) == [0, 1, 1]
    mixed = ph.mix({"a": documents([3] * 40), "b": documents([13] * 40)}, weights={"a": 1, "b": 1})
    batch = next(iter(loader(made(padding(mixed, world_size=1).code, mixed))))
    assert batch["attention_mask"].all()  # Two lengths make buckets without padding.


@pytest.mark.parametrize(
    ("data", "options", "said"),
    [
        (lambda: [[1, 2]], {}, "Expected a Packhorse dataset"),
        (lambda: ph.from_dict({"text": ["a"]}), {}, "tokenize"),
        (lambda: documents([9]).windows(2), {}, "before .windows"),
        (lambda: documents([9]).take(0), {}, "no rows"),
        (lambda: documents([9]), {"length": 4, "overflow": "drop"}, "Raise length="),
        (lambda: documents([9]), {"length": 0}, "length must be"),
        (lambda: documents([9]), {"max_images": 2}, "chats with images"),
        (lambda: documents([9]), {"labels": "y"}, "no column"),
        (lambda: ph.from_dict({"input_ids": [[1, 0]], "attention_mask": [[1, 0]]}), {}, "already"),
    ],
)
def test_what_can_not_be_compared_is_refused(data, options, said):
    with pytest.raises(ph.PackhorseError, match=said):
        padding(data(), **options)


def areas(svg):
    """The tokens and the padding in a drawing."""
    found = Counter()
    for path in ElementTree.fromstring(svg):
        found[path.get("data-kind") == "padding"] += sum(
            map(int, re.findall(r"h(\d+)", path.get("d")))
        )
    return found[False], found[True]


def test_the_drawing_is_to_scale_and_has_the_figures():
    found = padding(documents(LENGTHS), 32, world_size=2)
    panels = re.findall(r"<figure.*?</figure>", found._repr_html_())
    for each, panel in zip(found.strategies, panels, strict=True):
        tokens = sum(sum(row) for batch in each.batches for row in batch.rows)
        cells = sum(len(batch.rows) * batch.width for batch in each.batches)
        assert areas(re.search("<svg.*</svg>", panel)[0]) == (tokens, cells - tokens)
        assert f"<b>{each.waste:.1%}</b>" in panel
        assert re.search(rf"{each.title} +{each.waste:.1%} +{each.steps} ", str(found))
    assert not re.search(r"https?:|<script|src=|url\(", found.html())


def test_the_drawing_stays_small_whatever_the_batches():
    found = padding(documents([1] * 300_000), 8192, 512, world_size=1)
    assert len(found["best"].batches[0].rows) == grid.LINES
    assert len(found.html()) < 500_000


def test_a_columns_name_stays_text():
    name = '<img src=x onerror="a">\x1b[2J\u202e$\\frac$\''
    data = ph.from_dict({"input_ids": [[1], [2, 3]], name: [0, 1]})
    found = padding(data, world_size=1, labels=name)
    assert "<img" not in found.html()
    assert not {"\x1b", "\u202e"} & set(found.html() + str(found))
    copied = html.unescape(re.search("<code>(.*)</code>", found.html())[1])
    assert sorted(loader(made(copied, data))[0]["labels"].tolist()) == [0, 1]


@pytest.mark.slow
def test_the_figure_needs_neither_pyplot_nor_a_display(tmp_path):
    code = r"""
        import sys
        import packhorse as ph
        from packhorse.reporting.padding import padding

        data = ph.from_dict({"input_ids": [[1] * n for n in range(1, 99)], "$\\x$": [0, 1] * 49})
        found = padding(data, labels="$\\x$")
        figure = found.figure()
        figure.savefig(sys.argv[1])
        assert "matplotlib.pyplot" not in sys.modules
        assert [axes.get_label() for axes in figure.axes] == [s.name for s in found.strategies]
        said = {text.get_text() for text in figure.texts}
        assert said >= {f"{each.waste:.1%}" for each in found.strategies}
    """
    output_of(python(code, tmp_path / "a.png"))
    pixels = np.asarray(ph.read(tmp_path / "a.png")[0]["image"]).reshape(-1, 3)
    for kind in ("document", "padding"):
        assert (pixels == list(bytes.fromhex(grid.COLOURS[kind][1:]))).all(1).mean() > 0.01


@pytest.mark.slow
def test_it_fits_a_phone_and_takes_the_pages_colour(browser, tmp_path):
    fragment = padding(documents(LENGTHS), 32, packing=False).html()
    (page := tmp_path / "a.html").write_text(f'<!doctype html><body style="color:#ddd">{fragment}')
    browser.open(page, width=360)
    each = '[...document.querySelectorAll("p, figure, svg, b, span, pre, code")].map(each => {})'
    assert set(browser.value(each.format("getComputedStyle(each).color"))) == {"rgb(221, 221, 221)"}
    assert max(browser.value(each.format("each.getBoundingClientRect().right"))) <= 360
    assert browser.requests == [page.as_uri()]
