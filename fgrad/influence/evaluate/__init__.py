"""Test influence scores against real retraining.

Small models retrain many at a time under `vmap`. The measures take any tensors or NumPy arrays, so they also
judge your own retraining and the scores of other libraries. See :doc:`/docs/how-to/check-scores`.

- Choose subsets of the data: :func:`random_subsets` and :func:`leave_one_out_subsets`.
- Retrain on them: :class:`Trainer`.
- Compare with the scores: :func:`lds` and :func:`leave_one_out`. :func:`mislabel_auc` needs no retraining.
- Results: :class:`Estimate` and :class:`LeaveOneOut`.
"""

from fgrad.influence.evaluate.agreement import Estimate, LeaveOneOut, lds, leave_one_out, mislabel_auc
from fgrad.influence.evaluate.retraining import Trainer, leave_one_out_subsets, random_subsets

__all__ = [
    "Estimate",
    "LeaveOneOut",
    "Trainer",
    "lds",
    "leave_one_out",
    "leave_one_out_subsets",
    "mislabel_auc",
    "random_subsets",
]
