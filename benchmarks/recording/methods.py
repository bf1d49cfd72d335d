"""The rows of `quality`, and their scores, which are cached under out/."""

import functools
import importlib.util
from pathlib import Path

import torch
from torch import Tensor, nn

import fgrad
from benchmarks.recording import peers
from benchmarks.recording.tasks import Cnn, Language, Task
from benchmarks.recording.truth import CACHE, Truth

# Each method's title, and the tasks that it is for.
METHODS = {
    "recorded": ("fgrad, recorded run", Task),
    "unsmoothed": ("fgrad, recorded run, smoothing=0", Task),
    "fit": ("fgrad, `fit` with its defaults", Task),
    "ekfac": ("fgrad, EK-FAC alone", Language),
    "best": ("fgrad, EK-FAC at its best damping in hindsight", Language),
    "kronfluence": ("kronfluence, defaults", Language | Cnn),
    "bergson": ("bergson, EK-FAC with its defaults", Language),
    "bm25": ("BM25", Language),
}
RECORDED = ("recorded", "unsmoothed")


class Scores:
    """Those of one task. The peers share one trained model."""

    def __init__(self, task: Task, truth: Truth) -> None:
        self.task, self.truth = task, truth

    def cached(self, method: str) -> Tensor | None:
        """Scores that were stored beside other reruns belong to an earlier form of the task."""
        if not self._path(method).exists():
            return None
        scores, changes = fgrad.load(self._path(method))
        return scores if torch.equal(changes, self.truth.changes) else None

    def computed(self, method: str) -> Tensor:
        scores = self._compute(method).detach().float().cpu()
        if scores.shape != (self.truth.changes.shape[1], self.task.size) or not scores.isfinite().all():
            raise ValueError("The scores are not a finite (Q, N) matrix")
        fgrad.save(self._path(method), [scores, self.truth.changes])
        return scores

    def _compute(self, method: str) -> Tensor:
        if method in RECORDED:
            run = self.task.record()
            if method == "unsmoothed":
                run.smoothing = 0
            return run.scores(self.task.queries, self.task.measure)
        if method == "bm25":
            return peers.bm25(self.task)
        if method == "ekfac":
            return self._by_damping[1]
        if method == "best":
            return max(self._by_damping.values(), key=lambda scores: self.truth.lds(scores).value)
        return getattr(peers, method)(self.task, self._model)

    @functools.cached_property
    def _by_damping(self) -> dict[float, Tensor]:
        return peers.ekfac_by_damping(self.task, self._model)

    @functools.cached_property
    def _model(self) -> nn.Module:
        return self.task.train()

    def _path(self, method: str) -> Path:
        return CACHE / f"{self.task.name}-{method}.safetensors"


def is_installed(method: str) -> bool:
    """bergson is not in the `bench` extra, since it asks for bitsandbytes and torchaudio."""
    return method != "bergson" or importlib.util.find_spec("bergson") is not None
