"""A thread that reads or writes while the step computes."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from typing_extensions import override

T = TypeVar("T")


def start_worker(name: str) -> Executor:
    """One thread. Under a limit on the address space its stack may not fit, and then the caller does the work."""
    worker = ThreadPoolExecutor(1, thread_name_prefix=name)
    try:
        worker.submit(int).result()
    except RuntimeError:  # "can't start new thread"
        return InCaller()
    return worker


class InCaller(Executor):
    """Does the work at once, on the caller's thread."""

    @override
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
