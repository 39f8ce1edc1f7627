"""What Parquet, Arrow, NumPy and tar files and their folders state is applied, or refused."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, write_jsonl

import packhorse as ph
from packhorse.formats import parquet
from packhorse.io.file import find

WAYS = {
    "cached": ph.read,
    "in place": lambda path, **options: ph.read(path, cache=False, **options),
    "streamed": ph.stream,
}
every_way = pytest.mark.parametrize("read", WAYS.values(), ids=WAYS)
TABLE = pa.table({"x": [1, 2, 3], "label": ["a/b é", "c", None], "year": [2020, 2021, 2021]})


def by_x(rows):
    return sorted(rows, key=lambda row: row["x"])


@every_way
def test_folders_give_the_columns_that_pyarrow_finds(tmp_path, read):
    pq.write_to_dataset(TABLE, folder := tmp_path / "lr=0.1" / "data", ["label", "year"])
    for path in (folder, f"{folder}/*/*/*.parquet", sorted(folder.rglob("*.parquet"))):
        assert by_x(read(path)) == TABLE.to_pylist()
    assert list(read(folder / "label=c")) == pq.read_table(folder / "label=c").to_pylist()
    assert list(read(f"{folder}/label=c/*/*")) == [{"x": 2, "label": "c", "year": 2021}]
    assert sorted(row["year"] for row in read(folder, columns="year")) == [2020, 2021, 2021]
    assert [list(row) for row in read(folder, columns=["year", "x"])] == [["year", "x"]] * 3
    assert by_x(read(folder, columns="x")) == [{"x": 1}, {"x": 2}, {"x": 3}]


@pytest.mark.parametrize("read", [ph.read, ph.stream])
@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", '{"x": 1, "own": 0.5}'), ("a.csv", "x,own\n1,0.5\n")]
)
def test_text_files_have_such_columns_too_and_codes_stay_apart(tmp_path, read, name, text):
    for code in ("07", "7"):
        (folder := tmp_path / f"code={code}" / "own=0.50").mkdir(parents=True)
        (folder / name).write_text(text)
    expected = [{"own": 0.5, "code": "07"}, {"own": 0.5, "code": "7"}]
    assert list(read(tmp_path, columns=["own", "code"])) == expected


def test_a_table_whose_log_says_which_files_count_is_refused(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    (tmp_path / "_delta_log").mkdir()
    for path in (tmp_path, tmp_path / "*.parquet"):
        with pytest.raises(ph.DataError, match=r"Delta Lake.*a list of its current files"):
            ph.read(path)
    assert len(ph.read([tmp_path / "a.parquet"])) == 3


def labelled(names, labels=(1, 0)):
    features = {"label": {"_type": "ClassLabel", "names": names}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"label": labels, "x": [1, 2]}, metadata=metadata)


@pytest.mark.slow
@every_way
def test_the_classes_that_datasets_writes_keep_their_names(tmp_path, read):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"label": datasets.ClassLabel(names=["pos", "neg", "none"])})
    datasets.Dataset.from_dict({"label": [1, 0]}, features).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path).classes.names == ["pos", "neg", "none"]


@every_way
def test_ids_of_other_classes_are_not_joined(tmp_path, read):
    pq.write_table(labelled(["pos", "neg"]), tmp_path / "a.parquet")
    pq.write_table(labelled(["neg", "pos"]), tmp_path / "b.parquet")
    assert read(tmp_path / "a.parquet").classes.names == ["pos", "neg"]
    with pytest.raises(ph.DataError, match=r'b\.parquet, column "label".*"neg", "pos".*columns='):
        list(read(tmp_path))
    assert len(list(read(tmp_path, columns="x"))) == 4


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize(("labels", "names"), [([1, 0], ["p", "n"]), (["n", "p"], None)])
def test_arrow_names_the_classes_of_a_column_that_still_has_ids(tmp_path, new, labels, names):
    table = labelled(["p", "n"], labels)
    with new(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    for data in (ph.read(tmp_path), ph.stream(tmp_path)):
        assert (data.classes and data.classes.names) == names


@every_way
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_a_tensor_has_its_shape(tmp_path, read, axes):
    values = np.arange(120).reshape(5, 2, 3, 4)
    order = [axis - 1 for axis in axes[1:]]
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=order)
    flat = pa.FixedSizeListArray.from_arrays(values.ravel(), 24)
    tensors = pa.ExtensionArray.from_storage(kind, flat)
    inside = pa.StructArray.from_arrays([pa.ListArray.from_arrays(range(6), tensors)], ["all"])
    pq.write_table(pa.table({"t": tensors, "s": inside}), tmp_path / "a.parquet", row_group_size=3)
    expected = values.transpose(axes).tolist()
    assert next(iter(loader(read(tmp_path, columns="t").batch(5))))["t"].tolist() == expected
    assert [row["s"]["all"][0] for row in read(tmp_path)] == expected
    assert ph.from_dict(pa.table({"t": tensors[1:]}))["t"].tolist() == expected[1:]


@every_way
def test_a_tensor_of_rays_has_its_shape(tmp_path, read):
    marks = {
        "ARROW:extension:name": "ray.data.arrow_tensor_v2",
        "ARROW:extension:metadata": "[2, 2]",
    }
    schema = pa.schema([pa.field("t", pa.large_list(pa.int64()), metadata=marks)])
    pq.write_table(pa.table([[[1, 2, 3, 4]]], schema=schema), tmp_path / "a.parquet")
    assert list(read(tmp_path)) == [{"t": [[1, 2], [3, 4]]}]


@every_way
def test_what_is_declared_to_be_json_is_parsed(tmp_path, read):
    texts = pa.ExtensionArray.from_storage(pa.json_(), pa.array(['{"a": 1}', '"b"', None]))
    table = pa.table({"one": texts, "some": pa.ListArray.from_arrays([0, 2, 2, 3], texts)})
    pq.write_table(table, tmp_path / "a.parquet")
    expected = [({"a": 1}, [{"a": 1}, "b"]), ("b", []), (None, [None])]
    assert [(row["one"], row["some"]) for row in read(tmp_path)] == expected


@pytest.mark.slow
def test_a_saved_dataset_has_the_json_that_datasets_gives(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"tools": datasets.List(datasets.Json())})
    rows = datasets.Dataset.from_dict({"tools": [[{"a": 1}, {"b": [2]}], []]}, features)
    rows.save_to_disk(tmp_path)
    for data in (ph.read(tmp_path), ph.read(tmp_path, cache=True), ph.from_dict(rows)):
        assert list(data) == list(rows)


def test_arrows_other_encodings_give_their_values(tmp_path):
    table = pa.table(
        {
            "runs": pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"]),
            "truth": pa.Bool8Array.from_storage(pa.array([0, 1, 5], pa.int8())),
        }
    )
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    assert repr(list(ph.read(tmp_path))) == repr(table.to_pylist())
    (tmp_path / "a.arrow").write_bytes((tmp_path / "a.arrow").read_bytes() * 2)
    with pytest.raises(ph.DataError, match="another Arrow stream follows"):
        ph.read(tmp_path)


@every_way
def test_a_page_that_fails_its_checksum_is_refused(tmp_path, read):
    path, options = tmp_path / "a.parquet", {"compression": None, "write_statistics": False}
    pq.write_table(pa.table({"x": ["right"]}), path, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(b"right", b"wrong"))
    with pytest.raises(ph.DataError, match="checksum"):
        list(read(path))


@pytest.mark.parametrize("short", [0, 3000])
@pytest.mark.parametrize("look", [0, 1 << 62])
def test_repeated_values_are_decoded_a_few_at_a_time_and_held_once(
    tmp_path, monkeypatch, short, look
):
    monkeypatch.setattr(parquet, "_WORTH_A_LOOK", look)
    for name in ("_TABLE_BYTES", "_STEP_BYTES"):
        monkeypatch.setattr(parquet, name, 100_000)
    texts = [""] * short + ["a" * 10_000, "b" * 10_000] * 1000
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() for _ in parquet.Parquet().blocks(find(str(path)), None)]
    assert max(held) - before < 8_000_000
    found = [row["text"] for row in ph.stream(path)]
    assert found == texts
    assert len(set(map(id, found))) < 300


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_numpys_names_and_bytes_are_as_numpy_reads_them(tmp_path):
    array = np.array(
        [(1, b"a\0b", "c\0d", 3)], [("温度", "i4"), ("s", "S4"), ("u", "U4"), ("t", "m8[10s]")]
    )
    np.save(tmp_path / "a.npy", array)
    assert ph.read(tmp_path)[0] == dict(zip(array.dtype.names, array[0].tolist(), strict=True))


def test_arrays_that_were_saved_to_one_file_are_not_cut_to_the_first(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, np.arange(3))
        np.save(file, np.arange(3))
    with pytest.raises(ph.DataError, match="goes on after the rows"):
        ph.read(tmp_path)


def test_a_header_is_not_taken_for_token_ids(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4, dtype=np.uint16))
    with pytest.raises(ph.DataError, match=r"a NumPy array.*from_tokens"):
        ph.read(tmp_path / "a.npy", format="bin", dtype="uint16")
    np.array([20240522, 1, *[0] * 300], "<i4").tofile(tmp_path / "hellaswag.bin")
    with pytest.raises(ph.DataError, match=r"evaluation set of llm\.c"):
        ph.read(tmp_path / "hellaswag.bin", dtype="uint16")


def tar_of(path, names, link=None):
    with tarfile.open(path, "w") as archive:
        for name in names:
            (info := tarfile.TarInfo(name)).size = 1
            archive.addfile(info, io.BytesIO(b"a"))
        if link:
            info = tarfile.TarInfo("9.png")
            info.type, info.linkname = link, names[0]
            archive.addfile(info)
    return path


TAR_WAYS = [ph.read, ph.stream, lambda path: ph.read(path, cache=True)]


@pytest.mark.parametrize("read", TAR_WAYS)
def test_a_tar_gives_no_half_rows(tmp_path, read):
    names = ["0.png", "1.png", "0.txt", "1.txt"]
    with pytest.raises(ph.DataError, match=r'"0" are not next to each other.*--sort=name'):
        next(iter(read(tar_of(tmp_path / "a.tar", names))))
    whole = [{"__key__": key, "png": b"a", "txt": "a"} for key in "01"]
    assert list(read(tar_of(tmp_path / "b.tar", sorted(names) * 2))) == whole * 2
    for link in (tarfile.LNKTYPE, tarfile.SYMTYPE):
        with pytest.raises(ph.DataError, match=r'"9\.png" is a link.*--hard-dereference'):
            list(read(tar_of(tmp_path / "c.tar", sorted(names), link)))
    (tmp_path / "d.tar").write_bytes((tmp_path / "b.tar").read_bytes() * 2)
    with pytest.raises(ph.DataError, match=r"another archive follows.*--concatenate"):
        list(read(tmp_path / "d.tar"))


@pytest.mark.parametrize("read", TAR_WAYS)
def test_a_tar_whose_rows_share_no_field_is_refused(tmp_path, monkeypatch, read):
    monkeypatch.setenv("PACKHORSE_MAX_EMPTY_CELLS", "100")
    with pytest.raises(ph.DataError, match="different keys"):
        list(read(tar_of(tmp_path / "a.tar", [f"{n}.v{n}.png" for n in range(400)])))


@pytest.mark.parametrize("read", [ph.read, ph.stream])
@pytest.mark.parametrize("files", [1, 50])
def test_sparse_keys_are_refused_in_one_file_or_many(tmp_path, monkeypatch, read, files):
    monkeypatch.setenv("PACKHORSE_MAX_EMPTY_CELLS", "100")
    for file in range(files):
        write_jsonl(tmp_path / f"{file}.jsonl", [{f"k{n}": 1} for n in range(file, 150, files)])
    with pytest.raises(ph.DataError, match=r"different keys.*columns=.*PACKHORSE_MAX_EMPTY_CELLS"):
        list(read(tmp_path).cache())
    assert len(list(read(tmp_path, columns="k0"))) == 150
