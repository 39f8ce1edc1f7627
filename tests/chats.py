"""Small tokenizers, templates in the styles of the main families, and tiny models that see."""

import functools
from itertools import groupby

import numpy as np
import tokenizers
import transformers
from PIL import Image

import packhorse as ph

SPECIALS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|hdr|>", "<|/hdr|>", "<|eot|>", "<|eom|>"),
    *("<turn>", "<end_turn>", "<image>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
]
TEXT = ["What is the sum of two and two?\n\nThe sum is four.\n\n\nuser assistant  model"] * 9

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HEADERS = (
    "{{ bos_token }}{% if tools %}<|hdr|>system<|/hdr|>\n\n{{ tools | tojson }}<|eot|>{% endif %}"
    "{% for m in messages %}<|hdr|>{{ m.role }}<|/hdr|>\n\n{% if 'tool_calls' in m %}"
    "{{ m.tool_calls[0].function | tojson }}<|eom|>{% else %}{{ m.content | trim }}<|eot|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|hdr|>assistant<|/hdr|>\n\n{% endif %}"
)
INSTRUCT = (  # The system prompt moves into the last question.
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
    "{% endif %}{{ m.content }} [/INST]{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>"
    "{% endif %}{% endfor %}"
)
TURNS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
    "{{ raise_exception('System role not supported') }}{% endif %}<turn>"
    "{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
THINKING = (  # Only the last answer has thoughts, if need be empty ones.
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set parts = m.content.split('</think>') %}{% if loop.last %}<think>"
    "{{ parts[0].split('<think>')[-1] if parts[1:] }}</think>\n{% endif %}{{ parts[-1].lstrip() }}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLAIN = (
    "{% for m in messages %}### {{ m.role }}: {{ m.content }} [end]\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant:{% endif %}"
)


def with_images(image):
    """ChatML that takes nothing but lists of parts."""
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}"
    return CHATML.replace("{{ m.content }}", parts.replace("IMAGE", image))


@functools.cache
def _backend(kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(10, 127)), *"éক"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(TEXT, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return backend.to_str()


def tokenizer(template=CHATML, kind="bytes"):
    """It adds a BOS of its own, and pads with its end token."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_backend(kind)),
        chat_template=template,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
    )


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def records(*rows):
    return ph.from_dict({name: [row.get(name) for row in rows] for row in rows for name in row})


def learned(row, model):
    """The text of each run of labels, which must be the tokens themselves."""
    pairs = list(zip(np.asarray(row["input_ids"]).tolist(), row["labels"], strict=True))
    assert all(label in (-100, token) for token, label in pairs)
    runs = groupby(pairs, lambda pair: pair[1] != -100)
    decode = getattr(model, "tokenizer", model).decode
    return [decode([token for token, _ in run]) for kept, run in runs if kept]


def picture(number, height=20, width=30):
    pixels = np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


class _ImagesOnly(transformers.Qwen2VLProcessor):
    """Its video processor would need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        pass


_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 420}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
_SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "image_size": 16}
_SIGHT |= {"num_attention_heads": 2, "patch_size": 4, "initializer_range": 0.2}


def processor(family):
    if family == "llava":
        sides = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
        images, text = transformers.CLIPImageProcessorPil(**sides), with_images("<image>\\n")
        return transformers.LlavaProcessor(
            images, tokenizer(), 4, "default", text, num_additional_image_tokens=1
        )
    if family == "qwen":
        size = {"shortest_edge": 8 * 8, "longest_edge": 40 * 40}
        images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
        text = with_images("<|vision_start|><|image_pad|><|vision_end|>")
        return _ImagesOnly(images, tokenizer(), None, text)
    sides = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**sides)
    return transformers.Idefics3Processor(images, tokenizer(), 4, with_images("<image>"))


def model(family, attention="sdpa"):
    ids = {name: SPECIALS.index(name) for name in SPECIALS}
    if family == "llava":
        config = transformers.LlavaConfig(
            text_config={"model_type": "llama", **_TEXT},
            vision_config={"model_type": "clip_vision_model", **_SIGHT},
            image_token_index=ids["<image>"],
        )
    elif family == "qwen":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        config = transformers.Qwen2VLConfig(
            text_config=_TEXT | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 1},
            vision_config={
                "depth": 1,
                "embed_dim": 16,
                "hidden_size": 32,
                "num_heads": 2,
                "patch_size": 4,
            },
            image_token_id=ids["<|image_pad|>"],
            vision_start_token_id=ids["<|vision_start|>"],
        )
    else:
        kind = transformers.SmolVLMConfig if family == "smolvlm" else transformers.Idefics3Config
        config = kind(
            text_config={"model_type": "llama", **_TEXT},
            vision_config=dict(_SIGHT),
            image_token_id=ids["<image>"],
            scale_factor=2,
            pad_token_id=1,
        )
    return transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation=attention
    )


def pictured(counts):
    """Records with so many images each, of several shapes, and with answers of several lengths."""
    return [
        {
            "messages": turns(
                "<image>" * count + f"What is {n}?", "The sum is" + " four" * (n % 4)
            ),
            "images": [picture(9 * n + k, 8 + 9 * ((n + k) % 4), 30) for k in range(count)],
        }
        for n, count in enumerate(counts)
    ]
