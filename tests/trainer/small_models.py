"""A small model of each family, with random weights, as transformers saves it."""

import copy

import torch
from trainer_job import SMALL_MODEL
from transformers import AutoConfig, AutoModelForCausalLM

LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "max_position_embeddings": 16,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 20.0}
GROUPED = {**LLAMA, "num_key_value_heads": 2}
GEMMA = {**GROUPED, "head_dim": 8, "sliding_window": 3, "query_pre_attn_scalar": 5}
YARN = {
    "rope_type": "yarn",
    "factor": 2.0,
    "original_max_position_embeddings": 8,
    "rope_theta": 30.0,
}
MODELS = {
    "gpt2": SMALL_MODEL,
    "llama": LLAMA,
    "tied": {
        **LLAMA,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "pad_token_id": ord(" "),
        "rope_parameters": {
            "rope_type": "llama3",
            "original_max_position_embeddings": 15,
            **LLAMA_3,
        },
    },
    "biased": {
        **LLAMA,
        "num_key_value_heads": 1,
        "head_dim": 6,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
    },
    "mistral": {**GROUPED, "model_type": "mistral", "sliding_window": 3},
    "qwen2": {
        **GROUPED,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
        "rope_parameters": {**YARN, "truncate": False, "beta_fast": 2, "beta_slow": 0.1},
    },
    "qwen3": {
        **GROUPED,
        "model_type": "qwen3",
        "head_dim": 16,
        "tie_word_embeddings": True,
        "rope_parameters": YARN,
    },
    "gemma2": {
        **GEMMA,
        "model_type": "gemma2",
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {
        **GEMMA,
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
        },
    },
}


def make(folder, name, dtype=torch.float32, **saving):
    """Takes a name in MODELS, or settings. Returns the model as it was stored, in fp32."""
    settings = MODELS[name] if isinstance(name, str) else name
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(settings)))
    # Fresh biases and norms are all alike, so mixing them up would not show.
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    model.to(dtype).save_pretrained(folder, **saving)
    # Only eager attention has Gemma 2's soft cap.
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def open_folder(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    assert model.dtype == dtype
    return model
