"""Fixtures: a model with a tokenizer, and tokenise.py run on it in this process."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from trainer_job import SMALL_MODEL, write_text
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SCRIPT = Path(os.environ["TOKENISE"]).absolute()
sys.path.append(str(SCRIPT.parent))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A small GPT-2 whose tokenizer marks the start of a text, and has a chat template."""
    folder = tmp_path_factory.mktemp("base")
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet
    )
    core.train_from_iterator([write_text(folder / "words", 500).decode()], trainer)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>a:{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        **{**SMALL_MODEL, "vocab_size": 300, "n_positions": 32, "initializer_range": 0.3}
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def tokenise(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["tokenise", f"--model={base}", "--output=out.bin", *arguments]
        )
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return np.fromfile("out.bin", np.uint16).tolist()

    return run
