"""kronfluence, dattri and Captum on a task. Scores are `(Q, N)`, and positive for an example that helped."""

import contextlib
import functools
import io
import logging
import tempfile
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.attribution.tasks import Task


class Kronfluence:
    """EK-FAC, fitted once for any number of dampings. Made by `kronfluence`."""

    def __init__(self, task: Task, directory: str) -> None:
        import kronfluence

        class Classification(kronfluence.Task):
            def compute_train_loss(self, batch, model, sample=False):
                logits, labels = model(batch[0]).flatten(0, -2), batch[1].flatten()
                if sample:
                    labels = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
                return F.cross_entropy(logits, labels, reduction="sum")

            def compute_measurement(self, batch, model):
                return self.compute_train_loss(batch, model)

            def get_influence_tracked_modules(self):
                return task.layers

        self._arguments, self._batch_size = kronfluence.ScoreArguments, task.scoring_batch_size
        self._train, self._queries = TensorDataset(*task.train), TensorDataset(*task.queries)
        self._analyzer = kronfluence.Analyzer(
            task.name,
            kronfluence.prepare_model(task.module(), Classification()),
            Classification(),
            cpu=True,
            log_level=logging.ERROR,
            disable_tqdm=True,
            output_dir=directory,
        )
        torch.manual_seed(0)  # it samples labels from the global generator
        self._analyzer.fit_all_factors("ekfac", self._train, per_device_batch_size=self._batch_size)

    def scores(self, damping: float | None = None) -> Tensor:
        name = f"pairwise{damping}"
        self._analyzer.compute_pairwise_scores(
            name,
            "ekfac",
            self._queries,
            self._train,
            per_device_query_batch_size=len(self._queries),
            per_device_train_batch_size=self._batch_size,
            score_args=None if damping is None else self._arguments(damping_factor=damping),
        )
        return self._analyzer.load_pairwise_scores(name)["all_modules"]

    def self_influence(self) -> Tensor:
        self._analyzer.compute_self_scores(
            "self", "ekfac", self._train, per_device_train_batch_size=self._batch_size
        )
        return self._analyzer.load_self_scores("self")["all_modules"]


@contextlib.contextmanager
def kronfluence(task: Task) -> Iterator[Kronfluence]:
    """It keeps its results on disk, and would skip the work if it found those of an earlier run."""
    with tempfile.TemporaryDirectory() as directory:
        yield Kronfluence(task, directory)


def dattri(task: Task, damping: float) -> Tensor:
    """The explicit Hessian of a linear model. A network's is too large for it, so there it uses Arnoldi."""
    from dattri.algorithm.influence_function import IFAttributorArnoldi, IFAttributorExplicit
    from dattri.task import AttributionTask

    model = task.module()

    def loss(params, data):
        return F.cross_entropy(torch.func.functional_call(model, params, data[0]), data[1])

    # Arnoldi takes the roots of the eigenvalues that it keeps, and among 50 or more some were negative.
    kind = IFAttributorExplicit if len(model) == 1 else functools.partial(IFAttributorArnoldi, proj_dim=10)
    attributor = kind(AttributionTask(loss, model, model.state_dict()), regularization=damping)
    # One batch: it would add up the inverses of the batches' Hessians.
    train, queries = (DataLoader(TensorDataset(*data), len(data[0])) for data in (task.train, task.queries))
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bars have no switch
        attributor.cache(train)
        with torch.no_grad():
            return attributor.attribute(train, queries).T


def captum(task: Task) -> Tensor:
    """TracInCP at the last checkpoint, with a rate of 1, which is the product of the gradients."""
    from captum.influence import TracInCP

    tracin = TracInCP(
        task.module(),
        TensorDataset(*task.train),
        checkpoints=["already loaded"],
        checkpoints_load_func=lambda model, path: 1.0,
        loss_fn=nn.CrossEntropyLoss(reduction="sum"),
        batch_size=task.scoring_batch_size,
        sample_wise_grads_per_batch=True,
    )
    return tracin.influence(task.queries).detach()
