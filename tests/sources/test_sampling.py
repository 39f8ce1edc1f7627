import numpy as np
import pytest
from helpers import loader

import packhorse as ph


def test_labels_in_an_array_of_texts_become_class_ids():
    data = ph.from_dict({"x": [0.5, 1.5], "topic": np.array(["sport", "art"])})
    assert loader(data.batch(2, labels="topic"))[0]["labels"].tolist() == [1, 0]


def test_text_labels_are_found_in_a_mixture_whose_first_source_has_numbers():
    ids, names = (ph.from_dict({"topic": [value] * 50}) for value in (3, "art"))
    mixed = ph.mix({"ids": ids, "names": names}, weights={"ids": 1, "names": 20})
    assert next(iter(mixed))["topic"] == "art"
    with pytest.raises(ph.PipelineError, match="classes can't be known"):
        mixed.batch(2, labels="topic")
