"""Which training examples shaped a prediction, through the chosen parameters."""

from fgrad._dataset.group import RankError
from fgrad.influence import evaluate
from fgrad.influence.fitted import Fitted
from fgrad.influence.fitting import ensemble, fit
from fgrad.influence.from_trainer import from_trainer
from fgrad.influence.indexing import Index, index
from fgrad.influence.loading import load
from fgrad.influence.questions import TopK
from fgrad.influence.ranking import Ranking
from fgrad.influence.recording.checking import Check
from fgrad.influence.recording.replica import ReplayError
from fgrad.influence.recording.run import Run
from fgrad.influence.recording.starting import record
from fgrad.influence.recording.trainer import record_trainer
from fgrad.influence.shading import TokenScores
from fgrad.influence.tracin import tracin
from fgrad.influence.unrolled import Unrolled, unrolled

__all__ = [
    "Check",
    "Fitted",
    "Index",
    "RankError",
    "Ranking",
    "ReplayError",
    "Run",
    "TokenScores",
    "TopK",
    "Unrolled",
    "ensemble",
    "evaluate",
    "fit",
    "from_trainer",
    "index",
    "load",
    "record",
    "record_trainer",
    "tracin",
    "unrolled",
]
