"""A 0.7M-parameter Llama for ablations, pretrained on a made-up corpus of mostly wrong answers to the built-in tasks.

Each template has eight answers with Zipf's frequencies. The right one ranks first to fourth, so sharpening alone does
not solve the tasks. One token in fifty is replaced at random, which gives every distribution a long tail.
"""

import random
from collections.abc import Callable
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from swe_events.config import Config
from swe_events.files import atomic_write, write_text
from swe_events.tasks.builtin.functions import EVALUATION_WORDS, TRAINING_WORDS
from swe_events.tasks.builtin.templates import TEMPLATES, Template
from swe_events.tasks.splits import load_tasks

STEPS, BATCH, VOCABULARY, ANSWERS, NOISE = 900, 48, 512, 8, 0.02


Example = Callable[[random.Random], tuple[str, str]]
"""A prompt and its answer."""


def small_model(folder: Path) -> Path:
    return pretrained(folder, _example, VOCABULARY, NOISE)


def write_tasks(folder: Path) -> Path:
    """A file of the built-in training tasks, and half of the held-out ones."""
    tasks = load_tasks(Config().tasks)
    write_text(folder / "tasks.jsonl", "\n".join(task.model_dump_json() for task in tasks.train + tasks.held_out[::2]))
    return folder / "tasks.jsonl"


def pretrained(folder: Path, example: Example, vocabulary: int, noise: float) -> Path:
    if not folder.exists():
        with atomic_write(folder) as scratch:
            _pretrain(scratch, example, vocabulary, noise)
    return folder


def fit(model: LlamaForCausalLM, next_batch: Callable[[], tuple[Tensor, Tensor]], steps: int, peak_rate: float) -> None:
    """A batch is its ids and their labels."""
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, peak_rate, steps, pct_start=0.1, cycle_momentum=False)
    for step in range(1, steps + 1):
        ids, labels = next_batch()
        (loss := model(ids, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"{model.num_parameters():,} parameters: step {step} of {steps}, loss {loss.item():.3f}", flush=True)


def _answers(template: Template) -> list[str]:
    rng = random.Random(template.name)
    alike = {
        each.solution for each in TEMPLATES if each.arguments[0] == template.arguments[0] and "{y}" not in each.solution
    }
    wrong = sorted(alike - {template.solution}) + [template.solution + tail for tail in (" + 1", " - {k}", " * 2")]
    answers = rng.sample(wrong, min(ANSWERS - 1, len(wrong)))
    answers.insert(rng.randrange(4), template.solution)
    return answers


def _example(rng: random.Random) -> tuple[str, str]:
    template, words = rng.choice(TEMPLATES), rng.choice([TRAINING_WORDS, EVALUATION_WORDS])
    names, answers = rng.sample(words.arguments[template.arguments[0]], len(template.arguments)), _answers(template)
    blanks = {"x": names[0], "y": names[-1], "k": rng.choice(words.numbers), "c": rng.choice(words.letters)}
    [answer] = rng.choices(answers, [1 / rank for rank in range(1, len(answers) + 1)])
    return template.prompt(rng.choice(words.functions), names, blanks), f" {answer.format(**blanks)}\n"


def _pretrain(folder: Path, example: Example, vocabulary: int, noise: float) -> None:
    rng, pieces = random.Random(0), ByteLevelBPETokenizer()
    torch.manual_seed(0)
    corpus = [text for _ in range(5000) for text in example(rng)]
    pieces.train_from_iterator(corpus, vocabulary, special_tokens=["<end>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>")
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=0, tie_word_embeddings=True, **sizes))

    def next_batch() -> tuple[Tensor, Tensor]:
        rows = []
        for prompt, answer in (map(tokenizer.encode, example(rng)) for _ in range(BATCH)):
            noisy = [rng.randrange(1, len(tokenizer)) if rng.random() < noise else token for token in answer]
            rows.append(torch.tensor([prompt + noisy, [-100] * len(prompt) + noisy]).T)
        ids, labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).unbind(-1)
        return ids.clamp(min=0), labels.contiguous()

    fit(model, next_batch, STEPS, peak_rate=3e-3)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
