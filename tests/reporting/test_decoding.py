import pytest
import tokenizers
from helpers import hub

import packhorse as ph
from packhorse.reporting.decoding import decoder_of, known_decoder, runs_of
from packhorse.store.metadata import Vocabulary


def with_byte_fallback():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    made.decoder = tokenizers.decoders.ByteFallback()
    return made


@pytest.mark.parametrize("tokenizer", ["bytes", with_byte_fallback()], ids=["bytes", "fallback"])
def test_a_character_in_several_tokens_stays_whole_and_is_learned_if_any_of_them_is(tokenizer):
    text, decode = "aক😀سb", decoder_of(tokenizer)
    ids = list(text.encode())
    owners = [at for at, letter in enumerate(text) for _ in letter.encode()]
    for start in range(len(ids)):
        for stop in range(start + 1, len(ids) + 1):
            labels = [id if start <= at < stop else -100 for at, id in enumerate(ids)]
            runs = runs_of(ids, labels, decode)
            assert "".join(run.text for run in runs) == text
            learned = [run.text for run in runs if run.learned]
            assert learned == [text[owners[start] : owners[stop - 1] + 1]]


def test_no_ids_make_no_runs():
    assert runs_of([], [], decoder_of("bytes")) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_the_named_tokenizer_decodes_as_transformers_does(name):
    import transformers

    data = ph.from_dict({"text": ["A cat, naïvely."]}).tokenize(hub(name))
    ids, vocabulary = data[0]["input_ids"].tolist(), data._pipeline.source.info.vocabulary
    expected = transformers.AutoTokenizer.from_pretrained(name).decode(ids)
    assert known_decoder(vocabulary)(ids) == expected
    assert known_decoder(Vocabulary(size=7, name=name)) is None
    assert known_decoder(Vocabulary(vocabulary.size, name=name, sample="another")) is None


@pytest.mark.parametrize("name", ["Tokenizer", "Vocab", "no/such/folder", ""])
def test_the_hub_is_not_asked_for_a_name_that_data_gives(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("It was asked."))
    assert known_decoder(Vocabulary(name=name)) is None
