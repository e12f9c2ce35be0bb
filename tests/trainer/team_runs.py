"""What the tests of teams and of pipelines run."""

from examples_and_losses import write_examples
from small_models import LLAMA
from trainer_job import SMALL_MODEL, column

# Sizes that 2, 3 and 4 ranks divide, but for the vocabulary and the key-value heads.
GPT2 = {**SMALL_MODEL, "vocab_size": 257, "n_embd": 48, "n_head": 12}
GROUPED = {
    **LLAMA,
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 60,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
# Each step is a whole epoch, so that the layout does not change what is in it.
FLAGS = [
    "--model=base",
    "--data=a.bin,b.bin",
    "--val_data=a.bin,b.bin",
    "--deal=files",
    "--batch_size=2",
    "--accumulate=9",
    "--epochs=3",
    "--optimizer=sgd",
    "--lr=0.05",
    "--clip=1",
]


def layout(context, tensor):
    return [f"--context_parallel={context}", f"--tensor_parallel={tensor}"]


def write_data(folder):
    return write_examples(folder / "a.bin", [12, 3, 16, 2, 9]) + write_examples(
        folder / "b.bin", [7]
    )


def losses_in(metrics):
    return column(metrics, "loss") + column(metrics, "val_loss")
