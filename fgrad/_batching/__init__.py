"""What lets ordinary code run under vmap. Importing a module here registers its handlers."""

from fgrad._batching import (
    backward,  # noqa: F401
    layers,  # noqa: F401
    lookups,  # noqa: F401
    losses,  # noqa: F401
    memory,  # noqa: F401
    precision,  # noqa: F401
    recurrent,  # noqa: F401
    sparse,  # noqa: F401
    storage,  # noqa: F401
    values,  # noqa: F401
)
from fgrad._batching.watcher import MapWatcher

__all__ = ["MapWatcher"]
