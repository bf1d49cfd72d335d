"""A device that has little memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocator(TorchDispatchMode):
    """Fails as the CPU's allocator does, on a new tensor of more than `most` numbers."""

    def __init__(self, most=torch.inf):
        super().__init__()
        self.most, self.failures, self.largest = most, 0, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in () if func.is_view else tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                if tensor.numel() > self.most:
                    self.failures += 1
                    torch.empty(2**60, dtype=torch.uint8)
                self.largest = max(self.largest, tensor.numel())
        return result


WIDE = 500


def wide_loss(params, x, y):
    """An example takes a tensor of `WIDE` times its length, and the parameters are few."""
    hidden = (x[..., None] * torch.linspace(-1, 1, WIDE, dtype=x.dtype) * params["scale"]).sin().mean(1)
    logits = hidden.view(len(x), 4, -1).mean(2) @ params["head"]
    return torch.nn.functional.cross_entropy(logits, y)


def wide_task(size=24, length=4):
    generator = torch.Generator().manual_seed(0)
    head, x = (torch.randn(*s, generator=generator, dtype=torch.float64) for s in [(4, 3), (size, length)])
    return {"scale": torch.tensor(2.0, dtype=torch.float64), "head": head}, (x, torch.arange(size) % 3)
