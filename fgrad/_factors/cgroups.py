"""What the memory limits of Linux's control groups leave to this process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")

# By file system: the limit, the use, and the entries of memory.stat that the kernel takes back in need.
_FILES = {
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
}


def free_bytes() -> list[int]:
    """For each limit, on the process's own group or on one further out."""
    found = []
    with contextlib.suppress(OSError):  # there are no control groups
        for kind, folder in _groups():
            limit, use, caches = _FILES[kind]
            with contextlib.suppress(OSError, ValueError):  # this one has no limit
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                rows = map(str.split, (folder / "memory.stat").read_text().splitlines())
                found.append(left + sum(int(value) for name, value in rows if name in caches))
    return found


def _groups() -> Iterator[tuple[str, Path]]:
    own = {}
    for line in (PROCESS / "cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    for line in (PROCESS / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            root, place = mount.split(" ")[3:5]  # a container mounts only its own part of the tree
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
            yield from ((kind, Path(place, path)) for path in (inside, *inside.parents))
