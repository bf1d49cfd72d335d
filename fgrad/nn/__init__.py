"""Turn any `torch.nn.Module` into a pure function and dicts of tensors.

:doc:`/docs/how-to/custom-loss` shows the way there and back, and :doc:`/docs/reference/models` lists what a
model may do.

- :func:`make_functional` splits a model into `apply`, `params` and `frozen`.
- :class:`Apply` is the type of `apply`. It sets the mode and the key, and converts to modules and
  checkpoints.
- :func:`init` draws fresh parameters from a key.
"""

from fgrad.nn.functional import Apply, make_functional
from fgrad.nn.initializing import init

__all__ = ["Apply", "init", "make_functional"]
