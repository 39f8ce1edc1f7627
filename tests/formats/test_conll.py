import gzip

import pytest

import packhorse as ph
from packhorse.io import decoding

SHARED_TASK = """-DOCSTART- -X- -X- O

Ada NNP B-NP B-PER
paid VBD B-VP O
# # B-NP O
5 CD I-NP O

-DOCSTART- -X- -X- O


#  #  B-NP  O
Oslo NNP B-NP B-LOC"""
UNIVERSAL = """# sent_id = 1
# text = del New York
1-2|del|_|_|_|_|_|_|_|_
1|de|de|ADP|_|_|3|case|_|_
2|el|el|DET|_|_|3|det|_|_
2.1|va|ir|VERB|_|_|_|_|0:root|_
3|New York|New York|PROPN|_|_|0|root|_|_

#newpar
1|#|#|SYM|_|_|_|_|_|_

""".replace("|", "\t")


def rows_of(path, **options):
    found = [
        [{name: list(value) for name, value in row.items()} for row in read(path, **options)]
        for read in (ph.read, ph.stream)
    ]
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_shared_task_of_2003(end, tmp_path):
    (path := tmp_path / "eng.train").write_bytes(SHARED_TASK.replace("\n", end).encode())
    first, second = rows_of(path, format="conll")
    assert first == {
        "words": ["Ada", "paid", "#", "5"],
        "pos": ["NNP", "VBD", "#", "CD"],
        "chunks": ["B-NP", "B-VP", "B-NP", "I-NP"],
        "tags": ["B-PER", "O", "O", "O"],
    }
    assert second["words"] == ["#", "Oslo"]
    assert str(ph.read(path, format="conll").origin(1)).endswith("line 11")


def test_two_columns_with_comments_and_hashtags(tmp_path):
    text = "# id = 1\n#fun\tO\nSan José\tB-LOC\n\t\n# id = 2\n#\tO\n1\tO\n"
    (path := tmp_path / "a.iob.gz").write_bytes(gzip.compress(text.encode()))
    assert rows_of(path) == [
        {"words": ["#fun", "San José"], "tags": ["O", "B-LOC"]},
        {"words": ["#", "1"], "tags": ["O", "O"]},
    ]


def test_conllu_has_only_its_words(tmp_path):
    (path := tmp_path / "a.conllu").write_text(UNIVERSAL)
    assert rows_of(path, columns=["words", "upos", "heads"]) == [
        {"words": ["de", "el", "New York"], "upos": ["ADP", "DET", "PROPN"], "heads": [3, 3, 0]},
        {"words": ["#"], "upos": ["SYM"], "heads": [-100]},
    ]
    assert ph.read(path).counts["ranges_and_empty_nodes"] == 2


def test_numbered_words_need_the_names_of_their_fields(tmp_path):
    (path := tmp_path / "a.iob2").write_text("#\tsource\n1\tOslo\tB-LOC\t-\n2\tis\tO\t-\n")
    with pytest.raises(ph.DataError, match=r"line 2.*header="):
        ph.read(path)
    (row,) = rows_of(path, header=["ids", "words", "tags", "other"], columns=["words", "tags"])
    assert row == {"words": ["Oslo", "is"], "tags": ["B-LOC", "O"]}


def test_lines_are_counted_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 1000)
    text = "".join(f"w{n} O\nx B\n\n" for n in range(600))
    (path := tmp_path / "a.conll").write_text(text)
    assert [row["words"] for row in rows_of(path)] == [[f"w{n}", "x"] for n in range(600)]
    (path := tmp_path / "b.conll").write_text(text + "a O\nalone\n")
    with pytest.raises(ph.DataError, match="line 1,802: expected 2 fields"):
        len(ph.read(path))
