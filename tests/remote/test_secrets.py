"""No password or signature in a URL reaches anything that Packhorse shows or writes."""

import json
import logging
import pickle
import traceback
from pathlib import Path

import pytest
from servers import Handler, serving

import packhorse as ph
from packhorse.messages import described, listing, printable, show

SECRET = "hunter"


def signed(url):
    return url.replace("://", f"://{SECRET}0:{SECRET}1@") + f"?se=2030&sig={SECRET}2&t={SECRET}3"


@pytest.fixture(scope="module")
def server():
    with serving(Handler) as own:
        own.files.update(
            {
                "a.jsonl": b'{"text": "ab"}\n{"text": "cd"}\n',
                "bad.jsonl": b'{"text": "ab"}\n{"text": \n',
                "warns.csv": b"a,b\n" + b"1,2\n" * 30 + b"x,3\n",
                "bad.parquet": b"no parquet",
                "bad.zip": b"no archive",
            }
        )
        yield own


def column(url):
    return ph.from_dict({"image": [url, url], "text": [url, url]})


FAULTS = {
    "a dict of splits": lambda url: ph.read({"train": url}),
    "a dict for a stream": lambda url: list(ph.stream({"train": url}).map(5)),
    "a list with a number": lambda url: ph.read([url, 5]),
    "a Path": lambda url: ph.read(Path(url)),
    "bytes": lambda url: ph.audit(url.encode()),
    "twice": lambda url: ph.read([url, url]),
    "an option": lambda url: ph.read(url, format=url),
    "a format on disk": lambda url: ph.read(url, format="megatron"),
    "absent": lambda url: ph.read(url.replace("a.jsonl", "absent.jsonl")),
    "damaged": lambda url: ph.read(url.replace("a.jsonl", "bad.jsonl")),
    "damaged stream": lambda url: list(ph.stream(url.replace("a.jsonl", "bad.jsonl"))),
    "damaged Parquet": lambda url: ph.read(url.replace("a.jsonl", "bad.parquet"), cache=False),
    "damaged archive": lambda url: ph.read(url.replace("a.jsonl", "bad.zip")),
    "audit": ph.audit,
    "report": lambda url: ph.report({"train": url}),
    "from_dict": ph.from_dict,
    "Loader": ph.Loader,
    "volumes": lambda url: ph.volumes([url]),
    "volumes by load": lambda url: ph.volumes([url], load=str, ids=[url]),
    "fitted": ph.Classes.load,
    "save": lambda url: column("a").save(url),
    "images": lambda url: column(url).images()[0],
    "images on a thread": lambda url: ph.Loader(column(url).images().batch(2), workers=1)[0],
    "images under a root": lambda url: column("a.png").images(root=url)[0],
    "classes": lambda url: column(url).apply(ph.Classes(["a"], "text"))[0],
    "numbers": lambda url: column(url).stack(["text"])[0],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_errors_with_their_notes_and_causes(server, fault):
    with pytest.raises(ph.PackhorseError) as caught:
        FAULTS[fault](signed(f"{server.url}/a.jsonl"))
    error = caught.value
    assert SECRET not in "".join(traceback.format_exception(error)) + repr(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hunter@host/a",
        "https://hunter@host:8080/a",
        "https://me:hunter 2@host/a",
        "https://me:hunter@hunter@host/a",
        "https://me:hunter#hunter?hunter@host/a",
        "s3://hunter:hunter/hunter@host/a",
        "https://host/a?hunterhunter",
        "https://host/a b.csv?sig=hunter",
        "https://host/a?name=a b&X-Amz-Signature=hunter",
        "https://host/a#access=hunter",
        "az://host/a?sv=hunter&sig=1234",
        r"https:\/\/me:hunter@host\/a?code=hunter",
        "https://me:" + "hunter" * 50 + "@host/a?code=" + "hunter" * 50,
    ],
)
def test_each_way_of_spelling_a_secret(url):
    for text in (show(url), show({"a": [url]}), show(Path(url)), listing([url.encode()])):
        assert "hunt" not in text
        assert "1234" not in text
    assert "host" in printable(url)
    assert "hunt" not in described(OSError(url)) + show(" " * 180 + url)


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/a.csv, line 3: found me@example.org",
        "http://host:8080: it was refused. Write to me@example.org",
        "http://[::1]:80/a@b.csv",
        "hf://datasets/me/data@v2/train-?.parquet",
        "https://host/page#section",
        "file:///data/a:b@c",
        r"C:\Users\me@work\a.csv and C:/a:b@c",
        'Is it text? Pass format="text" & tokenizer=.',
    ],
)
def test_what_is_no_secret_stays(text):
    assert printable(text) == text


def test_warnings_logs_reprs_states_and_manifests(server, cache, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("packhorse.io.remote.client.FIRST_WAIT_SECONDS", 0)
    caplog.set_level(logging.DEBUG, "packhorse")
    with pytest.warns(ph.PackhorseWarning) as caught:
        ph.read(signed(f"{server.url}/warns.csv"))
    shown, url = [each.message for each in caught], signed(f"{server.url}/a.jsonl")
    server.faults = iter(["busy"])
    for data in (ph.read(url), ph.stream(url)):
        loader = ph.Loader(data.tokenize("bytes").batch(1), workers=0, tensors="numpy")
        list(loader)
        shown += [data, data._repr_html_(), loader, loader.state_dict(), loader.stats()]
    shown += [ph.read(url).origin(0), ph.read(url).save(tmp_path / "saved")]
    ph.prepare(url, tmp_path / "prepared", tokenizer="bytes")
    rows = ph.from_dict({"image": [url, url, url]}).images().batch(1)
    with pytest.raises(ph.DataError) as error:
        list(ph.Loader(rows, on_error="skip", max_skipped=1, workers=0, tensors="numpy"))
    logging.getLogger("packhorse").info("A library has said: %s", OSError(url))
    assert "trying again" in caplog.text
    assert SECRET not in f"{shown} {caplog.text} {traceback.format_exception(error.value)}"
    for file in (*cache.rglob("*"), *tmp_path.rglob("*")):
        assert SECRET not in str(file)
        assert file.is_dir() or SECRET.encode() not in file.read_bytes()


def test_a_column_of_signed_urls_is_not_shown(server, command, tmp_path):
    url = signed(f"{server.url}/{'long/' * 20}a.png")
    rows = [{"text": "x " * n + url, "label": url, "meta": {"at": [url]}} for n in (0, 0, 70, 140)]
    (path := tmp_path / "urls.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = ph.read(path)
    made = ph.report({"train": data, "test": data}, loader_seconds=0, tokenizer="bytes")
    assert "leaks" in made.audit
    shown = [made.html, made.datasheet, made.audit.to_dict(), str(made.audit), data._repr_html_()]
    shown += [made.audit._repr_html_(), ph.Classes.fit(data), command("inspect", path)]
    shown += [command("inspect", path, "--json"), command("audit", path, "--json")]
    assert [at for at, each in enumerate(shown) if SECRET in str(each)] == []
    assert data[0]["text"] == url
