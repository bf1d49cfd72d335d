"""Tiny models of transformers in float64, their Trainers, and the plain loop's gradients."""

import copy
import inspect

import torch

from tests.influence.recording.trainers import collate, gpt, rows, trainer_of

WORDS = ["<pad>", "the", "sky", "is", "blue", "grass", "green", "<b>", "$", "sun", "hot", "<mask>"]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", mask_token="<mask>")


def causal():
    """Its own loss would round the logits to float32."""
    model = gpt().double()
    model.loss_function = _next_token_loss
    return model


def _next_token_loss(logits, labels, vocab_size, num_items_in_batch=None, **_):
    losses = torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum"
    )
    return losses / (labels[:, 1:].ne(-100).sum() if num_items_in_batch is None else num_items_in_batch)


def lora():
    from peft import LoraConfig, get_peft_model

    options = {"fan_in_fan_out": True, "init_lora_weights": False, "lora_dropout": 0.1}
    return get_peft_model(causal(), LoraConfig(r=2, task_type="CAUSAL_LM", **options)).double()


def bert(kind="BertForSequenceClassification"):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=12, max_position_embeddings=12, num_labels=3, initializer_range=0.3, **sizes
    )
    return getattr(transformers, kind)(config).double()


def bart():
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = BartConfig(
        vocab_size=12, d_model=8, max_position_embeddings=10, pad_token_id=0, init_std=0.3, **sides
    )
    return BartForConditionalGeneration(config).double()


def classified(count, seed):
    return [{"input_ids": row["input_ids"], "label": n % 3} for n, row in enumerate(rows(count, seed))]


def translated(count, seed):
    pairs = zip(rows(count, seed), rows(count, seed + 10), strict=True)
    return [source | {"labels": target["labels"]} for source, target in pairs]


def trainer_for(task, folder, kind=None, extras=None, **options):
    """With 6 training examples, and 2 queries as its eval_dataset."""
    from transformers import DataCollatorWithPadding

    model, make, collator = {
        "causal": lambda: (causal(), rows, collate),
        "lora": lambda: (lora(), rows, collate),
        "classes": lambda: (bert(), classified, DataCollatorWithPadding(tokenizer())),
        "seq2seq": lambda: (bart(), translated, collate),
    }[task]()
    given = {"train_dataset": make(6, 0), "eval_dataset": make(2, 1), "data_collator": collator}
    return trainer_of(folder, model, kind=kind, extras=given | (extras or {}), **options)


def gradient(trainer, examples):
    """Of the Trainer's own loss of these rows as one batch, by name, and the number of its labels."""
    model = trainer.model.eval()
    model.training = getattr(trainer, "asks_for_the_mode", False)
    batch = trainer.data_collator([{k: v for k, v in row.items() if k != "source"} for row in examples])
    _, items = trainer.get_batch_samples(iter([batch]), 1, "cpu")
    count = batch["labels"].ne(-100).sum() if items is None else items
    smoother = trainer.label_smoother
    if (
        smoother
        and model.can_generate()
        and "num_items_in_batch" not in inspect.signature(smoother).parameters
    ):
        count = batch["labels"][:, 1:].ne(-100).sum()  # that of an older transformers counts for itself
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    loss = trainer.compute_loss(model, copy.copy(batch), num_items_in_batch=items)
    found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, found, strict=True)), float(count)


def products(trainer, queries, scales=None):
    """(Q, N): with each example's gradient weighed by its number of labels, as a mean over tokens has it."""
    asked = [gradient(trainer, [row])[0] for row in queries]
    own = [gradient(trainer, [row]) for row in trainer.train_dataset]
    mean = sum(count for _, count in own) / len(own)

    def product(query, grads):
        return sum((query[name] * g * (scales[name] if scales else 1)).sum() for name, g in grads.items())

    return torch.tensor([[product(q, g) * count / mean for g, count in own] for q in asked])
