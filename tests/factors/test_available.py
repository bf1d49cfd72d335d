"""What counts as free memory."""

import math

import psutil
import pytest
import torch

import fgrad
from fgrad._dataset.space import Space
from fgrad._factors import cgroups, memory, pages
from fgrad.errors import tolerating
from fgrad.transforms.grad import MarkedCall
from tests.small_memory import Allocator

CPU = torch.device("cpu")


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("memory_", "memory.")).write_text(f"{text}\n")


@pytest.fixture
def process(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    return tmp_path


def test_an_outer_group_of_version_2_counts(process):
    write(process, cgroup="0::/job/step/task", mountinfo=f"1 2 0:3 / {process}/fs rw - cgroup2 cgroup2 rw")
    stat = "anon 500\nactive_file 100\ninactive_file 150\nshmem 40\nslab_reclaimable 10"
    write(process / "fs/job", memory_max=1000, memory_current=900, memory_stat=stat)
    write(process / "fs/job/step", memory_max=800, memory_current=100, memory_stat="anon 100")
    write(process / "fs/job/step/task", memory_max="max", memory_current=100, memory_stat="anon 100")
    assert memory.available(CPU) == 1000 - 900 + 260


def test_a_container_of_version_1_sees_its_group_as_the_root(process):
    mounts = [
        f"1 2 0:3 /docker/a {process}/{name} rw shared:4 - cgroup cgroup rw,{name}"
        for name in ("cpu", "memory")
    ]
    write(process, cgroup="5:cpu:/other\n4:memory:/docker/a\n0::/", mountinfo="\n".join(mounts))
    stat = "inactive_file 1\ntotal_active_file 20\ntotal_inactive_file 30"
    write(process / "memory", memory_limit_in_bytes=1000, memory_usage_in_bytes=700, memory_stat=stat)
    assert memory.available(CPU) == 350


def test_a_system_without_groups_has_its_own_memory(process):
    assert 0 < memory.available(CPU) <= psutil.virtual_memory().total


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("name", "use"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_the_limits_of_the_process_count(name, use):
    own, limit, room = psutil.Process(), getattr(psutil, name), 2**28
    before = own.rlimit(limit)
    own.rlimit(limit, (getattr(own.memory_info(), use) + room, before[1]))
    try:
        assert math.isclose(memory.available(CPU), room, rel_tol=0.1)
        for allocate in torch.empty, pages.allocate:  # and neither's failure passes for one of the user's
            with pytest.raises((RuntimeError, OSError), match="allocate"), tolerating():
                allocate([4 * room], dtype=torch.uint8, device=CPU)
    finally:
        own.rlimit(limit, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_noise_is_drawn_in_pieces_with_the_values_of_one_draw(dtype):
    space = Space(MarkedCall((torch.zeros(300_000, dtype=dtype),), {}))
    sizes = []

    class Words(Allocator):
        def __torch_dispatch__(self, *arguments):
            result = super().__torch_dispatch__(*arguments)
            sizes.extend([result.numel()] if result.dtype == torch.int64 else [])
            return result

    with Words():
        noise = space.noise(2)
    assert torch.equal(noise, fgrad.random.normal(fgrad.random.key(0), (2, space.size), dtype))
    assert max(sizes) < space.size / 2
