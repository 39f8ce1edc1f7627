"""States and cache entries of chats that were made under the first rules for their labels."""

import json
from pathlib import Path

import pytest
from golden.chat_states import batches
from helpers import loader, same_batches

import packhorse as ph
from packhorse.store.cache import entries

SAVED = json.loads((Path(__file__).parent / "chat-states-v1.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:.*with no answer to learn")


@pytest.mark.parametrize("opened", ["read", "stream"])
@pytest.mark.parametrize("kind", ["plain", "weighted"])
def test_a_state_over_chats_that_were_right_resumes(tmp_path, kind, opened):
    saved, resumed = SAVED[f"{kind} {opened}"], loader(batches(tmp_path, kind, opened))
    resumed.load_state_dict(saved["state"])
    assert [batch["labels"].tolist() for batch in resumed] == saved["labels"]


@pytest.mark.parametrize("opened", ["read", "stream"])
def test_a_state_over_chats_whose_labels_were_wrong_resumes_to_the_same_ids(tmp_path, opened):
    saved, packs = SAVED[f"relabelled {opened}"], batches(tmp_path, "relabelled", opened)
    (resumed := loader(packs)).load_state_dict(saved["state"])
    rest = list(resumed)
    assert [batch["input_ids"].tolist() for batch in rest] == saved["ids"]
    assert same_batches(rest, list(loader(packs))[2:])
    assert [batch["labels"].tolist() for batch in rest] != saved["labels"]


@pytest.mark.parametrize("opened", ["read", "stream"])
def test_a_state_over_chats_whose_rows_were_others_is_refused_and_a_new_one_resumes(
    tmp_path, opened
):
    packs = batches(tmp_path, "masked", opened)
    with pytest.raises(ph.StateError):  # noqa: PT012
        (resumed := loader(packs)).load_state_dict(SAVED[f"masked {opened}"]["state"])
        next(iter(resumed))
    loop = iter(first := loader(packs))
    next(loop)
    (resumed := loader(packs)).load_state_dict(first.state_dict())
    assert [batch["labels"].tolist() for batch in resumed] == [b["labels"].tolist() for b in loop]


def test_chats_in_the_cache_are_made_again(tmp_path):
    batches(tmp_path, "masked", "read")
    (recipe,) = [each.manifest.recipe for each in entries() if each.manifest.about.chat]
    assert recipe["template"] == SAVED["recipe"]["template"]
    assert recipe["options"] != SAVED["recipe"]["options"]
