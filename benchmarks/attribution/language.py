"""A small GPT-2 that is trained on the bytes of Python's own help texts. It is for speed alone."""

import copy
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fgrad

TEXTS, QUERIES, LENGTH, VOCABULARY, WIDTH = 1536, 12, 64, 256, 128


class Logits(nn.Module):
    """Two layers of Hugging Face's GPT-2, with `Linear` in place of `Conv1D`, as kronfluence needs it."""

    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel
        from transformers.pytorch_utils import Conv1D

        super().__init__()
        sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": WIDTH, "n_layer": 2, "n_head": 4}
        config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
        self.gpt = GPT2LMHeadModel(config)
        for parent in list(self.gpt.modules()):
            for name, child in parent.named_children():
                if isinstance(child, Conv1D):
                    setattr(parent, name, nn.Linear(child.nx, child.nf))

    def forward(self, ids: Tensor) -> Tensor:
        """(B, T) -> (B, T, VOCABULARY)"""
        return self.gpt(ids).logits


def _trained(model: nn.Module, ids: Tensor, labels: Tensor) -> nn.Module:
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(2):
        for batch in torch.randperm(len(ids)).split(16):
            F.cross_entropy(model(ids[batch]).flatten(0, 1), labels[batch].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


class LanguageTask:
    """Has what `speed` needs of a `Task`. Both sides score through the linear layers of the two blocks."""

    name, scoring_batch_size = "gpt2", 64

    def __init__(self) -> None:
        torch.manual_seed(0)
        text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
        rows = text.unfold(0, LENGTH + 1, LENGTH + 1)
        parts = rows[torch.randperm(len(rows))[: TEXTS + QUERIES]].split([TEXTS, QUERIES])
        self.train, self.queries = ((part[:, :-1].clone(), part[:, 1:].clone()) for part in parts)
        self._model = _trained(Logits(), *self.train).eval()
        self.layers = [
            name
            for name, layer in self._model.named_modules()
            if isinstance(layer, nn.Linear) and ".h." in name
        ]
        self.apply, self.params, self._frozen = fgrad.nn.make_functional(self._model, trainable=self.layers)

    def loss(self, params: dict[str, Tensor], ids: Tensor, labels: Tensor) -> Tensor:
        logits = self.apply(fgrad.merge(params, self._frozen), ids)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    measure = loss

    def module(self) -> nn.Module:
        return copy.deepcopy(self._model)
