"""Chats that are saved as files, and results for prompts of which some were skipped."""

import chats
import pytest
from helpers import write_jsonl

import packhorse as ph

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::packhorse.errors.PackhorseWarning")
def test_skipped_prompts_are_missing_rows(tmp_path):
    model = chats.tokenizer(None)
    rows = [{"id": n, "prompt": "sum " * n if n % 3 else None} for n in range(12)]
    write_jsonl(tmp_path / "a.jsonl", rows)
    whole = ph.read(tmp_path / "a.jsonl")
    for data in (whole, whole.skip(2).shuffle(1)):
        results = ph.Predictions(data)
        prompts = data.chat(model, template="plain", generation=True, on_error="skip")
        for batch in ph.Loader(prompts.bucket(3), tensors="numpy", workers=0):
            results.add(batch, y=batch.lengths)
        lengths = [row["prompt"] and len(model.encode(row["prompt"])) for row in data]
        expected = [row | {"y": n} for row, n in zip(data, lengths, strict=True)]
        assert list(results.gather(missing="keep")) == expected


def test_rows_with_rules_for_batches_are_saved_only_as_stores(tmp_path):
    model = chats.tokenizer(None)
    data = ph.from_dict({"prompt": ["a", "bc"], "chosen": ["d", "e"], "rejected": ["f", "gh"]})
    pairs = data.chat(model, template="plain")
    for name, rows in {
        "preference pairs": pairs,
        "prompts": data.select_columns("prompt").chat(model, template="plain", generation=True),
        "pairs of texts": data.tokenize("bytes", column=("prompt", "chosen")),
        "targets": data.tokenize("bytes", column="prompt", target="chosen"),
    }.items():
        for each in (rows, rows.stream()):
            with pytest.raises(ph.PipelineError, match=f"holds {name}.*Save a store"):
                each.save(tmp_path / "a.parquet")
        assert not (tmp_path / "a.parquet").exists()
    assert len(pairs.remove_columns("input_ids").save(tmp_path / "a.jsonl")) == 2
    stored = pairs.save(tmp_path / "prepared")
    assert len(ph.Loader(stored.batch(2), tensors="numpy")[0]["input_ids"]) == 4
    back = ph.from_dict(pairs.to_arrow())
    for each in (back, back.stream()):
        for ending in (each.batch, each.bucket):
            with pytest.raises(ph.PipelineError, match="sides would be joined"):
                next(iter(ph.Loader(ending(2), tensors="numpy")))
