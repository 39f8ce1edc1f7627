import random
import unicodedata

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from packhorse.cleaning import minhash
from packhorse.cleaning.value_hashes import hashes
from packhorse.util import machine

SPACES = " \t\n\u00a0\u200b"
LETTERS = SPACES + "abé\u0301e\u09df\u09af\u09bc\u09cb\u09c7\u09be\ufb01fi각\u1100\u1161\u11a8😀Ａ"


def plain(text):
    return " ".join(unicodedata.normalize("NFKD", text).replace("\u200b", "").split())


def keys(values, kind=None):
    return [each.tolist() for each in hashes(pa.array(values, kind))]


@settings(max_examples=200)
@given(st.lists(st.text(LETTERS, max_size=6), min_size=1, max_size=8))
def test_texts_have_one_hash_just_if_they_normalize_alike(texts):
    texts = [*texts, *map(plain, texts), *(unicodedata.normalize("NFC", each) for each in texts)]
    exact, loose = keys(texts)
    for first, text in enumerate(texts):
        assert (loose[first] == 0) == (not plain(text))
        for second, other in enumerate(texts):
            assert (exact[first] == exact[second]) == (text == other)
            assert (loose[first] == loose[second]) == (plain(text) == plain(other))


def test_long_texts_hash_alike_wherever_their_blocks_of_eight_fall():
    generator = random.Random(0)
    letters = ["a", "B", "~", "\x7f", "\x01", " ", "\n", "\x1f", "\u200b", "é"]
    weights = [20, 20, 2, 1, 1, 8, 2, 1, 0.3, 0.3]
    texts = ["".join(generator.choices(letters, weights, k=n % 70)) for n in range(3000)]
    others = [" " * (n % 9) + plain(text) + "\t" * (n % 2) for n, text in enumerate(texts)]
    exact, loose = keys(texts)
    assert keys(others)[1] == loose == keys(["\u200b".join(text) for text in texts])[1]
    assert len(set(exact)) == len(set(texts))
    assert len(set(loose)) == len(set(map(plain, texts)))


def test_every_character_hashes_as_its_decomposition():
    every = [chr(code) for code in range(0x30000) if not 0xD800 <= code < 0xE000]
    pairs = [(c, d) for c in every if (d := unicodedata.normalize("NFKD", c)) != c and " " not in d]
    composed, decomposed = ([f"a{text}b" for text in side] for side in zip(*pairs, strict=True))
    assert len(pairs) > 16_000
    assert keys(composed)[1] == keys(decomposed)[1]


def test_similar_values_do_not_collide():
    texts = [f"Text number {n}." for n in range(200_000)]
    lists = [[a, b] for a in range(300) for b in range(300)] + [[0], [0, 0, 0]]
    assert all(len(set(each)) == len(texts) for each in keys(texts))
    assert len(set(keys(lists)[0]) - {0}) == len(lists)
    assert len(set(keys([2**60, 2**60 + 1, 0, None, -1])[0])) == 5


def test_a_number_has_one_hash_in_any_type_and_any_slice():
    assert keys([0, 7], pa.uint8()) == keys([-0.0, 7.0]) == keys([0, 7], pa.int64())
    assert keys([[1, 2], [3]], pa.list_(pa.uint16())) == keys([[1.0, 2.0], [3.0]])
    rows = pa.array([{"a": "x y", "b": [1]}, {"a": "x  y", "b": [1]}, {"a": "x y", "b": [2]}, None])
    exact, loose = hashes(rows)
    assert (len(set(exact)), len(set(loose)), loose[3]) == (4, 3, 0)
    assert np.array_equal(hashes(rows[1:])[0], exact[1:])


def test_signatures_estimate_the_share_of_common_runs():
    generator, errors = np.random.default_rng(0), []
    for changed in range(0, 60, 2):
        first = generator.choice(list("abcdefghijকখগঘ中文"), 400)
        second = first.copy()
        second[generator.choice(400, changed, replace=False)] = "z"
        texts = ["".join(first), "".join(second)]
        one, two = ({text[at : at + 5] for at in range(396)} for text in texts)
        signed = minhash.signatures(pa.array(texts, pa.large_string()))
        errors.append((signed[0] == signed[1]).mean() - len(one & two) / len(one | two))
    assert abs(np.mean(errors)) < 0.025
    assert np.std(errors) < 0.06


def test_a_signature_is_compared_with_both_ends_of_its_buckets():
    generator = np.random.default_rng(0)
    signed = 1 + (generator.random((400, minhash.WIDTH)) < 0.4).astype(np.uint8)
    alike = (signed[:, None] == signed).sum(axis=2) >= 75
    expected = list(range(400))
    for band in np.split(signed, 20, axis=1):
        buckets = {}
        for row, key in enumerate(map(bytes, band)):
            bucket = buckets.setdefault(key, [])
            found = [other for other in bucket[:4] + bucket[-4:] if alike[row, other]]
            expected[row] = min([expected[row], *found])
            bucket.append(row)
    assert 100 < len(set(expected)) < 300
    assert minhash.nearest(signed, np.arange(400), 0.62).tolist() == expected


def test_hashes_and_signatures_are_the_same_on_any_number_of_cores(monkeypatch):
    strings = [None if n % 11 == 0 else f"Text {n} é " * (n % 9) for n in range(5001)]
    texts = pa.array(strings, pa.large_string())[3:]
    found = []
    for cores in (1, 3):
        monkeypatch.setattr(machine, "cores", lambda cores=cores: cores)
        found.append([each.tolist() for each in (*hashes(texts), minhash.signatures(texts))])
    assert found[0] == found[1]
    assert found[0][0][::50] == keys(texts.to_pylist()[::50])[0]
