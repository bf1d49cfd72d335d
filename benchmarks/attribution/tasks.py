"""The models to explain, and the ground truth from retraining them, which is cached under out/."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fgrad
from benchmarks.attribution import datasets
from fgrad.influence import evaluate

CACHE = Path(__file__).parents[2] / "out" / "attribution"

# Apart, so that no retrained model shares its start or its order of examples with the one explained.
TRAINING, SUBSETS, RETRAINING, FLIPS = fgrad.random.split(fgrad.random.key(1), 4)
HALVES = fgrad.random.key(2)

Params = dict[str, Tensor]


def dense(*widths: int) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        nn.Conv2d(1, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 16, 4, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 10),
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    data: Callable[[], tuple[datasets.Pair, datasets.Pair]]
    model: Callable[[], nn.Module]
    batch_size: int
    momentum: float | None = None
    seeds: int = 1
    epochs: int = 20
    learning_rate: float = 0.01
    weight_decay: float = 1e-3
    subsets: int = 100


TASKS = {
    "logistic": Settings(datasets.digits, lambda: dense(784, 10), 32),
    "mlp": Settings(datasets.digits, lambda: dense(784, 128, 64, 10), 64, momentum=0.9, seeds=3),
    "cnn": Settings(datasets.digits, cnn, 64, momentum=0.9, epochs=10, learning_rate=0.03),
    "survey_logistic": Settings(datasets.survey, lambda: dense(46, 2), 32),
    "survey_mlp": Settings(datasets.survey, lambda: dense(46, 64, 32, 2), 64, momentum=0.9, seeds=3),
}


class Task:
    """`loss` is what is trained, weight decay included. `measure` is the cross-entropy alone."""

    layers = None  # that the peers score through: all
    scoring_batch_size = 512

    def __init__(self, name: str, flipped: float = 0.0) -> None:
        self.name, self.settings = name, TASKS[name]
        (x, y), self.queries = self.settings.data()
        labels = _flip(y, flipped)
        self.train, self.is_mislabelled = (x, labels), labels != y
        self.apply, self._template, _ = fgrad.nn.make_functional(self.settings.model().eval())
        self.epochs, self.batch_size = self.settings.epochs, self.settings.batch_size
        self.optimizer = fgrad.optim.sgd(self.settings.learning_rate, self.settings.momentum)
        self.trainer = evaluate.Trainer(
            self.loss,
            self.init,
            self.train,
            optimizer=self.optimizer,
            epochs=self.epochs,
            batch_size=self.batch_size,
        )

    def measure(self, params: Params, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.apply(params, x), y)

    def loss(self, params: Params, x: Tensor, y: Tensor) -> Tensor:
        penalty = sum(p.square().sum() for p in params.values())
        return self.measure(params, x, y) + 0.5 * self.settings.weight_decay * penalty

    def init(self, key: Tensor) -> Params:
        """The distribution that torch gives linear and convolution layers."""
        params = {}
        for index, (name, like) in enumerate(self._template.items()):
            bound = self._template[name.replace("bias", "weight")][0].numel() ** -0.5
            params[name] = fgrad.random.uniform(
                fgrad.random.fold_in(key, index), like.shape, None, -bound, bound
            )
        return params

    def key(self, seed: int = 0) -> Tensor:
        """What `trainer.train` and `trainer.replay` take for the run of `trained(seed)`."""
        return fgrad.random.fold_in(TRAINING, seed)

    def trained(self, seed: int = 0) -> Params:
        """A model trained on all the data."""
        return self._cached(f"params{seed}", lambda: self.trainer.train(key=self.key(seed)))

    def half(self, number: int) -> tuple[Params, datasets.Pair]:
        """A model trained on a half of its own, and that half. Each odd one has what the one before lacks."""
        which, run = fgrad.random.split(fgrad.random.fold_in(HALVES, number // 2))
        kept = evaluate.random_subsets(len(self.train[0]), 1, key=which)[0] ^ bool(number % 2)
        key = fgrad.random.fold_in(run, number)
        params = self._cached(f"half{number}", lambda: self.trainer.train(kept, key=key))
        return params, (self.train[0][kept], self.train[1][kept])

    @functools.cached_property
    def params(self) -> Params:
        return self.trained()

    def module(self) -> nn.Module:
        """The trained model as an ordinary module, for the peers."""
        return self.apply.to_module(self.params)

    @functools.cached_property
    def truth(self) -> dict[str, Tensor]:
        """`subsets`, `(M, N)`, and `measured`, `(M, S, Q)`: the queries' cross-entropy after retraining."""
        return self._cached("truth", self._retrain)

    def lds(self, scores: Tensor, resamples: int = 0) -> evaluate.Estimate:
        return evaluate.lds(scores, self.truth["subsets"], self.truth["measured"], resamples=resamples)

    def _retrain(self) -> dict[str, Tensor]:
        settings = self.settings
        subsets = evaluate.random_subsets(len(self.train[0]), settings.subsets, key=SUBSETS)
        # The same steps as with `loss`, in fewer passes over the parameters.
        optimizer = fgrad.optim.chain(fgrad.optim.add_decayed_weights(settings.weight_decay), self.optimizer)
        trainer = evaluate.Trainer(
            self.measure,
            self.init,
            self.train,
            optimizer=optimizer,
            epochs=self.epochs,
            batch_size=self.batch_size,
        )
        measured = trainer.retrain(subsets, self.queries, seeds=settings.seeds, key=RETRAINING)
        return {"subsets": subsets, "measured": measured}

    def _cached(self, part: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        path = CACHE / f"{self.name}-{self._digest}-{part}.pt"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            # Under another name until complete, so that an interrupted run leaves no broken cache.
            unfinished = path.with_suffix(".partial")
            torch.save(make(), unfinished)
            unfinished.replace(path)
        return torch.load(path)

    @functools.cached_property
    def _digest(self) -> str:
        numbers = {name: value for name, value in vars(self.settings).items() if not callable(value)}
        digest = hashlib.sha256(f"{numbers} {self.settings.model()}".encode())
        for tensor in (*self.train, *self.queries, TRAINING, SUBSETS, RETRAINING):
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()[:12]


@functools.cache
def load(name: str, flipped: float = 0.0) -> Task:
    """The task, with that share of its training labels changed to another class. It trains on first use."""
    if name not in TASKS:
        raise ValueError(f"No task {name!r}. Choose from {', '.join(TASKS)}.")
    return Task(name, flipped)


def _flip(labels: Tensor, share: float) -> Tensor:
    which, how_far = fgrad.random.split(FLIPS)
    classes = int(labels.max()) + 1
    is_flipped = fgrad.random.permutation(which, len(labels)) < round(share * len(labels))
    shift = 1 + fgrad.random.categorical(how_far, torch.zeros(classes - 1), shape=len(labels))
    return torch.where(is_flipped, (labels + shift) % classes, labels)
