"""Users' text stays text, in a real browser and in a real Markdown renderer."""

import base64
import os
import re
from http.server import BaseHTTPRequestHandler

import pytest
from helpers import photos, real, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from servers import serving

import packhorse as ph
from packhorse.messages import printable
from packhorse.reporting.datasheet import literal
from packhorse.reporting.report import report

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PLAIN = {"text", "code_inline", "softbreak"}


@pytest.fixture
def server():
    """A server of the test's own, and what has been asked of it."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            link = self.server.url.replace("://", "://me:hunter2@") + "/b?token=hunter3&n=1"
            body = f'{{"text": "see {link}"}}\n'.encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with serving(Handler) as running:
        yield running.url, asked


def markup(url):
    return (
        f"\"'></title></style></pre></bdi><img src={url}/a onerror=window.ran=1>"
        f"<script>window.ran=1</script>![x]({url}/b) [y]({url}) **z** \\| `\n# h\x1b[2J\u202e"
    )


def hostile(folder, url):
    """The same markup in values, classes, column names, split names, a map's name and the title."""
    text = markup(url)
    name = "<img src=x onerror=window.ran=1>`|**a**\x1b[2J" if os.name == "posix" else "[a](b)`"
    rows = [
        {
            "text": f"{text} {n % 5}",
            text: text[: 10 + n],
            f"{text}!": text * (n % 2),
            "wide": "W" * 900,
        }
        for n in range(8)
    ]
    data = ph.read(write_jsonl(folder / f"{name}.jsonl", rows))

    def mapped(row):
        return row

    mapped.__name__ = text
    splits = {text: data.map(mapped), f"test{text}": data.rename_columns({"wide": "W" * 300})}
    return report(splits, title=text, column="text", label=f"{text}!", loader_seconds=0.01)


def test_markup_is_text_in_the_datasheet(server, tmp_path):
    made = hostile(tmp_path, server[0])
    tokens = MARKDOWN.parse(made.datasheet)
    inner = [child for token in tokens for child in token.children or ()]
    assert not [token for token in tokens if token.type.startswith(("html", "fence", "code"))]
    assert {each.type for each in inner} - PLAIN == {"em_open", "em_close"}
    assert sum(each.type == "em_open" for each in inner) == made.datasheet.count("_Not answered._")
    assert sum(token.tag == "h1" for token in tokens) == 2
    assert printable(markup(server[0])) in [each.content for each in inner]
    for text in (made.datasheet, made.html, repr(made)):
        assert not re.search("[\x1b\u202e]", text)


@settings(max_examples=150, deadline=None)
@given(st.text(" \\`|<>&#;*_[]()!~aস\n\x1b\xa0", min_size=1, max_size=8))
def test_any_text_comes_back_from_a_cell_as_it_was(text):
    *_, first, second = (
        "".join(child.content for child in token.children if child.type in PLAIN)
        for token in MARKDOWN.parse(f"| a | b |\n| --- | --- |\n| {literal(text)} | end |")
        if token.type == "inline"
    )
    assert (first, second) == (printable(text), "end")


def test_no_credentials_are_in_it(server):
    url = server[0].replace("://", "://user:hunter1@") + "/a.jsonl?signature=hunter0"
    for data in (ph.read(url), ph.stream(url)):
        made = report({"train": data, "test": data}, loader_seconds=0)
        (download,) = re.findall('markdown;charset=utf-8;base64,([^"]*)', made.html)
        assert base64.b64decode(download).decode() == made.datasheet
        assert "hunter" not in made.html + made.datasheet
        assert server[0].replace("://", "://***@") + "/b?token=***&amp;n=1" in made.html
        assert "/a.jsonl" in made.datasheet


OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
ACTIVE = """[...document.querySelectorAll('*')].filter(each =>
    each.matches('script, iframe, object, form, img:not([src^="data:image/"])') ||
    each.matches('a:not([href^="#"], [download])') ||
    [...each.attributes].some(attribute => attribute.name.startsWith('on'))).length"""


@pytest.mark.slow
@pytest.mark.parametrize("width", [360, 1400])
def test_nothing_runs_nothing_is_fetched_and_nothing_overflows(browser, server, tmp_path, width):
    url, asked = server
    path = hostile(tmp_path, url).save(tmp_path / "r.html")
    browser.open(path, width)
    assert (browser.requests, asked, browser.seen("Log.entryAdded")) == ([path.as_uri()], [], [])
    assert (browser.value("window.ran"), browser.value(ACTIVE)) == (None, 0)
    assert browser.value(OVERFLOW) == 0
    assert browser.value("document.title") == printable(markup(url))
    for id in ("data", "classes", "order", "audit", "time"):
        assert "</pre></bdi><img src=" in browser.value(
            f"document.getElementById('{id}').innerText"
        )


@pytest.mark.slow
def test_the_policy_alone_would_stop_markup(browser, server, tmp_path):
    url, asked = server
    page = report(ph.from_dict({"x": [1, 2]}), loader_seconds=0).html
    page = page.replace("<main>", "<main>" + markup(url))
    (path := tmp_path / "r.html").write_text(page, encoding="utf-8")
    assert (browser.open(path).value("window.ran"), asked) == (None, [])
    path.write_text(re.sub("<meta http-equiv[^>]*>", "", page), encoding="utf-8")
    assert (browser.open(path).value("window.ran"), asked) == (1, ["/a"])


@pytest.mark.slow
def test_in_a_notebook_it_is_a_sandboxed_frame(browser, server, tmp_path):
    url, asked = server
    made = hostile(tmp_path, url)
    (path := tmp_path / "cell.html").write_text(
        '<meta charset="utf-8">' + made._repr_html_(), encoding="utf-8"
    )
    frame = "document.body.firstChild"
    assert browser.open(path).value("document.body.querySelectorAll('*').length") == 1
    assert browser.value(f"[{frame}.getAttribute('sandbox'), {frame}.contentDocument]") == [
        "",
        None,
    ]
    assert browser.value(f"{frame}.srcdoc").endswith(made.html.partition("</style>")[2])
    assert asked == []


ENDS = """[...document.querySelectorAll('#data .passage > div')].map(line => {
    const text = line.firstChild, range = document.createRange();
    range.setStart(text, 0); range.setEnd(text, 3);
    const start = range.getBoundingClientRect(), box = line.getBoundingClientRect();
    return box.right - start.right < 2 ? 'right' : start.left - box.left < 2 ? 'left' : 'neither';
})"""


@pytest.mark.slow
def test_each_line_begins_on_the_side_of_its_own_script(browser, tmp_path):
    texts = ["این یک جمله است.", "CNN این خبر را تایید کرد.", "এটি একটি বাক্য।", "Hello\nسلام دنیا"]
    path = report(ph.from_dict({"text": texts}), loader_seconds=0).save(tmp_path / "r.html")
    assert browser.open(path).value(ENDS) == ["right", "right", "left", "left", "right"]


@pytest.mark.slow
@pytest.mark.parametrize(("language", "side"), [("pes_Arab", "right"), ("ben_Beng", "left")])
def test_real_text_fits_wide_and_narrow(browser, tmp_path, language, side):
    splits = {n: ph.read(real(f"text/sib200/{language}/{n}.tsv")) for n in ("train", "dev", "test")}
    path = report(splits, loader_seconds=0.01).save(tmp_path / "r.html")
    for width in (360, 1400):
        assert browser.open(path, width).value(ENDS) == [side] * 12
        assert browser.value(OVERFLOW) == 0


@pytest.mark.slow
def test_images_load_and_the_colours_follow_the_readers_scheme(browser, tmp_path):
    data = ph.read(photos(tmp_path / "photos", {"cat": 2}))
    path = report(data, loader_seconds=0).save(tmp_path / "r.html")
    colours = "['color', 'backgroundColor'].map(name => getComputedStyle(document.body)[name])"
    for dark in (False, True):
        found = browser.open(path, 360, dark).value(colours)
        ink, paper = (int(re.search(r"\d+", each)[0]) for each in found)
        assert (ink - paper if dark else paper - ink) > 180
    assert browser.value("[...document.images].map(each => each.naturalWidth)") == [320, 320]
    assert browser.value(OVERFLOW) == 0
