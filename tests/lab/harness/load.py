"""Background clients that generate load while a check injects a fault."""

import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from typing import Self

from harness.suite import wait_until


class BackgroundClient(ABC):
    """Runs `run_loop` in a thread during a `with` block, and re-raises its exception on exit."""

    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self._executor = ThreadPoolExecutor(1)

    @abstractmethod
    def run_loop(self) -> None: ...

    def __enter__(self) -> Self:
        self._result = self._executor.submit(self.run_loop)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        self._executor.shutdown()
        self._result.result()


class LoadWriter(BackgroundClient):
    """Writes about 40 sequence numbers per second, and records the time of each acknowledgement."""

    def __init__(self) -> None:
        super().__init__()
        self.acknowledged: dict[int, float] = {}

    @abstractmethod
    def try_write(self, sequence_number: int) -> bool:
        """Makes one attempt, and returns whether the database acknowledged the write."""

    def run_loop(self) -> None:
        for sequence_number in count():
            if self.stop_event.wait(0.02):
                return
            if self.try_write(sequence_number):
                self.acknowledged[sequence_number] = time.monotonic()

    def wait_for_write(self) -> None:
        initial_count = len(self.acknowledged)
        wait_until(
            "a write to succeed",
            lambda: len(self.acknowledged) > initial_count,
            timeout_seconds=30,
            interval_seconds=0.05,
        )

    def compute_longest_pause(self) -> float:
        """Counts only pauses that have a write on both sides, so call `wait_for_write` before and after."""
        return max(later - earlier for earlier, later in pairwise(self.acknowledged.values()))
