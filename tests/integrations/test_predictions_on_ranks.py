"""Two processes predict, gather their results, and save one file. This file is also their program."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import packhorse as ph

TEXTS = [f"={'x' * (n * 7 % 11)}" for n in range(17)]


def predict(data, **options):
    results = ph.Predictions(data)
    for batch in ph.Loader(data.tokenize("bytes").bucket(2), workers=0, **options):
        ids, lengths = batch["input_ids"], batch.lengths
        half = torch.ones(1, requires_grad=True, dtype=torch.bfloat16) * lengths / 2
        results.add(batch, half=half, ids=[row[:n] for row, n in zip(ids, lengths, strict=True)])
    return results


def main(folder):
    from packhorse.formats.export import files

    dist.init_process_group("gloo")
    data, writes, write = ph.from_dict({"text": TEXTS}), [], files.write_file
    files.write_file = lambda *arguments: writes.append(write(*arguments))
    whole = predict(data).gather()
    saved = whole.remove_columns("ids").save(folder / "out.csv")
    saw = {"rows": list(whole), "saved": list(saved), "writes": len(writes)}
    saw["one"] = list(predict(data.take(1)).gather())  # One rank has only a filler.
    saw["shared"] = list(predict(data, world_size=1).gather())
    try:
        predict(data, **({"world_size": 1} if dist.get_rank() else {}), check_ranks=False).gather()
    except ph.DataError as error:
        saw["twice"] = str(error)
    own = predict(ph.from_dict({"text": ["a" * (1 + dist.get_rank())]}), world_size=1)
    with pytest.raises(ph.PipelineError, match="all_ranks=False"):
        own.gather()
    assert own.gather(all_ranks=False)[0]["half"] == 1 + dist.get_rank() / 2
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(saw))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_gather_all_results_and_write_them_once(tmp_path):
    from integrations.test_torchrun import torchrun

    done = torchrun(2, __file__, tmp_path)
    assert done.returncode == 0, done.stderr
    rows = [{"text": t, "half": (len(t) + 1) / 2, "ids": [*t.encode(), 256]} for t in TEXTS]
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert sum(saw["writes"] for saw in ranks) == 1
    for saw in ranks:
        assert saw["rows"] == saw["shared"] == rows
        assert saw["one"] == rows[:1]
        assert saw["saved"] == [{"text": row["text"], "half": row["half"]} for row in rows]
        assert "two results" in saw["twice"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
