"""The pipelines of the states in chat-states-v1.json, each of which was saved after two batches."""

import tokenizers
import transformers
from helpers import write_jsonl

import packhorse as ph

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
KEYS = {
    "plain": {},
    "weighted": {"weight": 0},
    "masked": {"loss_mask": 0},
    "relabelled": {"loss_mask": 0},
}


def model():
    words = ["</s>", "user", "assistant", "a", "b", "?"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(words, range(6), strict=True)), "?")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, eos_token="</s>"
    )


def batches(folder, kind, opened):
    """Every third answer has the keys of that kind. Only a relabelled chat has a second one."""
    second = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "a"}]
    rows = [
        {
            "messages": [
                {"role": "user", "content": "a " * (1 + n % 5)},
                {"role": "assistant", "content": "b", **(KEYS[kind] if n % 3 == 0 else {})},
                *(second if kind == "relabelled" else []),
            ]
        }
        for n in range(30)
    ]
    data = getattr(ph, opened)(write_jsonl(folder / f"{kind}.jsonl", rows))
    return data.chat(model()).pack(24).batch(1)
