"""Under `torch.distributed`, the first rank to reach a job measures, and the others use its times.

Ranks meet in the process group's store. A collective would need all of them to take part, in the
same order, and would tie up the GPU that is being timed.
"""

import contextlib
import itertools
import json
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from sparsify.errors import SparsifyWarning, one_line
from sparsify.support import private
from sparsify.support.cache import Cache

_BEAT_SECONDS = 1.0
_POLL_SECONDS = 0.05
_LONGEST_SILENCE = 30.0  # seconds, after which the measuring rank is taken for dead


@contextlib.contextmanager
def shared_among_ranks(job: str, cache: Cache) -> Iterator[Callable[[Any], None]]:
    """Waits for another rank's measurements, unless this one is to take them.

    Yields a function to call with the choices that were made, which publishes the measurements.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield lambda choices: None
        return
    store = dist.PrefixStore(f"sparsify/{job}", private.default_store())
    with contextlib.ExitStack() as stack:
        try:
            if (turn := _wait_for_plan_or_turn(store)) is not None:
                stack.enter_context(_beating(store, turn))
            else:
                cache.known = {**cache.known, **_plan_in(store)["measurements"]}
        except RuntimeError as error:
            _warn(f"the process group's store cannot be reached ({one_line(error)})")
            is_connected = False
        else:
            is_connected = True

        def agree_on(choices: Any) -> None:
            if is_connected:
                _publish_or_compare(store, {"choices": cache.key(choices)}, cache)

        yield agree_on


def _wait_for_plan_or_turn(store: dist.Store) -> int | None:
    """None once there is a plan. Each turn goes to one rank; the next starts if that one fails."""
    for turn in itertools.count():
        if store.check(["plan"]):
            break
        if store.add(f"{turn}/claims", 1) == 1:
            return turn
        _wait_for_end_of(store, turn)
    return None


def _wait_for_end_of(store: dist.Store, turn: int) -> None:
    start = last_heard = time.monotonic()
    beats, patience = 0, store.timeout.total_seconds()  # type: ignore[attr-defined]
    while not (store.check(["plan"]) or store.check([f"{turn}/over"])):
        now = time.monotonic()
        if beats != (beats := store.add(f"{turn}/beats", 0)):
            last_heard = now
        if now - last_heard > _LONGEST_SILENCE or now - start > patience:
            store.set(f"{turn}/over", "")
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _beating(store: dist.Store, turn: int) -> Iterator[None]:
    """Shows the waiting ranks that this one is alive."""
    is_over = threading.Event()

    def beat() -> None:
        with contextlib.suppress(RuntimeError):
            while not is_over.wait(_BEAT_SECONDS):
                store.add(f"{turn}/beats", 1)

    heart = threading.Thread(target=beat, name="sparsify-heartbeat", daemon=True)
    heart.start()
    try:
        yield
    finally:
        is_over.set()
        heart.join()
        with contextlib.suppress(RuntimeError):
            store.set(f"{turn}/over", "")


def _publish_or_compare(store: dist.Store, plan: dict[str, Any], cache: Cache) -> None:
    try:
        if not store.check(["plan"]):
            packed: Any = zlib.compress(json.dumps({**plan, "measurements": cache.used}).encode())
            store.compare_set("plan", "", packed)
        agrees = _plan_in(store)["choices"] == plan["choices"]
    except RuntimeError:
        return  # the store's rank has finished and left
    if not agrees:
        _warn("a measurement failed, or took longer than the process group's timeout")


def _plan_in(store: dist.Store) -> Any:
    return json.loads(zlib.decompress(store.get("plan")))


def _warn(cause: str) -> None:
    warnings.warn(
        f"this rank chose its kernels by itself, because {cause}; its results are right, but may "
        "differ from other ranks' by rounding",
        SparsifyWarning,
        stacklevel=2,
    )
