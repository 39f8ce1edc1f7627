"""What tokenized data knows of its tokenizer and model."""

import json
import pickle

import pytest
import transformers
from helpers import hub
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import packhorse as ph

DATA = ph.from_dict({"text": ["a b", "b"]})


def facts(data):
    return data._pipeline.source.info.vocabulary


def saved(folder, model_type=None, specials=("</s>",), template=None):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(specials))
    if template:
        ids = [(token, tokenizer.token_to_id(token)) for token in specials]
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, "n_layer": 2}))
    return folder / "tokenizer.json"


@pytest.mark.parametrize("eos", [True, False])
def test_rows_are_padded_with_the_padding_token_or_else_the_end_token(tmp_path, eos):
    for name, specials, pad in (("end", ["</s>"], 3), ("both", ["</s>", "<pad>"], 4)):
        docs = DATA.tokenize(saved(tmp_path / name, specials=specials), eos=eos)
        assert ph.Loader(docs.batch(2))[0]["input_ids"][1, -1] == pad
    assert DATA.tokenize(hub("openai-community/gpt2"), eos=eos).pad_id == 50256


def test_only_the_tokenizers_own_closing_tokens_count(tmp_path):
    closed = saved(tmp_path / "closed", specials=["[CLS]", "[SEP]"], template="[CLS] $A [SEP]")
    assert facts(DATA.tokenize(closed)).closing == (4,)
    assert facts(DATA.tokenize(closed, eos=1)).closing == (4, 1)
    assert facts(DATA.tokenize(saved(tmp_path / "open"))).closing == ()
    assert facts(DATA.tokenize(transformers.ByT5Tokenizer())).closing == (1,)


def test_models_that_share_a_tokenizer_and_its_cache_entry_keep_their_architectures(tmp_path):
    for kind in ("gpt_neox", "mamba"):
        docs = DATA.tokenize(saved(tmp_path / kind, kind))
        made = docs.map(lambda row: row, version=1).cache()
        for each in (docs, made, docs.save(tmp_path / "s"), ph.read(tmp_path / "s")):
            source = each._pipeline.source
            assert pickle.loads(pickle.dumps(source)).info.vocabulary.model == {"model_type": kind}


def test_a_folder_without_the_facts_opens_and_gets_them_from_the_same_call(tmp_path):
    file, out = saved(tmp_path / "t", "mamba"), tmp_path / "out"
    DATA.tokenize(file, eos=False, out=out)
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["about"]["vocabulary"] = {"size": 4, "eos_id": None, "pad_id": 0, "name": str(file)}
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert facts(ph.read(out)).model == {}
    assert DATA.tokenize(file, eos=False, out=out).pad_id == 3
    assert (ph.read(out).pad_id, facts(ph.read(out)).model) == (3, {"model_type": "mamba"})
