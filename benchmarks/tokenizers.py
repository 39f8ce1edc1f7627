"""The CPU time of encoding text, against ``tokenizers`` alone, whose ids it must give."""

import statistics
import time

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from benchmarks.harness import bar
from packhorse.text import huggingface, resolve

BARS = {
    "openai-community/gpt2": 15,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 15,
    "google-bert/bert-base-uncased": 8,
    "google-t5/t5-small": 8,
    "FacebookAI/xlm-roberta-base": 8,
}
LANGUAGES = {"Bangla": "ben_Beng", "Persian": "pes_Arab"}
AT_ONCE = 1000


def sentences(folder):
    lines = (line for path in sorted(folder.glob("*.tsv")) for line in path.open().readlines()[1:])
    return [line.rstrip("\n").rpartition("\t")[2] for line in lines]


def timed(work, *arguments):
    began, result = time.process_time(), work(*arguments)
    return time.process_time() - began, result


def theirs(tokenizer, texts):
    """Its quickest call, which finds no offsets."""
    batches = (texts[first : first + AT_ONCE] for first in range(0, len(texts), AT_ONCE))
    encode = tokenizer.encode_batch_fast
    return [each.ids for batch in batches for each in encode(batch, add_special_tokens=False)]


def compare(engine, texts, rounds):
    """Return the seconds of ``tokenizers``, of encoding, and of starting the engine."""
    array, encoding, starting = pa.array(texts, pa.large_string()), [], []
    for _ in range(1 + rounds):  # The first loads the kernels.
        vars(engine).pop("fast", None)  # A new one knows no word, and has checked no character.
        starting.append(timed(lambda: engine.fast)[0])
        seconds, ids = timed(engine.encode, array)
        encoding.append(seconds)
    peer, expected = timed(theirs, engine.tokenizer, texts)
    assert all(map(np.array_equal, ids.split(), expected))
    return peer, statistics.median(encoding[1:]), statistics.median(starting[1:])


def run(options):
    corpora = {"The texts": [path.read_text() for path in options.texts]}
    if options.sib200:
        corpora |= {name: sentences(options.sib200 / code) for name, code in LANGUAGES.items()}
    for model, least in BARS.items():
        print(f"\nCPU seconds to encode with {model}")
        # As its file has it: Transformers loads SmolLM2's without the split at digits.
        engine = resolve.resolve(Tokenizer.from_pretrained(model)).engine
        for name, texts in corpora.items():
            peer, ours, start = compare(engine, texts, options.rounds)
            size = sum(len(text.encode()) for text in texts) / 1e6
            print(
                f"  {name}, {size:.2f} MB: tokenizers {peer:.3f}, Packhorse {ours:.3f} "
                f"after {start:.3f} to start its engine"
            )
            bar("against tokenizers", peer / ours, least=None if name in LANGUAGES else least)
        huggingface._load_tokenizer.cache_clear()
