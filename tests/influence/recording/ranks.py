"""One of two ranks that train together. It fails if the recording differs from real training."""

import copy
import datetime
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fgrad
from tests.influence.recording.loops import Job, N, assert_same_model, entropy, mlp


def own_loop(rank, folder):
    job = Job(lambda: mlp(nn.BatchNorm1d(6), nn.Dropout(0.1)))
    data = TensorDataset(torch.arange(N), *job.data)

    def train(without=(), is_recorded=False):
        model = DistributedDataParallel(copy.deepcopy(job.start))
        optimizer, run = torch.optim.SGD(model.parameters(), 0.1, 0.5), None
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        if is_recorded:
            run = fgrad.influence.record(
                model, optimizer, loader, loss, folder / "own", group=dist.group.WORLD
            )
            loader = run.loader
        torch.manual_seed(rank)
        for epoch in range(6):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                kept = ~torch.isin(batch[0], torch.tensor(without, dtype=torch.int64))
                optimizer.zero_grad()
                loss(model, *(tensor[kept] for tensor in batch)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
        return model.module, run

    def loss(model, _, x, y):
        return entropy(model, x, y)

    queries = torch.arange(3), *job.queries
    model, run = train(is_recorded=True)
    assert_same_model(model, train()[0])
    torch.testing.assert_close(list(run.rerun().parameters()), list(model.parameters()))
    if not rank:
        assert_same_model(run.rerun(), model, 1e-12)
    direction = torch.randn(N, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(run.scores(queries) @ direction, job.slope(run.rerun, direction))
    assert run.check(queries, reruns=3).real.count_nonzero() == 9
    alone = fgrad.influence.record(
        job.start, torch.optim.SGD(job.start.parameters()), DataLoader(data), loss, folder / "own"
    )
    torch.testing.assert_close(alone.scores(queries, reduction="sum"), run.scores(queries, reduction="sum"))
    job.start[2].p = 0.0
    folder = folder / "plain"
    assert_same_model(train(is_recorded=True)[1].rerun(without=[3, 17])[0], train([3, 17])[0][0], 1e-10)


def under_trainer(rank, folder):
    from tests.influence.recording.test_trainer import (
        assert_is_slope,
        assert_same_function,
        recorded,
        trained,
    )
    from tests.influence.recording.trainers import trainer_of

    for averages in (True, False):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "adam_epsilon": 0.01}
        options |= {"average_tokens_across_devices": averages, "ddp_backend": "gloo"}
        run = recorded(trainer := trainer_of(folder, **options), smoothing=0, group=dist.group.WORLD)
        assert trainer.args.world_size == 2
        assert_same_model(trainer.model, trained(trainer_of(folder, **options)))
        assert_same_function(
            run.rerun(without=[3, 7]), trained(trainer_of(folder, without=[3, 7], **options))
        )
        assert_is_slope(run)


if __name__ == "__main__":
    job, rank, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    warnings.simplefilter("error", fgrad.FgradWarning)
    torch.set_num_threads(1)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    dist.init_process_group("gloo", (folder / "store").as_uri(), datetime.timedelta(seconds=120), 2, rank)
    globals()[job](rank, folder)
    dist.destroy_process_group()
