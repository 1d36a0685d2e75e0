"""Driving torch's own operator samples through `p.grad`, beside a plain tensor with the same values."""

import collections
import os
import warnings

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import zerorng
from tests.twins import rank

# Their results are memory that nothing has written.
UNDEFINED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


def operators(stride, first):
    usable = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and op.name not in UNDEFINED]
    only = os.environ.get("ZERORNG_OPERATORS")
    return [op for op in usable if op.name in only.split(",")] if only else usable[first::stride]


def is_suitable(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.layout is torch.strided


def cases(op, limit):
    """Each sample as a function call, in place, and into `out=`."""
    torch.manual_seed(0)
    samples = [
        each for each in op.sample_inputs("cpu", torch.float32) if any(map(is_suitable, tree_leaves(parts(each))))
    ]
    for sample in samples[:: max(len(samples) // limit, 1)][:limit]:
        yield "read", op.op, parts(sample)
        if op.inplace_variant is not None and not sample.broadcasts_input:
            yield "in place", op.inplace_variant, parts(sample)
        if op.supports_out and "out" not in sample.kwargs:
            first, rest, options = copied(parts(sample))
            try:
                result = op.op(first, *rest, **options)
            except Exception:
                continue
            if is_suitable(result):
                yield "out", op.op, (sample.input, sample.args, sample.kwargs | {"out": torch.ones(result.shape)})


def parts(sample):
    return sample.input, sample.args, sample.kwargs


def copied(values):
    return tree_map_only(torch.Tensor, lambda x: x.clone().contiguous() if is_suitable(x) else x.clone(), values)


def play(function, arguments):
    first, rest, options = arguments
    torch.manual_seed(1)
    return function(first, *rest, **options)


def outcome(function, arguments):
    """None if the sample does not run on plain tensors; else "match", or what differed."""
    plain = copied(arguments)
    tensors = [each for each in tree_leaves(plain) if is_suitable(each)]
    params = {id(each): nn.Parameter(torch.zeros_like(each)) for each in tensors}
    optimizer = zerorng.optim.SGD(list(params.values()), lr=1.0, timeout=20)
    # The mean is exact on any number of ranks, because the tensor is assigned after a read.
    sum((param * (rank() + 1)).sum() for param in params.values()).backward()
    for each in tensors:
        params[id(each)].grad = optimizer.full_grad(params[id(each)]).copy_(each)
    optimizer.grad_norms()
    ours = tree_map_only(torch.Tensor, lambda x: params[id(x)].grad if id(x) in params else x.clone(), plain)
    try:
        try:
            expected = play(function, plain)
        except Exception:
            return None
        try:
            got = play(function, ours)
        except Exception as error:
            return f"raises {str(error)[:200]}"
        options = {"equal_nan": True, "check_stride": False}
        try:
            for one, other in zip(tree_leaves(got), tree_leaves(expected), strict=True):
                if isinstance(other, torch.Tensor):
                    torch.testing.assert_close(one.clone(), other, **options)
                else:
                    assert one == other or (one != one and other != other)
            for each in tensors:
                torch.testing.assert_close(optimizer.full_grad(params[id(each)]), each, **options)
        except AssertionError as error:
            return f"WRONG {str(error)[:200]}"
        return "match"
    finally:
        optimizer.close()


def sweep(stride, first, limit):
    """How many cases match, and the others' outcomes by operator."""
    warnings.simplefilter("ignore")
    zerorng.init(0, draws="same")
    standing = zerorng.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)  # It keeps the ranks connected.
    matched, others = 0, collections.defaultdict(list)
    for op in operators(stride, first):
        for kind, function, arguments in cases(op, limit):
            if (result := outcome(function, arguments)) == "match":
                matched += 1
            elif result is not None:
                others[f"{op.full_name} ({kind})"].append(result)
    standing.close()
    return matched, dict(others)
