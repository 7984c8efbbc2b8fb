"""Changes a model for a while, and for the calling thread alone. Other threads may be using the same model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_lock = threading.Lock()


class _Dispatcher:
    """Stands in for a method while any thread has replaced it."""

    def __init__(self, instance: Any, name: str) -> None:
        self.original = getattr(instance, name)
        self.was_own = name in vars(instance)  # or else the class has it
        self.by_thread: dict[int, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.by_thread.get(threading.get_ident(), self.original)
        return method(*args, **kwargs)


@contextmanager
def replaced(instance: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Have this thread's calls to one of the instance's methods run `method` instead."""
    attributes = vars(instance)
    thread = threading.get_ident()
    with _lock:
        if not isinstance(attributes.get(name), _Dispatcher):
            attributes[name] = _Dispatcher(instance, name)
        dispatcher = attributes[name]
        dispatcher.by_thread[thread] = method
    try:
        yield
    finally:
        with _lock:
            del dispatcher.by_thread[thread]
            if not dispatcher.by_thread:  # the last thread to leave puts the original back
                if dispatcher.was_own:
                    attributes[name] = dispatcher.original
                else:
                    del attributes[name]


@contextmanager
def changed_output(module: torch.nn.Module, change: Callable[[Any], Any], *, first: bool = False) -> Iterator[None]:
    """Pass the module's output through `change`. With `first`, that happens before the module's other hooks."""
    thread = threading.get_ident()

    def hook(_module: Any, _inputs: Any, output: Any) -> Any:
        return change(output) if threading.get_ident() == thread else None

    with _lock:  # hooks are numbered by a shared counter
        handle = module.register_forward_hook(hook, prepend=first)
    with handle:
        yield
