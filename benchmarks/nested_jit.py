"""What `jit` gains under plain autograd and inside `grad`: `python -m benchmarks.nested_jit`."""

import torch
import torch.nn.functional as F
from torch import nn

import fgrad
from benchmarks.timing import interleaved, machine, markdown


class Gated(nn.Module):
    """A residual block with an RMS norm and a gate, as in Llama."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x):
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.scale
        gate, value = self.up(normed).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def ratios(model):
    """The uncompiled time over the compiled one, at batch 64."""
    x, y = torch.randn(64, 32), torch.randint(10, (64,))
    apply, params, _ = fgrad.nn.make_functional(model)

    def by_autograd(compiler):
        loss = compiler(lambda x, y: F.cross_entropy(model(x), y))
        return lambda: (model.zero_grad(), loss(x, y).backward())

    def by_grad(compiler):
        gradient = fgrad.grad(compiler(lambda params, x, y: F.cross_entropy(apply(params, x), y)))
        return lambda: gradient(params, x, y)

    for step in by_autograd, by_grad:
        times = interleaved({"eager": step(lambda f: f), "jit": step(fgrad.jit)}, seconds=2)
        before, after = times["eager"] * 1e3, times["jit"] * 1e3
        yield f"{before / after:.2f} ({before:.2f} to {after:.2f} ms)"


def main():
    torch.manual_seed(0)
    models = {
        "MLP, 32-64-64-10": nn.Sequential(
            nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)
        ),
        "4 gated blocks of width 32": nn.Sequential(*(Gated(32) for _ in range(4)), nn.Linear(32, 10)),
    }
    rows = [[name, *ratios(model)] for name, model in models.items()]
    print(machine(), markdown(["Speed-up", "`jit(f)(x).backward()`", "`grad(jit(f))`"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
