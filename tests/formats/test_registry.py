"""What every entry of the registry of formats must hold to."""

import inspect
import pkgutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

import packhorse as ph
from packhorse.formats import registry
from packhorse.formats.base import Block, Format, ParsedBlock
from packhorse.formats.options import ReadOptions
from packhorse.formats.registry import DEFAULTS, FORMATS, FormatSpec
from packhorse.io.decoding import Decoding, chunks_of


@pytest.mark.parametrize("spec", FORMATS.values(), ids=FORMATS)
def test_what_opens_a_format_takes_its_options(spec):
    assert bool(spec.reader or spec.in_place) != bool(spec.media or spec.boxes)
    if spec.media:
        parameters = inspect.signature(getattr(ph.Dataset, spec.media.operator)).parameters
        own = {name: value for name, value in spec.options.items() if name != "classes"}
        assert {name: parameters[name].default for name in own} == own
    if spec.reader:
        assert isinstance(ReadOptions().reader(spec), Format)
    if spec.in_place:
        parameters = inspect.signature(pkgutil.resolve_name(spec.in_place)).parameters
        assert list(parameters)[1:] == list(spec.options)


def test_no_ending_or_name_is_claimed_twice():
    claims = Counter(
        claim
        for spec in registry._ENTRIES
        for claim in (spec.name, *spec.aliases, *spec.endings.split())
    )
    assert [claim for claim, times in claims.items() if times > 1] == []


def test_an_option_has_one_default_everywhere():
    for spec in FORMATS.values():
        assert spec.options == {name: DEFAULTS[name] for name in spec.options}
    parameters = inspect.signature(ph.read).parameters.values()
    shown = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    assert ReadOptions.of(shown) == ReadOptions()


def test_an_option_of_no_format_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'seperator'"):
        ph.read("a.txt", seperator=",")


@dataclass(frozen=True)
class Words(Format):
    decoding: Decoding
    least: int

    unit = "row"

    @property
    def key(self):
        return f"words({self.decoding.key}, {self.least})"

    def blocks(self, file, columns):
        text = b"".join(chunk for chunk, _ in chunks_of(file, self.decoding)).decode()
        words = [word for word in text.split() if len(word) >= self.least]
        parsed = ParsedBlock(pa.table({"word": words}), np.arange(1, len(words) + 1))
        yield Block(len(text), file.size, lambda: parsed)


@pytest.mark.parametrize("way", [ph.read, ph.stream])
def test_an_entry_is_all_that_a_format_with_a_new_option_needs(way, tmp_path, monkeypatch):
    spec = FormatSpec("words", "words", options={"least": 1}, reader=f"{__name__}:Words")
    monkeypatch.setitem(FORMATS, "words", spec)
    monkeypatch.setitem(DEFAULTS, "least", 1)
    (path := tmp_path / "a.txt").write_text("a bb ccc")
    assert [row["word"] for row in way(path, format="words", least=2)] == ["bb", "ccc"]
    with pytest.raises(ph.PipelineError, match="least= does not apply to text"):
        way(path, least=2)


@pytest.mark.slow
def test_reading_text_imports_no_other_reader(tmp_path):
    (path := tmp_path / "a.txt").write_text("a")
    script = "import sys, packhorse as ph; ph.read(sys.argv[1]); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    modules = set(run.stdout.decode().split())
    assert "packhorse.formats.text" in modules
    assert not modules & {"pyarrow.parquet", "pyarrow.csv", "python_calamine", "PIL", "soundfile"}
