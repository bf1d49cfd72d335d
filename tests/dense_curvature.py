"""Curvature matrices by their definitions: plain autograd, one example at a time, and no fgrad."""

import torch
from torch.autograd.functional import hessian, jacobian

from tests.truth import batch_size, example, flat, function_loop


def unflat(vector, params):
    names = sorted(params)
    parts = vector.split([params[name].numel() for name in names])
    return {name: part.reshape(params[name].shape) for name, part in zip(names, parts, strict=True)}


def _mean(of_example, data, in_axes):
    size = batch_size(data, in_axes)
    return sum(of_example(*example(data, index, in_axes)) for index in range(size)) / size


def gradients(loss, params, data, in_axes=0):
    return flat(function_loop(loss, params, data, in_axes)[1], 1)


def dense_hessian(loss, params, data, in_axes=0):
    def of_example(*batch):
        return hessian(lambda vector: loss(unflat(vector, params), *batch), flat(params))

    return _mean(of_example, data, in_axes)


def dense_fisher(loss, params, data, in_axes=0):
    rows = gradients(loss, params, data, in_axes)
    return rows.T @ rows / len(rows)


def dense_ggn(model, head, params, data, penalty=None, in_axes=0):
    """Of `head(model(params, *batch), *batch) + penalty(params)`."""

    def of_example(*batch):
        output = model(params, *batch).detach()
        slopes = jacobian(lambda vector: model(unflat(vector, params), *batch).flatten(), flat(params))
        middle = hessian(lambda values: head(values.reshape(output.shape), *batch), output.flatten())
        return slopes.T @ middle @ slopes

    total = _mean(of_example, data, in_axes)
    return total if penalty is None else total + hessian(lambda v: penalty(unflat(v, params)), flat(params))


def whole_ggn(model, head, params, data, penalty=None):
    """With all the data as one batch."""
    return dense_ggn(
        lambda p, _: model(p, *data), lambda o, _: head(o, *data), params, (torch.zeros(1),), penalty
    )


def small_network(classes=3):
    params = {"w1": torch.randn(4, 3), "b1": torch.randn(4), "w2": torch.randn(classes, 4)}

    def model(params, x, *_):
        return torch.nn.functional.linear(x, params["w1"], params["b1"]).tanh() @ params["w2"].T

    return model, params


def decay(params):
    return 0.05 * sum(tensor.square().sum() for tensor in params.values())
