"""What `fgrad._torch` assumes of torch. After a new release, a failure here names the place to change."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from fgrad import _torch
from fgrad._torch import adjustments, frames, messages, patches
from fgrad._torch.calls import getter
from fgrad.errors import is_out_of_memory


class Noting(TorchFunctionMode):
    def __init__(self, note):
        self.note, self.notes = note, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.notes.append(self.note(func))
        return func(*args, **(kwargs or {}))


def draws():
    with _torch.draws_refused():
        torch.rand(2)


def has_no_tangent_rule():
    with forward_ad.dual_level():
        torch.cdist(forward_ad.make_dual(torch.eye(2), torch.eye(2)), torch.eye(2), p=3)


@pytest.mark.parametrize(
    ("recognises", "fail"),
    [
        (messages.is_refused_draw, draws),
        (messages.lacks_forward_rule, has_no_tangent_rule),
        (messages.lacks_batch_statistics, lambda: nn.BatchNorm1d(2)(torch.ones(1, 2))),
        (is_out_of_memory, lambda: torch.empty(2**60, dtype=torch.uint8)),
    ],
)
def test_errors_are_known_by_their_text(recognises, fail):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        fail()
    assert recognises(caught.value)
    assert not recognises(RuntimeError("another error"))


def test_the_weight_of_an_l1_loss_is_found_on_the_stack():
    weight = torch.ones(2)
    with Noting(lambda func: frames.dropped_weight()) as mode:
        F.l1_loss(weight, weight, weight=weight)
    assert mode.notes[0] is weight


def test_a_mode_sees_the_parts_of_an_opened_function():
    logits = torch.zeros(2)
    with Noting(lambda func: func) as mode:
        frames.body_of(F.gumbel_softmax)(logits)
    assert torch.Tensor.exponential_ in mode.notes
    assert F.gumbel_softmax not in mode.notes


def test_the_stack_tells_who_asks_about_a_tensor():
    layer = nn.Linear(1, 1, bias=False)
    with Noting(lambda func: func == getter("requires_grad") and frames.is_asked_by_machinery(func)) as mode:
        assert layer.weight.requires_grad
        torch.utils.checkpoint.check_backward_validity([layer.weight])
    assert mode.notes[0] is False
    assert True in mode.notes


def test_the_stack_tells_whether_a_function_runs():
    seen = []

    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(frames.is_inside_function())
            return x

    def routed_apply(function):
        function.apply(torch.ones(1))

    routed_apply(Asking)
    Asking.apply(torch.ones(1))
    assert seen == [True, False]


def test_an_encoder_without_a_graph_gives_zeros_at_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    x, padding = torch.randn(1, 3, 4), torch.tensor([[False, False, True]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        for _, adjust in adjustments.adjustments(encoder, lambda parameter: False):
            adjust(encoder)
        torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), expected)
    assert not expected[0, 2].any()


@pytest.mark.parametrize("has_own_switch", [True, False])
def test_the_compiler_can_be_switched_off(has_own_switch, monkeypatch):
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    if not has_own_switch:
        monkeypatch.delattr(sys.modules["torch._dynamo.eval_frame"], "_use_eager_on_nested_compile", False)
    with patches.compiler_off():
        compiled(torch.ones(1))
    assert not graphs
    monkeypatch.undo()
    compiled(torch.ones(1))
    assert graphs
    torch.compiler.reset()
