"""A tiny GPT-2 under `transformers.Trainer`."""

import torch

TEXTS = 16


def rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 9, (count,), generator=generator).tolist()
    texts = [torch.randint(1, 12, (length,), generator=generator).tolist() for length in lengths]
    return [{"input_ids": text, "labels": text, "source": "nowhere"} for text in texts]


def collate(rows):
    def padded(name, value):
        tensors = [torch.tensor(row[name]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": padded("labels", -100)}


def gpt(dropout=0.1):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    return GPT2LMHeadModel(config)


def trainer_of(folder, model=None, without=(), kind=None, extras=None, **options):
    """The examples `without` have no labels."""
    from transformers import Trainer, TrainingArguments

    data = rows(TEXTS, 0)
    for number in without:
        data[number]["labels"] = [-100] * len(data[number]["labels"])
    defaults = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "learning_rate": 3e-3}
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments(str(folder), **defaults | quiet | options)
    given = {
        "model": model or gpt(),
        "train_dataset": data,
        "eval_dataset": rows(3, 1),
        "data_collator": collate,
    }
    return (kind or Trainer)(args=arguments, **given | (extras or {}))
