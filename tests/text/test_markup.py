"""Text that means the special tokens that it spells, and files that have no text."""

import json

import pytest
import tiktoken
import transformers
from helpers import ids_in, loader, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from typer.testing import CliRunner

import packhorse as ph
from packhorse.cli.main import app

CHATS = ["<s> <|user|> a <|bot|> b </s>", "<|user|> a </s> <|bot|> b", "</s>", "a"] * 3
MEANT = [[3, 5, 1, 6, 2, 4], [3, 5, 1, 4, 6, 2, 4], [3, 4], [3, 1, 4]] * 3


@pytest.fixture
def file(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|user|>", "<|bot|>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    tokenizer.save(str(tmp_path / "words.json"))
    return str(tmp_path / "words.json")


@pytest.mark.parametrize("way", ["dataset", "stream", "prepare"])
def test_rendered_chats_are_refused_until_the_user_says_what_they_mean(tmp_path, file, way):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in CHATS])

    def ids(**options):
        if way == "prepare":
            made = ph.prepare(path, tmp_path / "out", tokenizer=file, overwrite=True, **options)
            return ids_in(made)
        return ids_in((ph.read if way == "dataset" else ph.stream)(path).tokenize(file, **options))

    for _ in ("built", "found"):
        with pytest.raises(ph.PipelineError, match="too often.*special_tokens=True"):
            ids()
    assert ids(special_tokens=True) == MEANT
    assert ids(special_tokens=False)[0] == [3, 0, 0, 1, 0, 2, 0, 4]


def test_a_stream_that_skips_faults_does_not_skip_the_refusal(file):
    packs = ph.from_dict({"text": CHATS}).stream().tokenize(file).pack(8).batch(1)
    with pytest.raises(ph.PipelineError, match="too often"):
        list(loader(packs, on_error="skip"))


def test_the_command_has_the_same_way_out(tmp_path, file):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in CHATS])
    for command in ("prepare", "load"):
        words = [command, str(path), "--tokenizer", file, "--special-tokens", "--json"]
        assert json.loads(CliRunner().invoke(app, words).stdout)["tokens"] == sum(map(len, MEANT))


def test_a_file_with_the_end_token_between_documents_is_refused(tmp_path, file):
    (tmp_path / "a.txt").write_text("a b</s>" * 12)
    with pytest.raises(ph.PipelineError, match='separator="</s>"'):
        ph.read(tmp_path / "a.txt").tokenize(file)
    assert (
        ids_in(ph.read(tmp_path / "a.txt", separator="</s>").tokenize(file)) == [[3, 1, 2, 4]] * 12
    )


def test_one_document_among_many_that_mentions_them_is_ordinary_text(file):
    data = ph.from_dict({"text": ["</s> " * 12, *["a"] * 300]})
    with pytest.warns(ph.PackhorseWarning, match="ordinary text"):
        assert ids_in(data.tokenize(file))[0] == [3, *[0] * 12, 4]
    assert ids_in(data.stream().tokenize(file))[0] == [3, *[0] * 12, 4]


def test_other_libraries_tokenizers_may_spell_them_too():
    ranks = {bytes([n]): n for n in range(256)}
    specials = {"<|endoftext|>": 256}
    encoding = tiktoken.Encoding("t", pat_str=".", mergeable_ranks=ranks, special_tokens=specials)
    data = ph.from_dict({"text": ["a<|endoftext|>b<|endoftext|>"]})
    assert ids_in(data.tokenize(encoding, special_tokens=True)) == [[97, 256, 98, 256]]
    data, theirs = ph.from_dict({"text": ["a<extra_id_0>"]}), transformers.ByT5Tokenizer()
    assert ids_in(data.tokenize(theirs, special_tokens=True)) == [theirs.encode("a<extra_id_0>")]


def test_a_file_that_has_its_text_under_another_name_is_refused(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}] * 10)
    write_jsonl(tmp_path / "b.jsonl", [{"content": "b"}] * 10)
    data = ph.read(tmp_path)
    with pytest.raises(ph.DataError, match=r'b.jsonl, line 1: column "text" is missing.*\.map'):
        data.tokenize("bytes")
    mended = data.map(lambda row: {"text": row["text"] or row["content"]})
    assert ids_in(mended.tokenize("bytes")) == [[97, 256]] * 10 + [[98, 256]] * 10
