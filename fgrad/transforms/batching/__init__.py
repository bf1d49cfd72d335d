"""What lets ordinary code run under vmap. Importing a module here registers its handlers."""

from fgrad.transforms.batching import (  # noqa: F401
    backward,
    layers,
    lookups,
    losses,
    memory,
    precision,
    recurrent,
    sparse,
    storage,
    values,
)
from fgrad.transforms.batching.watcher import MapWatcher

__all__ = ["MapWatcher"]
