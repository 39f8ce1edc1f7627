"""Every limit is in the manual, can be raised, and refuses a huge input in little time and memory."""

import functools
import inspect
import json
import os
import re
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import oversized
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from formats.foreign import writers
from helpers import ROOT, loader, numbers, output_of, python
from oversized import bomb, nested, sparse
from PIL import Image
from scan_files import nifti, voxels
from servers import Handler, serving

import packhorse as ph
from packhorse import limits

DEFAULTS = {
    limit.variable: limit.default
    for limit in vars(limits).values()
    if isinstance(limit, limits.Limit)
} | {
    f"{name}=": argument.default
    for function in (ph.read, ph.stream, ph.volumes)
    for name, argument in inspect.signature(function).parameters.items()
    if re.fullmatch(r"max_\w+_bytes", name)
}


def test_the_manual_has_every_limit_with_its_default():
    page = (
        (ROOT / "docs/reference/formats.md")
        .read_text(encoding="utf-8")
        .partition("\n## Limits\n")[2]
    )
    listed = re.findall(r"^\| `(\S+)` \| ([\d,]+) \|", page, re.M)
    assert {name: int(default.replace(",", "")) for name, default in listed} == DEFAULTS


def write(name, contents):
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)


def rows(path, way=ph.read, **options):
    return lambda **raised: list(way(path, **options, **raised))


# Each case writes an input. It returns the least limit that admits it, and a function that reads it.
CASES = {}


def case(name, *variants):
    def register(function):
        for variant in variants or [()]:
            label = "-".join([function.__name__, *map(str, variant[:1])])
            CASES[label] = name, functools.partial(function, *variant)
        return function

    return register


@case(
    "max_row_bytes=",
    ("a.txt", "a" * 5000, 5000),
    ("a.jsonl", json.dumps({"x": "a" * 4991}) + "\n{}\n", 5000),
    ("a.json", json.dumps([{"x": "a" * 4991}, {}]), 5000),
    ("a.csv", "x,y\n" + "a" * 4998 + ",1\nb,2\n", 5000),
)
def a_row(name, text, size, request):
    write(name, text)
    return size, rows(name)


@case("max_row_bytes=", ("read",), ("stream",))
def a_sample(way, request):
    writers.tar(Path("a.tar"), [{"txt": "a" * 3000, "bin": b"a" * 2000}])
    return 5000, rows("a.tar", getattr(ph, way))


@case("PACKHORSE_MAX_PARQUET_DEPTH")
def a_schema(request):
    oversized.deep_parquet(55)
    return 112, rows("a.parquet", cache=False)


@case("max_block_bytes=")
def a_row_group(request):
    schema = pa.schema([pa.field("x", pa.int64(), nullable=False)])
    pq.write_table(pa.table({"x": range(1000)}, schema), "a.parquet")
    return 8000, rows("a.parquet", cache=False)


@case("max_block_bytes=")
def an_mds_shard(request):
    folder = writers.mds(Path("mds"), {"x": "str"}, [{"x": "a"}], zstd=True)
    index = json.loads((folder / "index.json").read_text())
    return index["shards"][0]["raw_data"]["bytes"], rows(folder)


def served(request, paths):
    server = request.getfixturevalue("server")
    server.files = {path.as_posix(): path.read_bytes() for path in paths}
    return server


@case("max_block_bytes=")
def a_block_at_a_url(request):
    oversized.store(200)
    return 200, rows(f"{served(request, Path('store').iterdir()).url}/store/")


@case("PACKHORSE_MAX_DOWNLOAD_BYTES")
def a_download(request):
    write("a.txt", "a" * 3_000_000)
    server = served(request, [Path("a.txt")])
    server.ranges = False
    return 3_000_000, rows(f"{server.url}/a.txt")


@case("PACKHORSE_MAX_RETRY_SECONDS")
def a_wait(request):
    write("a.txt", "a")
    server = served(request, [Path("a.txt")])

    def read():
        server.refusals = iter([(429, {"Retry-After": "2"})])
        return list(ph.read(f"{server.url}/a.txt"))

    return 2, read


@case("PACKHORSE_MAX_BRACE_PATHS")
def braces(request):
    for name in "012":
        write(f"{name}.txt", name)
    return 3, rows("{0..2}.txt")


@case("max_scan_bytes=")
def a_scan(request):
    return 6 * 5 * 4 * 2, rows([nifti("a.nii", voxels())], ph.volumes)


NRRD = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 1 1 1\nencoding: raw\n"
MHA = "ObjectType = Image\nNDims = 3\nDimSize = 1 1 1\nElementType = MET_UCHAR\n"


@case(
    "PACKHORSE_MAX_SCAN_HEADER_BYTES",
    ("a.nrrd", f"{NRRD}note:={'a' * 50_000}\n\n"),
    ("a.mha", f"{MHA}Note = {'a' * 50_000}\nElementDataFile = LOCAL\n"),
)
def a_scans_header(name, header, request):
    write(name, header + "\1")
    return len(header), rows([name], ph.volumes)


@case("PACKHORSE_MAX_IMAGE_PIXELS")
def an_image(request):
    assert DEFAULTS["PACKHORSE_MAX_IMAGE_PIXELS"] == 2 * Image.MAX_IMAGE_PIXELS
    request.getfixturevalue("monkeypatch").setattr(Image, "MAX_IMAGE_PIXELS", 1)  # To put it back.
    Image.new("L", (21, 11)).save("a.png")
    return 231, rows("a.png")


@case("PACKHORSE_MAX_AUDIO_SAMPLES")
def a_sound(request):
    soundfile.write("a.wav", np.zeros((800, 2)), 8000)
    return 1600, rows("a.wav")


@case("PACKHORSE_MAX_COLUMNS")
def columns(request):
    write("a.csv", "a,b,c\n1,2,3\n")
    return 3, rows("a.csv")


@case("PACKHORSE_MAX_JSON_KEYS", (2,), (1000,))
def keys(lines, request):
    write("a.jsonl", '{"a": 1, "b": 2, "c": 3}\n' * lines)
    return 3, rows("a.jsonl")


@case("PACKHORSE_MAX_EMPTY_CELLS")
def empty_cells(request):
    write("a.jsonl", "".join(f'{{"{n}":1}}\n' for n in range(10, 50)))
    return 40 * 39 - 4 * 40 * 8, rows("a.jsonl")


@case("PACKHORSE_MAX_WORKBOOK_BYTES")
def a_workbook(request):
    oversized.workbook()
    with zipfile.ZipFile("a.xlsx") as archive:
        return sum(len(archive.read(name)) for name in archive.namelist()), rows("a.xlsx")


@case("PACKHORSE_MAX_SHEET_CELLS")
def a_sheet(request):
    oversized.workbook(A9=3, B9=4)
    return 18, rows("a.xlsx")


@case("PACKHORSE_MAX_TAR_HEADER_BYTES")
def a_long_name(request):
    with tarfile.open("a.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("a" * 995 + ".txt"))
    return 1000, rows("a.tar")


@case("PACKHORSE_MAX_JOINED_BYTES")
def a_document_in_several_files(request):
    return 200, rows(writers.llm_c_shards(Path(), [range(1, 100)], 20), eos=writers.EOS)


@case("PACKHORSE_MAX_INDEX_BYTES", ("disk",), ("url",))
def a_manifest(where, request):
    oversized.store()
    path = "store" if where == "disk" else f"{served(request, Path('store').iterdir()).url}/store/"
    return os.path.getsize("store/manifest.json"), rows(path)


@case("PACKHORSE_MAX_INDEX_BYTES")
def an_mds_index(request):
    writers.mds(Path("mds"), {"x": "str"}, [{"x": "a"}])
    return os.path.getsize("mds/index.json"), rows("mds")


@case("PACKHORSE_MAX_INDEX_BYTES")
def a_fitted_file(request):
    ph.Classes(["a"], "x").save("a.json")
    return os.path.getsize("a.json"), lambda: ph.Classes.load("a.json").names


@case("PACKHORSE_MAX_STATE_BYTES", ("dataset",), ("stream",))
def a_state(kind, request):
    batches = (numbers(4) if kind == "dataset" else numbers(4).stream()).batch(2)
    state = loader(batches).state_dict()

    def resume():
        (resumed := loader(batches)).load_state_dict(state)
        return list(resumed)

    return len(state["packhorse"]), resume


@pytest.fixture
def server():
    with serving(Handler) as started:
        yield started


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_limit_has_cases():
    assert {name for name, _ in CASES.values()} == set(DEFAULTS)
    assert set(DEFAULTS) <= {name for name, *_ in FAR.values()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("label", CASES)
def test_a_limit_says_how_to_raise_it_and_then_admits_the_input(label, request, monkeypatch):
    name, make = CASES[label]
    size, read = make(request)

    def under(limit):
        if name.endswith("="):
            return read(**{name[:-1]: limit})
        monkeypatch.setenv(name, str(limit))
        return read()

    with pytest.raises(ph.PackhorseError, match=name):
        under(size - 1)
    assert under(size)


@pytest.mark.slow
@pytest.mark.parametrize("way", [ph.read, ph.stream])
@pytest.mark.parametrize("brackets", [("[", "]"), ('{"x":', "}")])
def test_json_nests_as_deep_as_the_recursion_limit_allows(way, brackets):
    def batch_of(depth):
        write(f"{depth}.jsonl", nested(depth, *brackets))
        return next(iter(loader(way(f"{depth}.jsonl").batch(1))))

    assert batch_of(200)
    for depth in (700, 1200):  # The first can be parsed, and the second can't.
        with pytest.raises(ph.DataError, match="sys.setrecursionlimit"):
            batch_of(depth)
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)
    try:
        assert batch_of(1200)
    finally:
        sys.setrecursionlimit(usual)


@pytest.mark.parametrize("way", [ph.read, ph.stream])
def test_json_just_within_the_recursion_limit_is_refused_with_the_remedy(way):
    for depth in range(sys.getrecursionlimit() - 70, sys.getrecursionlimit()):
        write(f"{depth}.jsonl", nested(depth, "[", "]"))
        with pytest.raises(ph.DataError, match="sys.setrecursionlimit"):
            next(iter(loader(way(f"{depth}.jsonl").batch(1))))


def test_a_store_holds_the_deepest_lists_that_parquet_has_by_default():
    value = oversized.deep_parquet(49)
    assert np.asarray(ph.read("a.parquet")[0]["x"]).tolist() == value


@pytest.mark.parametrize("depth", [64, 70])
def test_lists_too_deep_for_an_array_or_a_store_are_streamed_as_lists(depth, monkeypatch):
    monkeypatch.setenv("PACKHORSE_MAX_PARQUET_DEPTH", "200")
    value = oversized.deep_parquet(depth)
    with pytest.raises(ph.DataError, match=r'"x" is nested too deeply for a store.*ph\.stream'):
        ph.read("a.parquet")[0]
    assert [batch["x"] for batch in loader(ph.stream("a.parquet").batch(1))] == [[value]]


def test_a_whole_number_has_as_many_digits_as_python_allows():
    write("a.jsonl", '{"x": ' + "1" * 4301 + "}")
    with pytest.raises(ph.DataError, match="PYTHONINTMAXSTRDIGITS"):
        ph.read("a.jsonl")
    usual = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(4301)
    try:
        assert ph.read("a.jsonl")[0]["x"] == int("1" * 4301)
    finally:
        sys.set_int_max_str_digits(usual)


def far(name, path, make, *arguments, code="ph.read(path)[0]", room=0):
    """``room`` is for an input that shows its size only as it is read, up to the limit."""
    name = name if re.search("[=.]", name) else f"PACKHORSE_MAX_{name}"
    return name, path, functools.partial(make, *arguments), code, room + 300_000_000


ROW, TEXT, DEEP = "max_row_bytes=", b"a" * 5000, "sys.setrecursionlimit"
SCAN, IN_PLACE = "ph.volumes([path])", "ph.read(path, cache=False)[0]"
FAR = {
    "deep schema": far("PARQUET_DEPTH", "a.parquet", oversized.deep_parquet, 300),
    "sparse text": far(ROW, "a.txt", sparse, "a.txt", TEXT),
    "sparse line": far(ROW, "a.jsonl", sparse, "a.jsonl", b'{"x": "' + TEXT, room=2e9),
    "text bomb": far(ROW, "a.txt.gz", bomb, "a.txt.gz", b"", room=2e9),
    "JSON bomb": far(ROW, "a.json.gz", bomb, "a.json.gz", b'[{"x": "', room=3e9),
    "endless header": far(ROW, "a.csv.gz", bomb, "a.csv.gz", b"x,", room=3e9),
    "open quote": far(ROW, "a.csv.gz", bomb, "a.csv.gz", b'x,y\n1,"', TEXT + b"\n", room=3e9),
    "tar member": far(ROW, "a.tar", oversized.tar_header, "a.txt", tarfile.REGTYPE),
    "tar header": far("TAR_HEADER_BYTES", "a.tar", oversized.tar_header, "a", tarfile.XHDTYPE),
    "Parquet bomb": far(
        "max_block_bytes=", "a.parquet", oversized.repeated_parquet, code=IN_PLACE, room=4e9
    ),
    "MDS shard": far("max_block_bytes=", "mds", oversized.lying_mds),
    "NIfTI": far("max_scan_bytes=", "a.nii", oversized.lying_nifti, code=SCAN),
    "NRRD": far("SCAN_HEADER_BYTES", "a.nrrd", sparse, "a.nrrd", NRRD.encode(), code=SCAN),
    "MHA": far("SCAN_HEADER_BYTES", "a.mha", sparse, "a.mha", MHA.encode(), code=SCAN),
    "image": far("IMAGE_PIXELS", "a.ppm", sparse, "a.ppm", b"P6 100000 100000 255\n"),
    "sound": far("AUDIO_SAMPLES", "a.flac", oversized.lying_flac),
    "columns": far("COLUMNS", "a.csv.gz", bomb, "a.csv.gz", b"", b"a,"),
    "keys": far("JSON_KEYS", "a.jsonl", oversized.many_keys),
    "sparse keys": far(
        "EMPTY_CELLS", "a.jsonl", write, "a.jsonl", "".join(f'{{"{n}":1}}\n' for n in range(9000))
    ),
    "sparse workbook": far("WORKBOOK_BYTES", "a.xlsx", sparse, "a.xlsx", b"PK\3\4"),
    "workbook bomb": far("WORKBOOK_BYTES", "a.xlsx", oversized.lying_workbook),
    "stray cell": far("SHEET_CELLS", "a.xlsx", oversized.stray_cell, b"XFD1048576"),
    "undeclared stray cell": far("SHEET_CELLS", "a.xlsx", oversized.stray_cell, b"C3"),
    "endless document": far(
        "JOINED_BYTES",
        "*.bin",
        lambda: [sparse(f"{n}.bin", b"\1" * (n == 0), 1 << 30) for n in range(3)],
        code='ph.read(path, dtype="uint16", eos=1)[0]',
    ),
    "manifest": far(
        "INDEX_BYTES", "store", oversized.sparse_in, oversized.store, "store/manifest.json"
    ),
    "MDS index": far(
        "INDEX_BYTES", "mds", oversized.sparse_in, oversized.lying_mds, "mds/index.json"
    ),
    "vocabulary": far("INDEX_BYTES", "a.json", sparse, "a.json", code="ph.Vocab.load(path)"),
    "state": far(
        "STATE_BYTES",
        "",
        lambda: None,
        code='ph.Loader(ph.from_tokens([1])).load_state_dict({"packhorse": "[" * 10**9})',
        room=1e9,
    ),
    "download": far(
        "DOWNLOAD_BYTES",
        "{url}/a.txt",
        lambda: None,
        code='next(iter(ph.stream(path, rows="line")))',
    ),
    "long wait": far("RETRY_SECONDS", "{url}/busy.txt", lambda: None),
    "braces": far("BRACE_PATHS", "{{0..999999999999}}.txt", lambda: None),
    "deep lists": far(DEEP, "a.jsonl", lambda: write("a.jsonl", nested(10**7))),
    "endless nesting": far(ROW, "a.json.gz", bomb, "a.json.gz", b"[", b'{"x":', room=3e9),
}

# The cap counts from after the imports, and leaves out files that are mapped to be read.
CAPPED = """
    import resource, sys, time
    import numba, psutil, pyarrow.parquet
    import packhorse as ph

    path, code, room = sys.argv[1:]
    ph.Loader, ph.read, ph.volumes
    cap = psutil.Process().memory_info().data + int(float(room))
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    began = time.process_time()
    try:
        eval(code)
    except ph.PackhorseError as error:
        print(time.process_time() - began, error)
"""


@pytest.mark.slow
@pytest.mark.xdist_group("limits")  # Some take gigabytes, so they take turns.
@pytest.mark.skipif(sys.platform != "linux", reason="only there does RLIMIT_DATA count all memory")
@pytest.mark.parametrize("label", FAR)
def test_a_huge_input_is_refused_in_seconds_under_a_memory_cap(label):
    name, path, make, code, room = FAR[label]
    make()
    with serving(oversized.Endless) as server:
        output = output_of(python(CAPPED, path.format(url=server.url), code, room))
    assert name in output, output
    assert float(output.split()[0]) < 30  # Of processor time, with any compiling.
