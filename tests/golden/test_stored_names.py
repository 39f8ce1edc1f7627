"""Names that are written to states, stores and keys. Users' files hold them, so none may change."""

import dataclasses
import importlib

import pytest

from packhorse.chat.encode import ChatOptions
from packhorse.scans.patches import RandomPatches
from packhorse.sources.windows import WindowShape
from packhorse.store.metadata import Chat, Vision
from packhorse.text.normalize import Normalizer

CURSOR = "epoch window offset unit batches units dealing spent begun"
FIELDS = {
    "plan.deal.Dealing": "size group drop_last",
    "plan.deal.Cursor": CURSOR,
    "loader.state.DatasetState": "version planner lanes pipeline cursor check skipped outlines",
    "loader.changes.state.RunState": "run states size batches count founder outdated accepted skipped "
    "check",
    "loader.streams.lane.LaneCursor": f"{CURSOR} position reached check serial eras uncut "
    "phase first tally",
    "loader.streams.state.MultiLaneCursor": f"{CURSOR} steps marks ended phase",
    "loader.streams.state.StreamState": "stream planner lanes pipeline epoch mark spread skipped "
    "outlines",
    "scans.cached._StoredArray": "start dtype shape",
    "scans.cached._StoredVolume": "channels classes given",
    "scans.intensity.ChannelScale": "method low high mean std nonzero",
    "streams.mixture._MixturePosition": "window drawn held places used passes grown",
    "integrations.rounds.RoundsState": "version round step steps loader check",
    "integrations.torch_state.DataLoaderState": "dataloader setting generators shared seed steps check",
    "store.metadata.Vocabulary": "size eos_id pad_id name sample splitting closing model",
    "store.metadata.Vision": "family token tokens patch processor settings size",
    "store.metadata.Chat": "vision generation weights",
    "store.metadata.DatasetMetadata": "source vocabulary origin_unit base notes classes rates "
    "images chat tokenized group respelled never_masked boxes boxes_on category_ids normalized "
    "speech origin_units folders private_files",
    "store.metadata.Speech": "column rate mask fill width",
    "store.manifest.ManifestColumn": "name stem type",
    "store.manifest.ManifestFile": "dtype length checksum sample",
    "store.manifest.Manifest": "format version rows fingerprint about counts recipe columns files "
    "trials",
    "text.normalize.Normalizer": "form lower digits yeh_kaf tatweel joiners",
}


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind.__struct_encode_fields__)


@pytest.mark.parametrize("path", FIELDS)
def test_the_stored_fields_keep_their_names_and_their_order(path):
    if "torch" in path:
        pytest.importorskip("torch")
    module, _, name = path.rpartition(".")
    kind = getattr(importlib.import_module(f"packhorse.{module}"), name)
    assert fields_of(kind) == FIELDS[path].split()


def test_a_key_spells_chats_as_the_first_release_did():
    vision = Vision("llava", 7, 1, 14, "CLIPImageProcessor", '{"a": 1}\n', (2, 3))
    assert Chat().key == "Chat(vision=None)"
    assert Chat(vision).key == (
        "Chat(vision=Vision(family='llava', token=7, tokens=1, patch=14, "
        "processor='CLIPImageProcessor', settings='{\"a\": 1}\\n', size=(2, 3)))"
    )


@pytest.mark.parametrize("kind", [WindowShape, RandomPatches, ChatOptions])
def test_a_key_has_an_entry_for_each_setting(kind):
    names = fields_of(kind)
    # The layout of a batch changes no row, as for packs.
    assert len(kind(*names).key) == len({*names} - {"flat"})


def test_a_vocabulary_is_saved_with_each_option_for_normalizing():
    assert list(Normalizer().options) == fields_of(Normalizer)
