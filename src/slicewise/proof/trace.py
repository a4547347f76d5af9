"""The dispatch mode that gives each tensor of one call its role."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode, _push_mode
from typing_extensions import override

from slicewise.proof import signatures, views
from slicewise.proof.call import COMPARES, TAKES_INDICES, Call, CannotFollow, CountsRows, Mixes, Reduced
from slicewise.proof.draws import Draws
from slicewise.proof.memo import Memo, Verdict
from slicewise.proof.places import Caller, Place, caller, dispatching, running_layer
from slicewise.proof.reductions import REDUCES, is_reduction, reduction_of
from slicewise.proof.roles import Marks, Mixed, Role, Split, Total, covers
from slicewise.proof.rules import rule_for
from slicewise.proof.run import Again, Entry, Pull, Run
from slicewise.proof.sites import Sites
from slicewise.proof.tape import Derived, Functional, Key, Node
from slicewise.rejection import Cause, Rejected
from slicewise.state.operations import Interceptor, Operation, is_plain
from slicewise.state.patch import patched

_FILLED = "zeros ones full empty empty_strided rand randn randint"
_FACTORIES = frozenset(f"{_FILLED} arange new_zeros new_ones new_full new_empty new_empty_strided".split())
_LIKE = frozenset(f"{name}_like" for name in _FILLED.split())
_PULLS = frozenset({"_local_scalar_dense", "equal", "allclose"})
_UNSIGNED = frozenset({"clone", "detach", "alias", "_cudnn_init_dropout_state", "record_stream"})
_STATISTIC = "applies a statistic of the batch to its samples"
_MOST_COMPARED = 64  # elements of a tensor that is made in Python; of more, a hash is compared

Informer = Callable[[Key, Node, Tensor], Tensor]
"""Given a pull's key, its total and the slice's own value, gives the value that Python is to see."""


class PythonColumn(NamedTuple):
    """A list or an array with one entry for each sample: the thing itself, the axis of the samples, and a copy."""

    value: Any
    axis: int
    before: Any


class _Running(threading.local):
    trace: "Trace | None" = None
    has_patches = False


running = _Running()


class Trace(Interceptor):
    """Follows the samples through one call.

    Args:
        run: Takes all that is found.
        device: Where the call runs.
        sites: Which sizes of new tensors are the slice's.
        answer: Gives Python the value of a total.
        strict: Stop where slices would differ from the whole. If not, only the totals are wanted.
        lone: The slice has a single sample, or a single group of them.
        closes_over: See `Marks`.

    Attributes:
        events: Counts all that a later slice has to be traced for as well.
        one_offs: Counts all else that a call of torch's with like arguments has to be followed for as well.
        memo: What other traces have found.
        verdicts: The part of that for this one, while it may be used.
        has_recalled: Some call has got its roles from there.
        lengths: For each number of rows that a split tensor has had, their order.
        columns: The parts of the batch that are Python's or NumPy's.
        trusted: The user vouches for the code that is running.
        has_graphs: The batch has graphs, whose libraries read the sizes of all their selections.
        has_selections: Some tensor's size has depended on values.
        lengths_vary: A check has shown that padding has no effect, so sequences may be padded to any length.
        hides_gradients: The code that is running without gradients will run again with them.
        function_mode: Sees what does not dispatch. It is off torch's stack while the trace pauses.
        may_write: Whether a change to a tensor that is older than the call can be taken back.
        call_of: Given a submodule, its method and arguments, makes the call, and steps aside if it may.
    """

    sees_inside_composites = True
    call_of: Callable[..., Any]

    def __init__(
        self,
        run: Run,
        device: torch.device,
        sites: Sites,
        answer: Informer,
        strict: bool,
        lone: bool,
        closes_over: bool,
    ) -> None:
        super().__init__()
        self.run, self.device, self.strict, self.marks = run, device, strict, Marks(closes_over)
        self.events = self.one_offs = 0
        self.memo: Memo | None = None
        self.verdicts: dict[Hashable, Verdict] | None = None
        self.has_recalled, self._task = False, torch._C._current_graph_task_id()
        self.lengths: dict[int, Hashable] = {}
        self.columns: list[PythonColumn] = []
        self.trusted = self.has_graphs = self.has_selections = self.lengths_vary = self.hides_gradients = False
        self.function_mode: TorchFunctionMode | None = None
        self.may_write: Callable[[Tensor], bool] = lambda _: False
        self.objection: Rejected | Again | None = None
        self.draws = Draws(run.draws)
        self._sites, self._answer, self._lone = sites, answer, lone
        self._pulled: Counter[Place] = Counter()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds the call. A trace around this one sees none of it."""
        outer, running.trace = running.trace, self
        try:
            self._eager = torch.compiler.set_stance("force_eager")  # each exit gives back the stance of this moment
            with self._eager, outer.pausing() if outer else nullcontext():
                self.draws.begin(self.device)
                with self:
                    yield
        except Exception:
            if self.objection is None:
                raise
        finally:
            running.trace = outer
            self.marks.release()
        if self.objection:  # the user's code may have caught it, or raised another error for it
            try:
                raise self.objection
            finally:
                self.objection = None  # its traceback holds this frame

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A block that is not followed, that costs nothing, and in which compiled code runs compiled."""
        is_on_top = _get_current_dispatch_mode() is self
        if is_on_top:
            self.__exit__(None, None, None)
            self._eager.__exit__(None, None, None)
        try:
            with self.pausing():
                yield
        finally:
            self.run.stepped_aside = True
            self.draws.lose_track()
            if is_on_top:
                self._eager.__enter__()
                self.__enter__()

    @contextmanager
    def without_memo(self) -> Iterator[None]:
        """A block that is followed in full, and may run backward through what it makes."""
        with patched(self, "memo", None), patched(self, "verdicts", None):
            yield

    def object(self, why: Mixed, cause: Cause | None = None) -> None:
        """Slices would differ from the whole."""
        self.events += 1
        if self.strict and not self.trusted:
            self.objection = self.objection or rejected(why, cause)
            raise self.objection

    def give(self, tensor: Tensor, role: Split | Mixed | None, writable: bool = True, origin: Hashable = 0) -> None:
        """A tensor is an argument of the call."""
        self.marks.given(tensor, role, writable, origin)
        if isinstance(role, Split):
            self.lengths[tensor.shape[role.dim]] = role.order

    def assign(self, tensor: Tensor, role: Role) -> None:
        """A tensor has been made."""
        self.marks.new(tensor, role)
        if type(role) is Split:
            self.run.nbytes.append(tensor.nbytes if type(tensor) is Tensor else 0)
            self.lengths[tensor.shape[role.dim]] = role.order
        if getattr(role, "selected", False) and not self.has_graphs:
            self.events += 1
            self.has_selections = True

    def assign_view(self, tensor: Tensor, role: Split | Mixed | None) -> None:
        """A tensor has been made that looks at older memory."""
        self.marks.view(tensor, role)
        if type(role) is Split:
            self.lengths[tensor.shape[role.dim]] = role.order

    def role(self, tensor: Tensor) -> Split | Node | Mixed | None:
        """The role of a tensor that is about to be used, with the node in place of a total."""
        self.run.tape.find_roots()
        role = self.marks.role(tensor)
        if type(role) is not Total:
            return role  # type: ignore[return-value]
        return self.run.tape.read(tensor, role) or Mixed("a total gets a gradient that cannot be followed")

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """A block that is not followed."""
        self.run.tape.find_roots()
        paused, self.paused = self.paused, True
        is_on_top = self.function_mode is not None and _get_current_function_mode() is self.function_mode
        is_alone = self.outer is None and _get_current_dispatch_mode() is self
        function_mode = torch._C._pop_torch_function_stack() if is_on_top else None
        if is_alone:
            _pop_mode()
        try:
            yield
        finally:
            self.paused = paused
            if is_alone:
                _push_mode(self)
            if function_mode is not None:
                torch._C._push_on_torch_function_stack(function_mode)

    @override
    def intercept(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        if self.paused:
            return self.proceed(operation, args, kwargs)
        if self.memo is not None and torch._C._current_graph_task_id() != self._task:
            self.memo.is_off, self.verdicts = True, None
            if self.has_recalled:
                self.objection = self.objection or Again()
                raise self.objection
        return self.follow(operation, args, kwargs, self.proceed, caller(dispatching()))

    def follow(self, operation: Operation, args: Any, kwargs: Any, run: Callable[..., Any], by: Caller) -> Any:
        """Have `run` make an operation's result, and give that its role."""
        with torch._C.DisableTorchFunction():
            self.run.tape.find_roots()
            if operation.name == "lift_fresh":
                return self._from_python(run(operation, args, kwargs), by)
            if views.is_view(operation):
                return self._view(operation, args, kwargs, run, by)
            if operation.name in _PULLS:
                return self._to_python(operation, args, kwargs, run, by)
            if operation.draws and self.draws.are_made(operation, args, kwargs):
                return self._draw(operation, args, kwargs, run, by)
            return self._compute(operation, args, kwargs, run, by)[0]

    # Views

    def _view(self, operation: Operation, args: Any, kwargs: Any, run: Callable[..., Any], by: Caller) -> Any:
        source, name = args[0], operation.name
        role, shape = self.marks.role(source), None if source.is_nested else source.shape
        if type(role) is Total and not is_plain(source):
            return self._compute(operation, args, kwargs, run, by)[0]
        result = run(operation, args, kwargs)
        if type(role) is Total:
            return result
        if operation.is_inplace_view and any(map(self.marks.role, tensors_among(args[1:]))):
            self.object(Mixed("gives a tensor the memory or the size of another", name, by.place))
        found: Split | Mixed | None = role  # type: ignore[assignment]
        for out in tensors_among((result,)):
            if type(role) is Split:
                try:
                    found = self._through(operation, args, kwargs, shape, role, out, by)
                except Mixes as error:
                    found = self._mixed(error, name, by)
            elif role is None and name == "expand":
                found = self._new_rows(name, by, _expanded(shape, out))
            if is_plain(out) or self.marks.of(out):
                self.assign_view(out, found)
            else:
                self.assign(out, found)
        is_signed = name not in _UNSIGNED and (by.inside is None or name not in ("t", "transpose"))
        if is_signed and isinstance(result, Tensor | list):
            if name in views.CUTS and type(role) is Split and type(found) is Split and shape is not None:
                args = views.without_lengths(operation, args, kwargs, len(shape), role)
            sized = result if isinstance(result, Tensor) and "size" in operation.arguments else None
            self._sign(operation, args, {}, found, sized, by, is_new=role is None)
        return result

    def _through(
        self, operation: Operation, args: Any, kwargs: Any, shape: Any, role: Split, out: Tensor, by: Caller
    ) -> Split:
        if out.is_nested or shape is None:
            raise CannotFollow("makes a nested tensor")
        if operation.name not in views.RESHAPES:
            return views.through(operation, lambda name: operation.argument(name, args, kwargs), shape, role, out)
        if isinstance(args[1], torch.dtype):
            if out.shape != shape:
                raise CannotFollow("reads values as another type")
            return role
        found = views.reshaped(shape, role, args[1], out, self._lone)
        site = by[:2], len(shape), role.dim, out.ndim
        if not self._lone:
            self._sites.reshapes[site] = found[0].dim
        return next((one for one in found if one.dim == self._sites.reshapes.get(site)), found[0])

    def _new_rows(self, name: str, by: Caller, sizes: tuple[int, ...], single: bool = False) -> Split | None:
        """The role of a tensor that is made of shared values, in these sizes."""
        site = by[:2], name, len(sizes)
        self.run.sizes.setdefault(site, []).append(sizes)
        dim = self._sites.axis(site, sizes, self.lengths, single)
        self.one_offs += dim is not None
        return None if dim is None else Split(dim, self.lengths.get(sizes[dim], 1))

    # Other operations

    def _compute(
        self, operation: Operation, args: Any, kwargs: Any, run: Callable[..., Any], by: Caller
    ) -> tuple[Any, Any]:
        """The result of an operation, and the role of its first tensor."""
        name, marks = operation.name, self.marks
        written = _written(operation, args, kwargs) if operation.written else ()
        given = (*args, *(value for key, value in kwargs.items() if key != "out")) if kwargs else args
        tensors = [] if name in _FACTORIES else tensors_among(given)
        splits: dict[int, Split] = {}
        mixed, has_totals = None, False
        for tensor in tensors:
            role = marks.role(tensor)
            if type(role) is Split:
                splits[id(tensor)] = role
            elif type(role) is Mixed:
                mixed = role if mixed is None or mixed.is_size else mixed
            elif role is not None and name not in _LIKE:
                has_totals = True
        for tensor in written:
            if not by.is_bookkeeping and ((mark := marks.of(tensor)) is None or mark.visit is None):
                self._write_to_state(tensor, not (splits or mixed or has_totals), name, by)

        found: Any = mixed
        if mixed is not None and mixed.is_size and (splits or has_totals):
            found = replace(mixed, is_size=False)
        elif mixed is None and has_totals:
            found = self._on_totals(operation, args, kwargs, by, bool(splits))
        result = run(operation, args, kwargs)
        results = tensors_among((result,)) or list(written)
        if not results:
            return result, None
        call = Call(operation, args, kwargs, tensors, splits, results[0])
        if found is None and splits:
            found = self._by_rule(call, by)
            self.events += call.is_by_value
        elif found is None and (name in _FACTORIES or name == "repeat"):
            found = self._made(call, by)
        if type(found) is Mixed and not self.strict and not results[0].ndim and is_reduction(call):
            is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
            self.run.compares_samples |= is_trained and found.reason in (COMPARES, _STATISTIC)
            found = REDUCES
        if type(found) is Mixed and torch.Tag.dynamic_output_shape in operation.tags and _is_selection(call):
            found = replace(found, selected=True)
        if type(found) in (Reduced, list):
            pairs = zip(found if type(found) is list else [found], results, strict=False)
            found = [self._reduced(call, results, out, one, by) if type(one) is Reduced else one for one, out in pairs]
        for position, out in enumerate(results):
            overwritten = bool(written) and any(out is tensor for tensor in written)
            own = _of_result(found, position, out, results[0]) or _beside(found, name, by)
            self._store(out, own, overwritten, name, by)
        first = found[0] if type(found) is list else found
        if name not in _UNSIGNED:
            is_sized = name in _FACTORIES or name == "repeat" or "size" in operation.arguments
            if has_totals or (name == "arange" and first):  # these numbers may grow with the slice
                args, kwargs = (), {} if has_totals else {"step": call["step"]}
            self._sign(operation, args, kwargs, first, results[0] if is_sized else None, by, is_new=not splits)
        return result, first

    def _write_to_state(self, tensor: Tensor, is_shared: bool, name: str, by: Caller) -> None:
        """Each slice can make the same change, if it is taken back before the next."""
        self.events += 1
        self.run.has_written = True
        if not (is_shared and self.may_write(tensor)):
            self.object(Mixed("writes to a tensor that outlasts the call", name, by.place), Cause.CHANGES_STATE)

    def _by_rule(self, call: Call, by: Caller) -> Any:
        operation = call.operation
        try:
            if (rule := rule_for(operation)) is None or call.out.layout is not torch.strided:
                raise CannotFollow("has no rule that tells what it does with samples")
            for tensor in call.tensors if operation.name not in TAKES_INDICES else ():
                if (role := call.split(tensor)) is not None and role.target is not None:
                    raise Mixes("uses the position of a sample in the batch")
            return rule(call)
        except Mixes as error:
            if not self.strict and "batch_norm" in operation.name:  # it leaves the rows where they are
                return [call.split(call[0])]
            return self._mixed(error, operation.name, by)

    def _made(self, call: Call, by: Caller) -> Split | Mixed | None:
        """The role of a tensor that a factory has made, or that repeats a shared one."""
        name, shape = call.operation.name, tuple(call.out.shape)
        sizes = tuple(call["repeats"]) if name == "repeat" else shape
        role = self._new_rows(name, by, sizes, single=name == "arange" or call.operation.draws)
        if role is None or name != "arange":
            return role
        is_regular = not call["start"] and call["end"] == shape[0] * (call["step"] or 1)
        if not is_regular or call.out.is_floating_point() or role.order != 1:
            return Mixed("uses the position of a sample in the batch", name, by.place)
        return role._replace(target=call["end"])

    def _reduced(self, call: Call, results: list[Tensor], out: Tensor, how: Reduced, by: Caller) -> Any:
        if self.trusted:
            return Mixed("reduces the samples", call.operation.name, by.place)
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)
        with self.through_outer():  # a meter counts what is kept
            how = reduction_of(call, results) if how is REDUCES else how
            return self.run.tape.reduced(how, by.place, out, differentiable)

    def _on_totals(self, operation: Operation, args: Any, kwargs: Any, by: Caller, with_rows: bool) -> Derived | Mixed:
        """The node of an operation that has yet to run, and may overwrite its inputs."""
        if with_rows:
            return Mixed(_STATISTIC, operation.name, by.place)
        if operation.draws or "out" in kwargs or not operation.is_aten or len(operation.written) > 1 or self.trusted:
            return Mixed("cannot be followed on a sum over the samples", operation.name, by.place)
        found: list[Node | Mixed] = []
        arguments = self._taped([*args, *kwargs.values()], found, by.place)
        if mixed := next((node for node in found if isinstance(node, Mixed)), None):
            return mixed
        if not torch.is_grad_enabled():
            return Derived(torch.detach, [Derived(Functional(operation), arguments, by.place, tuple(kwargs))], by.place)
        differentiable = any(node.differentiable for node in found)  # type: ignore[union-attr]
        return Derived(Functional(operation), arguments, by.place, tuple(kwargs), differentiable)

    def _taped(self, value: Any, found: list[Node | Mixed], place: Place) -> Any:
        """An argument with nodes in place of its tensors, which are also added to `found`."""
        if isinstance(value, list | tuple):
            return [self._taped(member, found, place) for member in value]
        if not isinstance(value, Tensor):
            self.run.numbers.append(value)
            return value
        role = self.role(value)
        assert not isinstance(role, Split)
        found.append(self.run.tape.shared(value, place) if role is None else role)
        return found[-1]

    def _store(self, out: Tensor, role: Any, overwritten: bool, name: str, by: Caller) -> None:
        """Give a result its role. One that is `overwritten` may be a view, and may have views."""
        tape, mark = self.run.tape, self.marks.of(out) if overwritten else None
        is_total = role is not None and not isinstance(role, Split | Mixed)
        self.events += is_total
        if not overwritten:
            self.assign(out, tape.total(role, out) if is_total else role)
        if mark is None or role is mark.role or (type(role) is Split and role == self.marks.role(out)):
            return
        self.one_offs += 1
        if is_total and type(old := mark.role) is Total and (out.shape, out.stride()) != old[1:]:
            mark.role = old._replace(node=tape.total(tape.written(tape.nodes[old.node], old, out, role), out).node)
        elif is_total and mark.role is None and not covers(out):  # as in `terms = zeros(3); terms[0] = loss`
            base = out.as_strided((out.untyped_storage().nbytes() // out.element_size(),), (1,), 0)
            old = tape.total(tape.shared(base, by.place), base)
            mark.reset(base, tape.total(tape.written(tape.nodes[old.node], old, out, role), base))
        elif is_plain(out) and (covers(out) or type(role) is Mixed):
            self.events += mark.visit is not self.marks.visit
            mark.reset(out, tape.total(role, out) if is_total else role)
        else:
            why = role if type(role) is Mixed else Mixed("writes samples to a part of another tensor", name, by.place)
            mark.reset(out, why)
            self.events += 1
            if not is_plain(out):  # its views have storages of their own
                self.object(why)

    def _mixed(self, error: Mixes, name: str, by: Caller) -> Mixed:
        layer = running_layer() if isinstance(error, CannotFollow) else None
        return Mixed(str(error), name, by.place, layer, isinstance(error, CountsRows))

    def _sign(
        self, operation: Operation, args: Any, kwargs: Any, role: Any, sized: Tensor | None, by: Caller, is_new: bool
    ) -> None:
        """Add an operation to the signature.

        The sizes of a result count where the operation was told them. Rows that are `new` count for each sample.
        """
        if by.is_bookkeeping or self.trusted:
            return
        sizes: tuple[float, ...] = () if sized is None else tuple(sized.shape)
        if sizes and type(role) is Split:
            counts = is_new and not (self.has_selections or self.has_graphs)
            sizes = (*sizes[: role.dim], counts and sizes[role.dim] / self.run.extent.size, *sizes[role.dim + 1 :])
        if operation.pointwise and by.inside is None:
            self.run.has_numbers |= any(type(value) in (int, float) for value in args)
        self.run.signature.append(signatures.entry(operation, args, kwargs, role, sizes))
        self.run.places.append(by.place)

    def sign(self, name: str, place: Place | None, *arguments: Hashable) -> None:
        """Add something to the signature that is no operation. Without a `place`, it has the last one."""
        self.run.signature.append(Entry(name, None, arguments))
        self.run.places.append(place or next(reversed(self.run.places), Place("?", 0)))

    def _draw(self, operation: Operation, args: Any, kwargs: Any, run: Callable[..., Any], by: Caller) -> Any:
        device = next((tensor.device for tensor in tensors_among(args)), kwargs.get("device") or torch.device("cpu"))
        if operation.argument("generator", args, kwargs) is not None:
            self.object(Mixed("draws from a generator that each slice might start anew", operation.name, by.place))
        continues = self.draws.continues(device)
        result, role = self._compute(operation, args, kwargs, run, by)
        if role is not None and not continues:
            self.object(Mixed("draws after a new seed, so each slice would repeat it", operation.name, by.place))
        self.draws.note(device, by.place, tensors_among((result,))[0].numel(), shared=role is None and not self.trusted)
        return result

    # Between tensors and Python

    def _from_python(self, tensor: Tensor, by: Caller) -> Tensor:
        """Values from Python are shared if all slices have the same, unless they are those of the batch."""
        role = None
        self.one_offs += 1
        if not by.is_bookkeeping and not self.trusted and not tensor.is_meta and tensor.layout is torch.strided:
            with torch._C._DisableTorchDispatch():
                values = tensor.cpu().float() if tensor.dtype is torch.bfloat16 else tensor.cpu()
                array = torch._C.TensorBase.numpy(values)
            role = next((Split(column.axis) for column in self.columns if _holds(array, column.before)), None)
            if role is None and array.dtype == np.int64 and np.array_equal(array, np.arange(array.size)):
                rows = self._new_rows("range", by, array.shape, single=True)  # as in `scores[range(n), labels]`
                role = rows._replace(target=array.size) if rows and rows.order == 1 else None
            content = array.tobytes() if array.size <= _MOST_COMPARED else hash(array.tobytes())
            self.run.signature.append(Entry("tensor", role and role.dim, () if role else (array.shape, content)))
            self.run.places.append(by.place)
        self.assign(tensor, role)
        return tensor

    def _to_python(self, operation: Operation, args: Any, kwargs: Any, run: Callable[..., Any], by: Caller) -> Any:
        name = "item" if len(args) == 1 else operation.name
        args = [self.pull(value, name, by) if isinstance(value, Tensor) else value for value in args]
        return run(operation, args, kwargs)

    def pull(self, tensor: Tensor, name: str, by: Caller, by_value: bool = True) -> Tensor:
        """The tensor whose values Python is to get in place of this one's. One that reads memory is not `by_value`."""
        role = None if by.is_bookkeeping or self.trusted else self.role(tensor)
        self.one_offs += 1
        if role is None:
            return tensor
        self.events += 1
        if isinstance(role, Split) or (not isinstance(role, Mixed) and not by_value):
            layer = running_layer()
            role = Mixed("hands samples to code that cannot be followed", name, by.place, layer)
        if isinstance(role, Mixed):
            if not role.is_size:
                self.object(role)
            return tensor
        self.run.uses.append((by.place, (self.marks.origin(tensor),)))
        key = by.place, self._pulled[by.place]
        self._pulled[by.place] += 1
        with self.pausing():
            given = self._answer(key, role, own := tensor.detach().to("cpu", copy=True))
            self.run.has_foreign_totals |= not torch.equal(given, own)
        self.run.pulls[key] = Pull(role, given, len(self.run.signature))
        return given


def rejected(why: Mixed, cause: Cause | None = None) -> Rejected:
    """What ends an attempt in which a tensor was mixed."""
    cause = cause or (Cause.UNREADABLE_LOSS if why.layer else Cause.MIXES_SAMPLES)
    return Rejected(cause, str(why), unfollowed=why.layer)


def _is_selection(call: Call) -> bool:
    """torch tags all indexing as of a size that depends on values. That is true of masks alone."""
    return call.operation.name != "index" or any(tensor.dtype is torch.bool for tensor in call.tensors[1:])


def _beside(found: Any, name: str, by: Caller) -> Mixed | None:
    """The role of a result that a rule has given none."""
    return None if found is None else Mixed("has a result that does not follow from those of slices", name, by.place)


def _of_result(found: Any, position: int, out: Tensor, first: Tensor) -> Any:
    """The role of one of several results."""
    if type(found) is list:
        return found[position] if position < len(found) else None
    if position and type(found) is Split:
        return found if out.ndim > found.dim and out.shape[found.dim] == first.shape[found.dim] else None
    if position and type(found) is Derived:
        inner = found.arguments[0] if found.function is torch.detach else found
        inner = replace(inner, result=position)
        return replace(found, arguments=[inner]) if found.function is torch.detach else inner
    return found


def tensors_among(values: Any) -> list[Tensor]:
    """The tensors among some arguments or results, also in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_among(value)
    return found


def _written(operation: Operation, args: Any, kwargs: Any) -> list[Tensor]:
    return tensors_among(operation.argument(name, args, kwargs) for _, name in operation.written)


def _expanded(before: Any, out: Tensor) -> tuple[int, ...]:
    """The sizes that `expand` has set, with -1 for those that it has kept."""
    kept = (1,) * (out.ndim - len(before)) + tuple(before)
    return tuple(size if old == 1 else -1 for old, size in zip(kept, out.shape, strict=True))


def _holds(array: np.ndarray, column: Any) -> bool:
    """Whether an array has the values of a part of the batch, perhaps in another type."""
    try:
        other = np.asarray(column)
        return other.shape == array.shape and other.astype(array.dtype).tobytes() == array.tobytes()
    except (TypeError, ValueError):
        return False
