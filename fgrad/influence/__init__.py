"""Find out which training examples shaped a prediction.

A score is the predicted change of a query's measurement, usually its loss, if one training example is
removed. :doc:`/docs/how-to/choose-a-method` says which of these functions suits your case.

- From a trained model: :func:`fit`, which gives a :class:`Fitted`. :func:`from_trainer` makes its arguments
  from a `transformers.Trainer`, and :func:`load` reads a stored fit.
- From several models or checkpoints: :func:`ensemble` and :func:`tracin`.
- Through your own training run: :func:`record` and :func:`record_trainer`, which give a :class:`Run`.
- Through a run that fgrad trains: :func:`unrolled`, which gives an :class:`Unrolled`.
- For many queries: :func:`index`, which gives an :class:`Index`.
- Results: :class:`TopK`, :class:`Ranking`, :class:`TokenScores` and :class:`Check`.
- Errors: :class:`ReplayError` and :class:`RankError`.
- To test scores against retraining: :mod:`fgrad.influence.evaluate`.
"""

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
