"""Tiny random models of Transformers' families, and tokenizers that have their configs beside them."""

import tokenizers
import torch

SIZES = {"vocab_size": 60, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "num_key_value_heads": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
SEEING = {"text_config": SIZES | {"rope_parameters": ROPE}}
SEEING["vision_config"] = {"depth": 1, "embed_dim": 8, "hidden_size": 32, "num_heads": 2}
GRANITE = MAMBA | EXPERTS | {"shared_intermediate_size": 8}

LEAKING = {
    "qwen2_vl": SEEING,
    "granitemoehybrid": GRANITE | {"layer_types": ["mamba", "attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "mamba": {},
    "mpt": {},
    "bloom": {},
    "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
}
ISOLATING = {
    "llama": {},
    "opt": {"ffn_dim": 32},
    "falcon": {"alibi": True},
    "gpt_oss": EXPERTS | {"head_dim": 8, "sliding_window": 4},
    "mixtral": EXPERTS,
    "granitemoehybrid": GRANITE | {"layer_types": ["attention", "attention"]},
}


def tiny(family, head="CausalLM", **settings):
    import transformers

    head = {"modernbert": "MaskedLM", "qwen2_vl": "ImageTextToText"}.get(family, head)
    sizes = {} if "text_config" in settings else SIZES
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def tokenizer_of(model, folder):
    """A folder with a tokenizer of letters, and the model's config."""
    letters = {letter: number for number, letter in enumerate("_^$#abcdefgh")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(letters, "_"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.config.save_pretrained(folder)
    tokenizer.save(f"{folder}/tokenizer.json")
    return str(folder)
