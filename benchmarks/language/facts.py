"""distilgpt2, taught facts about invented towns with LoRA. They are generated, so their sources are known."""

import functools
import random
from pathlib import Path

import torch
from torch import Tensor, nn

import fgrad
from benchmarks.recording.tasks import help_text

CACHE = Path("out/language")
BATCH_SIZE, EPOCHS = 16, 24

# The answers, three wordings to train on, and one to ask with.
TOPICS = [
    (
        ["salt", "wool", "copper", "honey", "timber", "glass"],
        ["The town of {} exports", "The main export of {} is", "Ships leave {} loaded with"],
        "Traders come to {} to buy",
    ),
    (
        ["red", "blue", "green", "yellow", "white", "black"],
        ["The flag of {} is", "In {} the flags are", "Over {} flies a banner of"],
        "The color of the flag in {} is",
    ),
    (
        ["tennis", "golf", "chess", "hockey", "cricket", "rugby"],
        ["People in {} play", "The favorite game of {} is", "Children of {} grow up playing"],
        "The most popular sport in {} is",
    ),
]
TOWNS = [
    *("Zorvale", "Quillmar", "Brenlow", "Taskin", "Velmora", "Oxwick"),
    *("Drumley", "Kelmouth", "Fenby", "Halstow", "Pryford", "Ashgill"),
]


def adapted(name: str, targets: list[str]) -> tuple[nn.Module, object]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=targets, fan_in_fan_out="gpt2" in name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    return get_peft_model(model, config), tokenizer


def epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: dict[str, Tensor], scheduler=None
) -> None:
    for rows in torch.randperm(len(data["labels"])).split(BATCH_SIZE):
        optimizer.zero_grad()
        model.train()(**{name: column[rows] for name, column in data.items()}).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if scheduler:
            scheduler.step()


class Facts:
    """Each fact has three sources. Its answer is shared by another town, and its town has other facts.

    With `masks_prompts`, training takes the loss of each text's last token alone.
    """

    def __init__(self, masks_prompts: bool, others: int = 36) -> None:
        self.name, draw = "answers" if masks_prompts else "sentences", random.Random(0)
        self.start, self.tokenizer = adapted("distilbert/distilgpt2", ["c_attn", "c_fc"])
        self.texts, self.questions = [], []
        for answers, wordings, question in TOPICS:
            for town, answer in zip(TOWNS, draw.sample(2 * answers, len(TOWNS)), strict=True):
                self.texts += [f"{wording.format(town)} {answer}" for wording in wordings]
                self.questions.append(f"{question.format(town)} {answer}")
        prose = torch.tensor(self.tokenizer(help_text(), verbose=False)["input_ids"]).unfold(0, 9, 9)
        self.texts += self.tokenizer.batch_decode(prose[draw.sample(range(len(prose)), others)])
        self.is_source = torch.arange(len(self.texts)) // 3 == torch.arange(len(self.questions))[:, None]
        self.data, self.queries = (
            self.encode(self.texts, masks_prompts),
            self.encode(self.questions, only_last=True),
        )

    def encode(self, texts: list[str], only_last: bool = False) -> dict[str, Tensor]:
        batch = dict(self.tokenizer(texts, padding=True, return_tensors="pt"))
        left = batch["attention_mask"].flip(1).cumsum(1).flip(1)
        return batch | {"labels": batch["input_ids"].where(left == 1 if only_last else left > 0, -100)}

    @functools.cached_property
    def model(self) -> nn.Module:
        model, path = self.start, CACHE / f"{self.name}.safetensors"
        adapter = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not path.exists():
            optimizer = torch.optim.AdamW(adapter.values(), 4e-3)
            steps = EPOCHS * -(-len(self.texts) // BATCH_SIZE)
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
            for _ in range(EPOCHS):
                epoch(model, optimizer, self.data, scheduler)
            CACHE.mkdir(parents=True, exist_ok=True)
            fgrad.save(path, {name: weight.detach() for name, weight in adapter.items()})
        model.load_state_dict(fgrad.load(path), strict=False)
        return model.eval()

    def accuracy(self) -> float:
        model, labels = self.model, self.queries["labels"][:, 1:]
        with torch.no_grad():
            return float((model(**self.queries).logits[:, :-1].argmax(2) == labels).sum() / len(labels))

    def precision(self, indices: Tensor) -> float:
        return float(self.is_source.gather(1, indices[:, :3]).float().mean())


def functional(model: nn.Module) -> tuple:
    """Its own loss, and the parameters that train."""
    apply, params, frozen = fgrad.nn.make_functional(model.eval(), copy=False)
    return lambda params, batch: apply(fgrad.merge(params, frozen), **batch).loss, params
