"""Methods that see only the trained model. Scores are `(Q, N)`, and positive for an example that helped."""

import contextlib
import copy
import functools
import io
import logging
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fgrad
from benchmarks.recording.tasks import Digits, Language, Task

# That of the digits' training, which is part of what a contrastive loss means.
BATCH_SIZE = 64
DAMPING_MULTIPLES = (0.1, 10, 100)


def _problem(task: Task, model: nn.Module) -> tuple[tuple, dict, tuple]:
    """The arguments and keywords of `fit`, and the arguments of `scores`."""
    apply, params, frozen = fgrad.nn.make_functional(model.eval())

    def at(params: dict[str, Tensor]):
        return functools.partial(apply, fgrad.merge(params, frozen))

    if isinstance(task, Language):

        def text_loss(params, ids):
            return at(params)(input_ids=ids, labels=ids).loss

        return (text_loss, params, task.ids), {"progress": False}, (task.query_ids,)

    def loss(params, *batch):
        return task.loss(at(params), *batch)

    def measure(params, *query):
        return (task.measure or task.loss)(at(params), *query)

    keywords = {"batch_size": BATCH_SIZE, "progress": False}
    return (loss, params, _digits(task)), keywords, (task.queries, measure)


def fit(task: Task, model: nn.Module) -> Tensor:
    arguments, keywords, asked = _problem(task, model)
    return fgrad.influence.fit(*arguments, **keywords).scores(*asked)


def ekfac_by_damping(task: Task, model: nn.Module) -> dict[float, Tensor]:
    """By the multiple of the automatic damping."""
    arguments, keywords, asked = _problem(task, model)
    blocks = fgrad.curvature.ggn(*arguments, **keywords).ekfac()
    with_blocks = functools.partial(fgrad.influence.fit, *arguments, curvature=blocks, **keywords)
    auto = with_blocks()
    others = {times: with_blocks(damping=times * auto.damping) for times in DAMPING_MULTIPLES}
    return {times: fitted.scores(*asked) for times, fitted in ({1: auto} | others).items()}


def kronfluence(task: Task, model: nn.Module) -> Tensor:
    """EK-FAC, through the linear and convolutional layers that were trained."""
    import kronfluence

    model, is_text = _with_linear_layers(model), isinstance(task, Language)
    layers = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad
    ]

    class Prediction(kronfluence.Task):
        def compute_train_loss(self, batch, model, sample=False):
            inputs, labels = batch
            logits = model(input_ids=inputs).logits[:, :-1].flatten(0, 1) if is_text else model(inputs)
            if sample:
                labels = torch.multinomial(logits.detach().softmax(-1), 1)
            return F.cross_entropy(logits, labels.flatten(), reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return layers

    if is_text:
        train, queries = (TensorDataset(ids, ids[:, 1:]) for ids in (task.ids, task.query_ids))
    else:
        train, queries = (TensorDataset(*data[1:]) for data in (_digits(task), task.queries))
    with tempfile.TemporaryDirectory() as folder:
        analyzer = kronfluence.Analyzer(
            task.name,
            kronfluence.prepare_model(model, Prediction()),
            Prediction(),
            cpu=True,
            log_level=logging.ERROR,
            disable_tqdm=True,
            output_dir=folder,
        )
        torch.manual_seed(0)  # it samples labels from the global generator
        analyzer.fit_all_factors("ekfac", train, per_device_batch_size=BATCH_SIZE)
        sizes = {"per_device_query_batch_size": len(queries), "per_device_train_batch_size": BATCH_SIZE}
        analyzer.compute_pairwise_scores("pairwise", "ekfac", queries, train, **sizes)
        return analyzer.load_pairwise_scores("pairwise")["all_modules"]


def bergson(task: Language, model: nn.Module) -> Tensor:
    """Its `ekfac` command. Of its other methods, the exact one would have to do the training itself."""
    from bergson.cli.commands import Ekfac
    from bergson.config import config
    from bergson.data import load_scores
    from datasets import Dataset
    from tokenizers import Tokenizer
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        model.save_pretrained(f"{folder}/model")
        # It loads a tokenizer even for texts that are tokens already.
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE())).save_pretrained(f"{folder}/model")
        for name, ids in {"train": task.ids, "queries": task.query_ids}.items():
            Dataset.from_dict({"input_ids": ids.tolist()}).save_to_disk(f"{folder}/{name}")
        index = config.IndexConfig(
            f"{folder}/run",
            model=f"{folder}/model",
            data=config.DataConfig(f"{folder}/train"),
            token_batch_size=model.config.n_positions,  # it refuses more, and so its own default
        )
        torch.manual_seed(0)
        Ekfac(
            index,
            config.HessianConfig("kfac", ev_correction=True),
            config.ScoreConfig(),
            config.PreprocessConfig(),
            config.HessianPipelineConfig(config.QuerySetConfig(f"{folder}/queries")),
        ).execute()
        return torch.tensor(load_scores(Path(folder, "run", "scores"))[:]).T


def bm25(task: Language) -> Tensor:
    """The words that a text shares with the query, by bm25s."""
    import bm25s

    def words(ids: Tensor) -> list[list[str]]:
        return bm25s.tokenize([task.decode(row) for row in ids], return_ids=False, show_progress=False)

    index = bm25s.BM25()
    index.index(words(task.ids), show_progress=False)
    return torch.stack([torch.from_numpy(index.get_scores(query)) for query in words(task.query_ids)])


def _digits(task: Digits) -> tuple[Tensor, ...]:
    """The training examples without random shifts, in the same views as the queries."""
    views = [task.images, task.images.roll((2, -1), (2, 3))][: task.views]
    return torch.arange(task.size), *views, task.labels


def _with_linear_layers(model: nn.Module) -> nn.Module:
    """A copy, with `Linear` in place of each `Conv1D` of GPT-2, which kronfluence does not know."""
    from transformers.pytorch_utils import Conv1D

    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Conv1D):
                linear = nn.Linear(child.nx, child.nf).requires_grad_(child.weight.requires_grad)
                linear.load_state_dict({"weight": child.weight.T, "bias": child.bias})
                setattr(parent, name, linear)
    return model
