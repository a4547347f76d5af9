"""Holds what the trace says of a function's results against what the function gives on the whole batch."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.utils._pytree import tree_leaves

from slicewise.batch.join import Joiner
from slicewise.proof import signatures
from slicewise.proof.escapes import escapes_watched, sizes_watched
from slicewise.proof.roles import Mixed, Split
from slicewise.proof.run import Differs, Extent, Run
from slicewise.proof.sites import Sites
from slicewise.proof.trace import Trace
from slicewise.proof.whole import LOSS, Whole
from slicewise.proof.windows import TimeRules
from slicewise.rejection import Rejected

CPU = torch.device("cpu")


class CannotRun(Exception):
    """The function fails on a part, as one does that is given the whole's sizes."""


@dataclass
class Part:
    run: Run
    inputs: list
    results: list
    roles: list


def traced(function, inputs, roles, size, sites=None, known=None, strict=True):
    """One call, with the role of each tensor that it returns. Python gets the `known` values of totals."""
    run, known = Run(Extent(size)), known or {}
    trace = Trace(run, CPU, sites or Sites(), lambda key, _, own: known.get(key, own), strict, size == 1, False)
    leaves = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    with escapes_watched(), sizes_watched(trace), trace.active():
        for tensor, role in zip(leaves, roles, strict=True):
            trace.give(tensor, role)
        results = tensors_of(function(*leaves))
        found = [trace.role(result) for result in results]
    run.tape.find_roots()
    run.roles = {("result", str(at)): role for at, role in enumerate(found) if role is not None}
    if run.node(("result", "0")):
        run.roles[LOSS] = found[0]
    return Part(run, leaves, results, found)


def runs(function, tensors):
    """Whether a function can be called on the whole batch."""
    try:
        function(*(tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors))
    except Exception:
        return False
    return True


def tensors_of(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def cut(inputs, roles, start, size, total):
    """The inputs of some of the samples. An index is counted from the first row of its part."""
    found = []
    for tensor, role in zip(inputs, roles, strict=True):
        if role is not None:
            runs = tensor.unflatten(role.dim, (role.order, total, -1))
            tensor = runs.narrow(role.dim + 1, start, size).flatten(role.dim, role.dim + 2)
            if role.target is not None:
                tensor, role = tensor - role.target * start // total, role._replace(target=role.target * size // total)
        found.append((tensor, role))
    return zip(*found, strict=True)


def judge(function, inputs, roles, sizes=(2, 3), values=True, tolerance=1e-9):
    """Require that all the trace says is true, and return for each result "split", "total", "shared" or why it is not.

    If the first result is a total with a gradient, its parts must also give the inputs the whole's gradients.
    """
    sites, total = Sites(), sum(sizes)
    cuts = [tuple(cut(inputs, roles, end - n, n, total)) for n, end in zip(sizes, accumulate(sizes), strict=True)]

    def attempt():
        parts = [traced(function, *own, n, sites) for own, n in zip(cuts, sizes, strict=True)]
        if pulls := parts[0].run.pulls:
            known = {key: _whole(parts).value(key, pull.given) for key, pull in pulls.items()}
            parts = [traced(function, *own, n, sites, known) for own, n in zip(cuts, sizes, strict=True)]
        others = parts[1:] if len(set(sizes)) > 1 else [*parts[1:], traced(function, inputs, roles, total, sites)]
        for other in others:
            if why := signatures.difference(parts[0].run, other.run):
                raise Differs(why)
        return parts, others[-1].run

    def learn():
        pairs = (cuts[-1], sizes[-1]), ((inputs, roles), total)
        sites.learn(*(traced(function, *own, n, sites, strict=False).run.sizes for own, n in pairs))

    try:
        parts = None
        with suppress(Rejected, Differs):
            parts, witness = attempt()
        if parts is None or any(isinstance(role, Mixed) for part in parts for role in part.roles):
            learn()
            parts, witness = attempt()
    except (Rejected, Differs) as error:
        return [f"refused: {error}"]
    except (RuntimeError, ValueError, IndexError, AssertionError, TypeError) as error:
        if _is_ours(error):
            raise
        raise CannotRun from error

    leaves = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    wanted, whole = tensors_of(function(*leaves)), _whole(parts, None if witness is parts[-1].run else witness)
    if any(len(part.results) != len(parts[0].results) for part in parts):
        return ["refused: the parts give unequal numbers of results"]
    assert len(parts[0].results) == len(wanted)
    verdicts = []
    for at, want in enumerate(wanted):
        verdict, gots = _assembled(parts, at, whole, want)
        for got in gots:
            assert got.shape == want.shape, f"result {at} is called {verdict}"
            if values and not any(part.run.draws for part in parts):
                _assert_close(got, want, tolerance, f"result {at} is called {verdict}")
        verdicts.append(verdict)
    if values and verdicts[:1] == ["total"] and wanted[0].requires_grad and not parts[0].run.draws:
        try:
            _compare_gradients(parts, whole, roles, wanted[0], leaves, tolerance)
        except Differs as error:
            verdicts[0] = f"refused: {error}"
    return verdicts


def _whole(parts, witness=None):
    return Whole([part.run for part in parts], {0: witness} if witness else {}, TimeRules())


def _assembled(parts, at, whole, like):
    """What one result is called, and all that must then equal the whole's."""
    roles, results = [part.roles[at] for part in parts], [part.results[at].detach() for part in parts]
    if mixed := next((role for role in roles if isinstance(role, Mixed)), None):
        return f"refused: {mixed}", []
    role = roles[0]
    if any(isinstance(own, Split) and not isinstance(own.order, int) for own in roles):
        return "split in an order of its own", []
    if len({own[:2] if isinstance(own, Split) else own is None for own in roles}) > 1:
        return "refused: its role is another in each part", []
    if role is None:
        return "shared", results
    if not isinstance(role, Split):
        try:
            return "total", [whole.value(("result", str(at)), like)]
        except Differs as error:
            return f"refused: {error}", []
    if role.target is not None:
        starts = accumulate((own.target for own in roles), initial=0)
        results = [result + start for result, start in zip(results, starts, strict=False)]
    return "split" if role.target is None else "index", [_joined(results, role)]


def _joined(results, role):
    others = {result.shape[: role.dim] + result.shape[role.dim + 1 :] for result in results}
    assert len(others) == 1, "another axis than that of the rows has grown"
    if role.order == 1:
        return torch.cat(results, role.dim)
    return Joiner(()).rows(results, role.dim, role.order)


def _compare_gradients(parts, whole, roles, loss, leaves, tolerance):
    for source, coefficient in whole.coefficients().items():
        gradient = (coefficient * source.factor).to(source.like)
        torch.autograd.backward([source.root], [gradient], retain_graph=True)
    loss.sum().backward()
    for at, (leaf, role) in enumerate(zip(leaves, roles, strict=True)):
        if leaf.requires_grad:
            gradients = [_gradient(part.inputs[at]) for part in parts]
            got = sum(gradients) if role is None else _joined(gradients, role)
            _assert_close(got, _gradient(leaf), tolerance, f"the gradient of input {at}")


def _gradient(leaf):
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()


def _assert_close(got, want, tolerance, what):
    if want.is_floating_point() or want.is_complex():
        tolerance = max(tolerance, 100 * torch.finfo(want.dtype).eps)
    else:
        tolerance = 0
    torch.testing.assert_close(
        got, want.detach(), rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def _is_ours(error):
    """Whether slicewise has raised an error itself, and not passed on an operator's."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    module = last.tb_frame.f_globals["__name__"]
    return module.startswith("slicewise.proof.") and module != "slicewise.proof.escapes"
