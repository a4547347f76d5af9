"""Judges the trace on the sample inputs of torch's operator database, and prints what it found as JSON.

    python -m tests.proof.operators SAMPLES CHOICES EVERY [NAME ...]

It takes up to SAMPLES inputs of every EVERY-th operator, and up to CHOICES ways to split each.

It is a program, since importing the database changes torch's global settings for good.
"""

import inspect
import json
import random
import sys
import traceback
import warnings
from collections import defaultdict
from itertools import combinations, islice, product
from operator import getitem

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from slicewise.proof.roles import Split
from tests.proof.parts import CannotRun, judge, runs, tensors_of

UNDEFINED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
UNDEFINED |= {"resize_", "resize_as_"}
# These kernels believe the offsets, lengths or shapes that they are given, so an arbitrary cut corrupts memory.
UNCHECKED = {"nn.functional.embedding_bag", "nn.functional.ctc_loss", "_segment_reduce", "lu_unpack"}
# These are safe only with the samples on the first axis.
BATCH_FIRST = {"_batch_norm_with_update", "native_batch_norm", "_native_batch_norm_legit"}
BATCH_FIRST |= {f"nn.functional.{name}" for name in ("max_pool2d", "max_pool3d", "scaled_dot_product_attention")}
BATCH_FIRST |= {"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"}
MOST_ELEMENTS = 20_000


def choices(tensors, chance, most):
    """Some ways to call inputs split: each is a number of samples, and a role for each input."""
    found = []
    for length in sorted({size for tensor in tensors for size in tensor.shape if size > 1}):
        each = [[Split(dim) for dim, size in enumerate(tensor.shape) if size == length] + [None] for tensor in tensors]
        found += [(length, roles) for roles in islice(product(*each), 300) if any(roles)]
    chance.shuffle(found)
    likely = [
        one for one in found if all(role or t.shape[:1] != (one[0],) for role, t in zip(one[1], tensors, strict=True))
    ]
    return list(dict.fromkeys([*likely[: most // 2], *found]))[:most]


def batch_first(tensors, *_):
    """The one way of those that an operator is made for."""
    first = tensors[0]
    roles = [
        Split(0) if (tensor.ndim, tensor.shape[:1]) == (first.ndim, first.shape[:1]) else None for tensor in tensors
    ]
    return [(len(first), roles)] if first.ndim > 1 and len(first) > 1 else []


def forms(op, sample):
    """The functions to judge, each with its inputs. They call the operator as it is, in place, and for gradients."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[at].detach() for at in places]
    if not tensors or any(t.layout is not torch.strided or t.numel() > MOST_ELEMENTS for t in tensors):
        return

    # The database holds the method itself, which would pass by the trace's watch on indexing.
    def call(given, variant=getitem if op.name == "__getitem__" else op.op):
        by_place = dict(zip(places, given, strict=True))
        first, args, kwargs = tree_unflatten([by_place.get(at, leaf) for at, leaf in enumerate(leaves)], spec)
        return variant(first, *args, **kwargs)

    def loss(*given):
        outputs = tensors_of(sample.output_process_fn_grad(call(given)))
        return sum(out.sin().sum() for out in outputs if out.requires_grad and out.is_floating_point())

    def gradients(*given):
        outputs = [out for out in tensors_of(sample.output_process_fn_grad(call(given))) if out.requires_grad]
        wanted = [tensor for tensor in given if tensor.requires_grad]
        return torch.autograd.grad(outputs, wanted, [out.detach().cos() for out in outputs], allow_unused=True)

    yield "forward", lambda *given: call(given), tensors
    if op.inplace_variant and not sample.broadcasts_input:
        yield "in place", lambda *given: (call(given, op.inplace_variant), given[0]), tensors
    for one, other in combinations(range(len(tensors)), 2):
        if (tensors[one].shape, tensors[one].dtype) == (tensors[other].shape, tensors[other].dtype):
            yield "twice", lambda *given, a=one, b=other: call((*given[:b], given[a], *given[b + 1 :])), tensors
            break
    if any(leaves[at].requires_grad for at in places):
        yield "loss", loss, [leaves[at] for at in places]
        yield "gradients", gradients, [leaves[at] for at in places]


def sweep(op, most_samples, most_choices, followed, faults):
    supported = op.supported_dtypes("cpu")
    dtype = next(
        (one for one in (torch.float64, torch.float32, torch.int64, torch.complex128) if one in supported), None
    )
    if dtype is None:
        return
    chance, tolerance = random.Random(op.full_name), 1e-6 if dtype is torch.float64 else 1e-3
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), 20 * most_samples))
    samples = [one for one in samples if any(max(t.shape, default=0) > 1 for t in tensors_of((one.input, one.args)))]
    choose = batch_first if op.name in BATCH_FIRST else choices
    for sample in chance.sample(samples, min(most_samples, len(samples))):
        for form, function, tensors in forms(op, sample):
            for length, roles in choose(tensors, chance, most_choices) if runs(function, tensors) else ():
                first = chance.choice([1, max(1, (length - 1) // 2)])
                try:
                    verdicts = judge(
                        function, tensors, roles, (first, length - first), op.name not in UNDEFINED, tolerance
                    )
                except CannotRun:
                    continue
                except Exception:
                    dims = [role and role.dim for role in roles]
                    what = f"{sample.summary()}, split on {dims} at {first}\n{traceback.format_exc(limit=-2)}"
                    faults.setdefault(f"{op.full_name}, {form}", what)
                    continue
                for verdict in {"split", "total"}.intersection(verdicts):
                    followed[f"{form}: {verdict}"].add(op.full_name)


def main(most_samples, most_choices, every, *names):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    inspect.stack = list  # torch's samples look there for a test case, which takes ten times as long as all the rest
    followed, faults = defaultdict(set), {}
    for op in op_db[:: int(every)]:
        if op.name in names if names else op.name not in UNCHECKED:
            sweep(op, int(most_samples), int(most_choices), followed, faults)
    print(json.dumps({"followed": {key: sorted(own) for key, own in followed.items()}, "faults": faults}))


if __name__ == "__main__":
    main(*sys.argv[1:])
