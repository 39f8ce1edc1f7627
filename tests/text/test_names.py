"""A name means one tokenization and one end token, whatever the network does."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from helpers import hub, ids_in, loader
from tokenizers import Tokenizer, models, pre_tokenizers

import packhorse as ph
from packhorse.text import auto_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["items:\n    1. one\n    22. two", "x =  3 + 456", "plain words"]
DATA = ph.from_dict({"text": TEXTS * 4})


def file_of(name):
    return huggingface_hub.hf_hub_download(hub(name), "tokenizer.json", local_files_only=True)


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_a_name_and_a_folder_have_the_ids_of_transformers(name, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(hub(name))
    expected = theirs(TEXTS * 4)["input_ids"]
    assert ids_in(DATA.tokenize(name, eos=False)) == expected
    assert (
        ids_in(DATA.tokenize(file_of(name).removesuffix("tokenizer.json"), eos=False)) == expected
    )


def test_the_answer_is_remembered_and_without_transformers_the_file_decides(monkeypatch):
    first = ids_in(DATA.tokenize(hub(SMOL)))
    monkeypatch.setattr(auto_tokenizer, "_results", {})
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    assert ids_in(DATA.tokenize(SMOL)) == first
    monkeypatch.setitem(sys.modules, "transformers", None)
    plain = Tokenizer.from_file(file_of(SMOL))
    assert ids_in(DATA.tokenize(SMOL))[:3] == [[*plain.encode(text).ids, 2] for text in TEXTS]


@pytest.mark.skipif(transformers.__version__ < "5", reason="it keeps this tokenizer as it is")
def test_work_that_was_begun_with_the_files_ids_goes_on_with_the_file(tmp_path, monkeypatch):
    def pipelines(tokenizer):
        docs = DATA.tokenize(tokenizer, out=tmp_path / "ids"), DATA.stream().tokenize(tokenizer)
        return [loader(each.pack(16).batch(1)) for each in docs]

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        states, rests = [], []
        for begun in pipelines(hub(SMOL)):
            batches = iter(begun)
            next(batches)
            states.append(begun.state_dict())
            rests.append([batch["input_ids"].tolist() for batch in batches])
    with pytest.raises(ph.StoreError, match="other ids than Transformers") as caught:
        pipelines(SMOL)
    assert file_of(SMOL) in str(caught.value)
    with pytest.raises(ph.StateError):
        loader(DATA.tokenize(SMOL).pack(16).batch(1)).load_state_dict(states[0])
    for resumed, state, rest in zip(pipelines(file_of(SMOL)), states, rests, strict=True):
        resumed.load_state_dict(state)
        assert [batch["input_ids"].tolist() for batch in resumed] == rest


def test_states_of_the_first_release_resume_with_the_file():
    docs = DATA.tokenize(file_of(SMOL)), DATA.stream().tokenize(file_of(SMOL))
    states = json.loads((Path(__file__).parents[1] / "golden/named-states-v1.json").read_text())
    for each, (state, rest) in zip(docs, states, strict=True):
        resumed = loader(each.pack(16).batch(1))
        resumed.load_state_dict(state)
        assert [b["input_ids"][0, : b.lengths.sum()].tolist() for b in resumed] == rest


def test_a_tokenizer_that_transformers_leaves_as_it_is_keeps_its_folder(tmp_path):
    name = "openai-community/gpt2"
    made = DATA.tokenize(file_of(name), out=tmp_path / "ids")
    assert ids_in(DATA.tokenize(name, out=tmp_path / "ids")) == ids_in(made)


@pytest.mark.skipif(transformers.__version__ < "5", reason="it keeps this tokenizer as it is")
def test_a_mixture_takes_one_tokenization_only(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    chats = ph.from_dict({"messages": [turns] * 4}).chat(hub(SMOL))
    plain = DATA.tokenize(file_of(SMOL), out=tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["about"]["vocabulary"] |= {"name": SMOL, "splitting": None}  # As in the first release.
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    for text in (plain, ph.read(tmp_path), ph.read(tmp_path).take(5).stream()):
        with pytest.raises(ph.PipelineError, match="cut the same text into different tokens"):
            ph.mix({"text": text, "chats": chats})
    mixed = ph.mix({"text": DATA.tokenize(SMOL), "chats": chats})
    assert mixed._pipeline.source.info.vocabulary.model["model_type"] == "llama"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A Hub on this machine with one tokenizer. A file may be a status, to be answered with."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    files = {"tokenizer.json": tokenizer.to_str()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = files.get(self.path.rpartition("/")[2], files.get("*", 404))
            body = b"" if isinstance(file, int) else file.encode()
            self.send_response(file if isinstance(file, int) else 200)
            self.send_header("Content-Length", str(len(body)))
            if body:
                self.send_header("X-Repo-Commit", "a" * 40)
                self.send_header("ETag", f'"{abs(hash(body))}"')
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}" + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
    monkeypatch.setitem(sys.modules, "transformers", None)
    yield files
    server.shutdown()
    server.server_close()


def end_id():
    return ph.from_dict({"text": ["a"]}).tokenize("some/model").eos_id


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"eos_token": "<|im_end|>"}),
        ("special_tokens_map.json", {"eos_token": "<|im_end|>"}),
        ("config.json", {"eos_token_id": 3}),
    ],
)
def test_a_file_that_may_name_the_end_token_must_be_reached(mirror, file, settings, status):
    mirror[file] = status
    with pytest.raises(ph.TokenizerError, match=f"its {file} is not on this machine.*{status}"):
        end_id()
    mirror[file] = json.dumps(settings)
    assert end_id() == 3


def test_absent_files_are_remembered_for_a_run_without_the_hub(mirror, monkeypatch):
    assert end_id() == 2
    monkeypatch.setattr("packhorse.text.hub._absent", set())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert end_id() == 2


def test_transformers_is_not_asked_while_the_hub_fails_to_give_the_models_type(mirror, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    mirror.update({"tokenizer_config.json": json.dumps({"eos_token": "<|im_end|>"}), "*": 503})
    with pytest.raises(ph.TokenizerError, match="its config.json is not on this machine"):
        end_id()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert end_id() == 3


def test_settings_that_name_the_end_token_need_no_other_file(mirror):
    mirror.update({"tokenizer_config.json": json.dumps({"eos_token": "<|im_end|>"}), "*": 503})
    assert end_id() == 3
