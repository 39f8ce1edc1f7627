"""A step that draws random numbers, as the library's own may: its draws belong to the visit."""

from dataclasses import dataclass

import numpy as np
import pytest
from helpers import loader

import packhorse as ph
from packhorse.media.decoder import GENERATOR, Decoder
from packhorse.sources.steps import Step


@dataclass(frozen=True)
class Noise(Step):
    inputs: tuple[str, ...]
    random = "noise"

    def __call__(self, columns, rows):
        return {self.inputs[0]: np.array([each.random() for each in rows.generators()])}

    def output(self, given):
        return given

    def key(self, source):
        return "Noise"

    def describe(self):
        return "replaced by noise"


def noisy(data=None):
    data = (
        ph.from_dict({"n": range(24), "x": np.zeros(24), "y": np.zeros(24)})
        if data is None
        else data
    )
    return data._derive(Noise(("x",)))._derive(Noise(("y",)))


def drawn(batches, name="x"):
    return {n: x for b in batches for n, x in zip(b["n"].tolist(), b[name].tolist(), strict=True)}


def test_the_draws_change_with_the_epoch_the_row_and_the_step_but_not_with_the_ranks():
    batches = noisy().shuffle(seed=1).batch(4)
    own = loader(batches)
    first, second = drawn(own), drawn(own)
    values = [*first.values(), *second.values(), *drawn(loader(batches), "y").values()]
    assert len(set(values)) == 3 * 24
    ranks = [loader(batches, rank=rank, world_size=3) for rank in range(3)]
    assert drawn(batch for each in ranks for batch in each) == first
    assert drawn(loader(noisy().shuffle(seed=1).batch(5), workers=2, executor="threads")) == first


def test_a_stream_draws_anew_in_each_epoch_too():
    own = loader(
        noisy(ph.from_dict({"n": range(9), "x": [0.0] * 9, "y": [0.0] * 9}).stream()).batch(3)
    )
    assert len({*drawn(own).values(), *drawn(own).values()}) == 18


@pytest.mark.parametrize("keep", [lambda d, _: d.cache(), lambda d, folder: d.save(folder / "s")])
def test_one_draw_is_never_kept_for_every_epoch(keep, tmp_path):
    with pytest.raises(ph.PipelineError, match="The noise is random, so .* would fix one draw"):
        keep(noisy(), tmp_path)


def test_an_audit_looks_beneath_the_noise():
    rows = ph.from_dict({"x": np.arange(200.0) + 0.5, "y": np.arange(200.0) * 1.5})
    found = ph.audit({"train": noisy(rows).select(range(1, 200)), "test": noisy(rows).take(20)})
    assert [each.count for each in found if each.check == "leaks"] == [19]


@dataclass(frozen=True)
class OneByte(Decoder):
    noun, random = "file", "random byte"
    output, describe, options = Noise.output, Noise.describe, dict

    def decode(self, stream, row):
        stream.seek(row[GENERATOR].integers(256))
        return stream.read(1)[0]


def test_a_random_decoder_gets_a_generator_for_each_row():
    data = ph.from_dict({"n": range(24), "x": [bytes(range(256))] * 24})._derive(
        OneByte(("x",), None)
    )
    own = loader(data.batch(4))
    first, second = drawn(own), drawn(own)
    assert first != second
    assert len(set(first.values())) > 12
    assert drawn(loader(data.batch(7))) == first
