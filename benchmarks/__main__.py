import argparse
import compileall
import importlib
import importlib.util
import os
import platform
import sysconfig
import tempfile
import warnings
from pathlib import Path

BENCHMARKS = (
    "raw_text",
    "tokenizers",
    "sentence_pairs",
    "cold_start",
    "warm_start",
    "packed",
    "kept",
    "windows",
    "beyond_memory",
    "prepare_memory",
    "chats",
    "chat_training",
    "pairs",
    "balanced",
    "tables",
    "first_read",
    "buckets",
    "streams",
    "stream_text",
    "stream_s3",
    "stream_memory",
    "stream_shuffle",
    "store_s3",
    "thousand_ranks",
    "audit",
    "cleaning",
    "scale",
    "extremes",
    "light",
    "heavy",
    "sleepy",
    "images",
    "speech",
    "paths_memory",
    "brain_slices",
    "ct_slices",
    "slow_scans",
    "scans_memory",
    "patches",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names", nargs="*", help=f"any of: {', '.join(BENCHMARKS)} (default: all but images)"
    )
    parser.add_argument("--texts", type=Path, help="a folder of texts (default: Python's modules)")
    parser.add_argument("--images", type=Path, help="a folder of JPEG photos (default: made up)")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl (default: made up)")
    parser.add_argument("--sib200", type=Path, help="SIB-200's folder of languages (default: none)")
    parser.add_argument("--scan", type=Path, help="a .nii.gz of a brain (default: made up)")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    stdlib = Path(sysconfig.get_path("stdlib"))
    options.texts = sorted(options.texts.iterdir() if options.texts else stdlib.glob("*.py"))

    warnings.filterwarnings("ignore", "Another Loader")  # Each round makes one, to time that too.
    # As pip has done for the peers. Without it, each new process may compile the source again.
    compileall.compile_dir(Path(importlib.util.find_spec("packhorse").origin).parent, quiet=1)
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        os.environ["PACKHORSE_CACHE"] = str(options.folder / "cache")
        os.environ["PACKHORSE_PROGRESS"] = "0"
        os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
        os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
        for name in options.names or [each for each in BENCHMARKS if each != "images"]:
            importlib.import_module(f"benchmarks.{name}").run(options)


if __name__ == "__main__":
    main()
