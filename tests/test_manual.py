"""Every block in the manual runs, and prints what the manual shows.

A page's blocks run in order, in one folder. Those in Python share their names, and may use `model`
and `optimizer`. Every URL leads to a server on loopback.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from helpers import ROOT, hub, output_of
from huggingface_hub import constants
from manual import MODELS, PAGES, blocks_in, furnish
from preparing.test_ray import nodes  # noqa: F401
from servers import KEY, SECRET, Handler, Hub, free_ports, s3_server, serving

pytestmark = pytest.mark.slow

WEB = "https://example.org"
SHORTER = {"--seconds 60": "--seconds 1", "--kills 200": "--kills 2"}
# These would install packages or start the tests again, so their calls are noted and then checked.
NOTED = "".join(
    f'{name}() {{ printf "%q " {name} "$@" >> noted; echo >> noted; }}\n'
    for name in ("make", "pip", "pytest", "py")
)


class Reader:
    """Follows a page."""

    def __init__(self, folder, capsys, spellings):
        self.folder, self.capsys, self.spellings = folder, capsys, spellings
        self.names, self.environment = {}, {}

    def follow(self, block):
        code = block.code
        for written, meant in self.spellings.items():
            code = code.replace(written, meant)
        if block.script:
            (self.folder / block.script).write_text(code, encoding="utf-8")
            return ""
        return getattr(self, block.language)(code)

    def python(self, code):
        self.capsys.readouterr()
        exec(code, self.names)
        return self.capsys.readouterr().out

    def sh(self, code):
        if "#SBATCH" in code:  # As an array of two jobs.
            jobs = ({"SLURM_ARRAY_TASK_ID": n, "SLURM_ARRAY_TASK_COUNT": "2"} for n in "01")
            return "".join(self.bash(code, job) for job in jobs)
        return self.bash(code, {})

    def windows(self, code):
        """The same commands, with the programs of this environment."""
        return self.sh(code.replace(".venv\\Scripts\\", "").replace("python -m pip", "pip"))

    def bash(self, code, variables):
        environment = os.environ | self.environment | variables
        environment |= {
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join([*filter(None, [os.getenv("PYTHONPATH")]), str(ROOT)]),
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": str(free_ports(1)[0]),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        (noted := self.folder / "noted").write_text("")
        command = ["bash", "-euo", "pipefail", "-c", NOTED + code]
        output = output_of(command, env=environment, stdin=subprocess.DEVNULL)
        for call in noted.read_text().splitlines():
            check_call(*shlex.split(call))
        return output


def check_call(*words):
    """A command that can't run here names things that exist, and that CI runs itself."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    match words:
        case ["make", target, *settings]:
            recipe = output_of(["make", "--dry-run", target, *settings], cwd=ROOT)
            if target in ("bench", "bench-images"):  # They take an hour, on a quiet machine.
                known = output_of([sys.executable, "-m", "benchmarks", "--help"], cwd=ROOT)
                asked = re.search(r"-m benchmarks(.*)", recipe)[1]
                names = re.sub(r"(--\S+) [^-\s]\S*", r"\1", asked).split()
                assert set(names) <= set(re.findall(r"[\w-]+", known))
            elif target == "demo":  # The page on the command line runs that.
                assert "bin/packhorse demo\n" in recipe
            else:
                assert f"make {target}" in (ROOT / ".ci/run").read_text().splitlines()
        case ["pip", "install", "--group", group]:
            assert group in project["dependency-groups"]
        case ["pip", "install", "--upgrade", "pip"] | ["py", "-m", "venv", ".venv"] | ["pytest"]:
            pass  # The Makefile does the same.
        case ["pip", "install", wanted] | ["pip", "install", "--editable", wanted]:
            extras = re.fullmatch(r"\.(?:\[(.+)\])?", wanted)[1]
            assert set(extras.split(",") if extras else ()) <= set(
                project["project"]["optional-dependencies"]
            )
            assert "make test-install" in (ROOT / ".ci/run").read_text().splitlines()
        case _:
            pytest.fail(f"Nothing checks `{shlex.join(words)}`.")


def shows(printed, shown):
    """Whether the words that are shown were printed, however lines break. "…" stands for any."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("…"))
    return bool(re.search(".*".join(parts), " ".join(printed.split())))


@pytest.fixture
def bucket(tmp_path, tmp_path_factory, monkeypatch):
    """s3://bucket/, which has the corpus."""
    folder = tmp_path_factory.mktemp("s3")
    with s3_server(folder) as (options, system):
        system.makedirs("bucket", exist_ok=True)  # moto keeps its buckets from server to server.
        system.put(str(tmp_path / "corpus/a.jsonl"), "bucket/corpus/a.jsonl")
        keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
        (folder / "credentials").write_text(f"[default]\n{keys}[training]\n{keys}")
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint_url"])
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "credentials"))
        monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
        yield


@pytest.fixture
def web(tmp_path):
    with serving(Handler) as server:
        server.files["orders.csv"] = (tmp_path / "orders.csv").read_bytes()
        yield server


@pytest.fixture
def hub_data(tmp_path, monkeypatch):
    """hf://datasets/me/data. No other host can be looked up meanwhile."""

    def only_loopback(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    with serving(Hub) as server:
        card = {"configs": [{"config_name": "en", "data_dir": "en"}]}
        files = {"en/train.jsonl": (tmp_path / "corpus/a.jsonl").read_bytes()}
        server.commits, server.branches = {"a" * 40: (card, files)}, {"v2": "a" * 40}
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        usual = constants.ENDPOINT  # The variable is read only at the import.
        for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):
            monkeypatch.setattr(
                constants, name, getattr(constants, name).replace(usual, server.url)
            )
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        yield


def reader_of(code, folder, request):
    """One who has the files, servers and model that some code names."""
    monkeypatch, capsys = map(request.getfixturevalue, ("monkeypatch", "capsys"))
    for url in re.findall(r"\w+://\S*", code):
        assert url.startswith(("s3://bucket/", f"{WEB}/", "hf://datasets/me/data"))
    for name in MODELS:
        if name in code:
            hub(name)
    monkeypatch.chdir(folder)
    furnish(folder)
    reader = Reader(folder, capsys, dict(SHORTER))
    if "faults.fuzz" in code:
        pytest.importorskip("atheris")
    if "s3://" in code:
        request.getfixturevalue("bucket")
    if "hf://" in code:
        request.getfixturevalue("hub_data")
    if WEB in code:
        reader.spellings[WEB] = request.getfixturevalue("web").url
    assert not re.search(r"\bray=", code)  # Only the command line is led to the cluster.
    if "--ray" in code:
        monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)  # HOME moves.
        cluster = request.getfixturevalue("nodes")
        reader.environment = cluster.env | {"RAY_ADDRESS": cluster.address}
    if re.search(r"\bmodel\b", code):
        import torch
        import transformers

        config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=2048)
        model = transformers.GPT2LMHeadModel(config)
        reader.names |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.01)}
    return reader


@pytest.mark.parametrize(
    "page", list(filter(blocks_in, PAGES)), ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_the_blocks_of_a_page_run(page, tmp_path, request):
    blocks = blocks_in(page)
    reader = reader_of("".join(block.code for block in blocks), tmp_path, request)
    for block in blocks:
        try:
            printed = reader.follow(block)
            assert shows(printed, block.output), printed
        except Exception as error:
            error.add_note(f"In the block at {page.name}, line {block.line}.")
            raise


def unrun_in(page):
    """The lines of the blocks that are in no language that runs, or are scripts that none starts."""
    blocks = blocks_in(page)
    commands = " ".join(block.code for block in blocks if block.language == "sh").split()
    return [
        block.line
        for block in blocks
        if block.language not in ("python", "sh", "windows")
        or (block.script and block.script not in commands)
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_block_is_run_or_is_output(page):
    assert unrun_in(page) == []


def test_a_block_that_nothing_runs_is_found(tmp_path):
    blocks = ["```sh\nls\n```", "```text\nout\n```", "Words.", "```text\nls\n```", "    ls"]
    (page := tmp_path / "a.md").write_text("\n\n".join([*blocks, "```python\n# a.py\n```"]))
    assert unrun_in(page) == [11, 15, 17]


@pytest.mark.parametrize(
    "code",
    [
        "false | true\ntrue",
        "make nothing",
        "make bench ARGS=nothing",
        "pip install '.[nothing]'",
        "pip install --group nothing",
    ],
)
def test_a_wrong_command_fails(code, tmp_path, request):
    with pytest.raises(AssertionError):
        reader_of(code, tmp_path, request).sh(code)
