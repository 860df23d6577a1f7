"""Record whatever a program trains, without being given its model. `gradstore run` is built on this."""

import gc
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, Self

import torch
from torch import nn

from gradstore.errors import ConflictError, GradStoreError, InvalidInputError
from gradstore.history.refs import check_name
from gradstore.recording.options import parse_options
from gradstore.runtime.text import counted, listed
from gradstore.store import Store
from gradstore.torch import compat, stepping
from gradstore.torch.discovery import LiveObjects
from gradstore.torch.intercepting import intercepting
from gradstore.torch.observing.observer import Observer
from gradstore.torch.optimizers import inner_optimizer, weights_of
from gradstore.torch.ranks import find_membership, is_distributed
from gradstore.torch.recorder import TorchOptions, TorchRecorder
from gradstore.torch.tape.tracing import Tracer
from gradstore.transfer.addresses import absolute

MAX_RUNS = 100
"""A program that trains more models than this, as in the inner loop of meta-learning, has only the first recorded."""


def record_all(
    store: Store | str | os.PathLike[str],
    ref: str,
    *,
    notify: Callable[[str], object] = warnings.warn,
    **options: Any,
) -> "AutomaticRecorder":
    """Record the training that happens within a `with` block, finding its model and optimizers.

    Recording starts after the first backward pass. If `ref` is taken, the run is named `ref-2`, `ref-3` and so on, and
    so is each further model that the block trains; with `resume=True`, a run of that name is continued. `notify` gets
    one line for each run, and every warning. No failure to record ends the training. The options are those of `record`.

        with record_all(store, "run", notify=print) as recording:
            main()
        print(recording.refs)
    """
    check_name(ref)
    parse_options(TorchOptions, options)
    return AutomaticRecorder(store, ref, notify, options)


class AutomaticRecorder:
    """What `record_all` returns."""

    def __init__(
        self, store: Store | str | os.PathLike[str], ref: str, notify: Callable[[str], object], options: dict[str, Any]
    ) -> None:
        self.refs: list[str] = []
        """The runs that have been started so far."""
        self.has_seen_training = False
        self._store = store if isinstance(store, Store) else os.path.abspath(os.path.expanduser(store))
        self._ref, self._notify, self._options = ref, notify, options
        if options.get("push_to") is not None:  # the program may change directory
            options["push_to"] = absolute(options["push_to"])
        self._recorder: _GuestRecorder | None = None
        self._observer: Observer | None = None
        self._tracer: Tracer | None = None
        self._seen = weakref.WeakValueDictionary[int, Any]()
        self._trained_before = weakref.WeakValueDictionary[int, Any]()
        self._has_given_up, self._backward_passes, self._process_id = False, 0, os.getpid()
        self._hooks, self._backward_hook, self._early_tracking = ExitStack(), ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        with self._never_failing("nothing is recorded"):
            self._trained_before |= {id(each): each for each in LiveObjects().optimizers() if _has_trained(each)}
        self._hooks.enter_context(stepping.listening(self._on_step))
        options = parse_options(TorchOptions, self._options)
        self._observer = options.new_observer()  # the first step's forward pass comes before its recorder
        if options.inputs or options.modules or options.is_tape:
            self._hooks.enter_context(self._early_tracking).enter_context(self._observer.tracking())
        if options.is_tape:
            self._tracer = Tracer(self._observer)
            self._hooks.callback(self._tracer.close)
            self._tracer.resume()
        self._hooks.enter_context(self._backward_hook)
        self._backward_hook.enter_context(intercepting(torch.autograd, "backward", self._backward))
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._hooks:
            self._finish_run(None if isinstance(error, SystemExit) else error)

    def close(self) -> None:
        """Stop recording before the end of the `with` block, and write the remaining steps."""
        self.__exit__(None, None, None)

    def _backward(self, backward: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """An object that only looks like an optimizer fires no hook, so it must be found before its first step."""
        backward(*arguments, **options)
        self._backward_passes += 1
        if self._backward_passes.bit_count() == 1:  # a scan takes long, and some programs have no optimizer
            compat.never_compiled(lambda: self._start_run(None))()

    def _on_step(self, optimizer: Any) -> None:
        if self._recorder and self._recorder.claims(optimizer):
            self._seen[id(optimizer)] = optimizer
        else:
            self._start_run(optimizer)

    def _start_run(self, stepping_optimizer: Any) -> None:
        if self._has_given_up or self._process_id != os.getpid():
            return
        with self._never_failing("nothing more is recorded"):
            self.has_seen_training |= stepping_optimizer is not None
            objects = LiveObjects()
            if not (optimizers := self._choose_optimizers(objects, stepping_optimizer)):
                return
            self.has_seen_training = True
            self._backward_hook.close()
            self._finish_run(None)
            if len(self.refs) == MAX_RUNS:
                raise GradStoreError(f"the program has trained {MAX_RUNS} models")
            self._seen |= {id(each): each for each in optimizers}
            self._recorder = self._record(objects, objects.model_of(optimizers), optimizers)

    def _choose_optimizers(self, objects: LiveObjects, stepping_optimizer: Any) -> list[Any]:
        """The optimizers that have not been recorded yet, if one of them is stepping or has gradients.

        Those that had trained before the block, as in a notebook's earlier cell, are not recorded with a new one.
        """
        found = [each for each in objects.optimizers() if id(each) not in self._seen]
        new = [each for each in found if id(each) not in self._trained_before]
        if stepping_optimizer is not None:
            first = inner_optimizer(stepping_optimizer)
        elif (first := next(filter(_has_gradients, new + found), None)) is None:
            return []
        found = found if id(first) in self._trained_before else new
        # If an optimizer of an earlier run is stepping again, it is recorded together with the present ones.
        found += self._recorder.optimizers if self._recorder and id(first) in self._seen else []
        chosen = [first]
        for each in found:
            if not any(_is_same_job(each, other) for other in chosen):
                chosen.append(each)
        return chosen

    def _record(self, objects: LiveObjects, model: nn.Module, optimizers: list[Any]) -> "_GuestRecorder":
        if not isinstance(self._store, Store):
            self._store = self._hooks.enter_context(Store(self._store))
        scaler = objects.scaler()
        extra = objects.schedulers(optimizers) | ({"scaler": scaler} if scaler else {})
        is_replicated = is_distributed() and not find_membership(model, "auto", None)  # by the program's own all-reduce
        defaults: dict[str, Any] = {"extra": extra, "ranks": "replicated" if is_replicated else "auto"}
        defaults |= {"on_error": "warn", "start_step": None if self._options.get("resume") else 0}
        early: dict[str, Any] = {"observer": self._observer, "tracer": self._tracer}
        options = _GuestOptions(**defaults | self._options | early, notify=self._notify)
        for attempt in count():
            ref = self._free_ref(self._store)
            try:
                recorder = _GuestRecorder(self._store, ref, model, optimizers, scaler, options)
                break
            except ConflictError:  # another process has just taken the name
                if is_distributed() or attempt == MAX_RUNS or options.resume:
                    raise
            except InvalidInputError as error:
                if options.max_bytes and not options.resume and not self.refs and ref != self._ref:
                    raise InvalidInputError(f"{error}. To continue {self._ref!r} instead, pass --resume") from error
                raise
        self.refs.append(ref)
        if self._tracer and not recorder.is_taping:
            self._tracer.close()
        self._observer = self._tracer = None
        self._early_tracking.close()
        if gc.get_freeze_count() and next(model.parameters(), None) is None:
            self._notify("warning: gc.freeze() has hidden the model, so only the optimizers' tensors are recorded")
        if not is_distributed() or not torch.distributed.get_rank():
            since = f", from step {recorder.step}" if recorder.step else ""
            self._notify(f"recording {_summary(model, optimizers)} as {ref!r} in {self._store.path}{since}")
        return recorder

    def _free_ref(self, store: Store) -> str:
        """All ranks use the name that the first of them has chosen, before any has created its ref."""
        local, remote = list(store.refs), []
        if (address := self._options.get("push_to")) is not None:
            from gradstore.recording.pusher import remote_refs

            remote = remote_refs(address)

        def is_free(name: str) -> bool:
            if _has_run(local, name):
                return bool(self._options.get("resume")) and name not in self.refs
            return not _has_run(remote, name)

        name = next(filter(is_free, (self._ref if number == 1 else f"{self._ref}-{number}" for number in count(1))))
        if not is_distributed():
            return name
        key = f"gradstore/name/{self._ref}/{len(self.refs)}"
        return str(compat.rendezvous_store().compare_set(key, "", name).decode())

    def _finish_run(self, error: BaseException | None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            with self._never_failing(f"the last steps of {recorder.ref!r} are lost"):
                recorder.close_after(error)

    @contextmanager
    def _never_failing(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_given_up = True
            self._notify(f"{consequence}: {error}")


@dataclass(frozen=True, kw_only=True)
class _GuestOptions(TorchOptions):
    notify: Callable[[str], object]
    observer: Observer | None
    tracer: Tracer | None
    """These two have been started before the recorder, if it is the program's first."""

    def new_observer(self) -> Observer:
        return self.observer or super().new_observer()

    def new_tracer(self, observer: Observer) -> Tracer:
        return self.tracer or super().new_tracer(observer)

    def warn(self, message: str) -> None:
        """The program's own warning filters must neither hide this nor turn it into an error."""
        self.notify(f"warning: {message}")


class _GuestRecorder(TorchRecorder):
    """A recorder that adds the optimizers that the program creates later."""

    @cached_property
    def _replaced(self) -> MutableMapping[int, Any]:
        return weakref.WeakValueDictionary()

    @property
    def optimizers(self) -> list[Any]:
        return self._loop.optimizers

    @property
    def is_taping(self) -> bool:
        return self._loop.options.is_tape

    def claims(self, optimizer: Any) -> bool:
        """Whether this optimizer's step is part of the run."""
        if self._number_of(optimizer) is not None or self._is_inside_update():
            return True
        self._loop.refresh()  # the optimizer may be for a layer that was just added
        return all(id(each) in self._loop.live.names for each in weights_of(optimizer))

    def close_after(self, error: BaseException | None) -> None:
        self._close(cleanly=error is None)

    def _on_unnamed_optimizer(self, optimizer: Any, weight: str) -> None:
        """A new optimizer replaces one that has some of its weights, until the replaced one steps again."""
        own = set(map(id, weights_of(optimizer)))
        replaced = [at for at, each in enumerate(self.optimizers) if not own.isdisjoint(map(id, weights_of(each)))]
        if replaced and id(optimizer) not in self._replaced:
            self._replaced[id(self.optimizers[replaced[0]])] = self.optimizers[replaced[0]]
            self.optimizers[replaced[0]] = optimizer
            self._order.end_step()
        else:
            self.optimizers.append(optimizer)
        self._hook_optimizers()


def _has_run(refs: list[str], name: str) -> bool:
    """Whether `refs` has `name`, or a ref below it such as `name/rank1`."""
    return any(f"{ref}/".startswith(f"{name}/") for ref in refs)


def _has_gradients(optimizer: Any) -> bool:
    return any(each.is_leaf and each.grad is not None for each in weights_of(optimizer))


def _has_trained(optimizer: Any) -> bool:
    return _has_gradients(optimizer) or bool(getattr(optimizer, "state", None))


def _is_same_job(a: Any, b: Any) -> bool:
    """Whether one optimizer has all weights of the other, as when a second stage of training replaces the first."""
    ours, theirs = (set(map(id, weights_of(each))) for each in (a, b))
    return ours <= theirs or theirs <= ours


def _summary(model: nn.Module, optimizers: list[Any]) -> str:
    trained = {id(each): each.numel() for own in optimizers for each in weights_of(own) if each.requires_grad}
    parts = list(model.values()) if type(model) is nn.ModuleDict else [model]
    models = listed([type(each).__name__ for each in parts]) if parts else "bare tensors"
    size = counted(sum(trained.values()), "trained parameter")
    return f"{models} ({size}) with {listed([type(each).__name__ for each in optimizers])}"
