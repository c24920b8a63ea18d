"""What one consumer's pass has counted and timed so far, in constant space."""

import math
from time import perf_counter

from torch import Tensor

from .._batch.tensors import SMALL, count_bytes
from .._device.clock import DeviceClock
from .timeline import Stopwatch, watched

_BUCKETS_PER_OCTAVE = 8
_SHORTEST = 1e-6  # seconds; the histogram reaches from here to about an hour
_BUCKETS = 32 * _BUCKETS_PER_OCTAVE


class ProducerTimes:
    """The stages that all the members of a fan share."""

    def __init__(self, name: str) -> None:
        self.start_up = Stopwatch(f"{name} producer", "start-up")
        self.fetch = Stopwatch(f"{name} producer", "fetch")
        self.staging = Stopwatch(f"{name} producer", "staging")
        self.small_tensors = 0  # in the first batch
        self.float_bytes = 0

    def describe(self, tensors: list[Tensor]) -> None:
        self.small_tensors = sum(count_bytes([tensor]) < SMALL for tensor in tensors)
        self.float_bytes = count_bytes(tensor for tensor in tensors if tensor.is_floating_point())


class Meter:
    """The counts and times of one lane. Any thread may read them."""

    def __init__(self, name: str, producer: ProducerTimes) -> None:
        self.name = name
        self.producer = producer
        self.copy = Stopwatch(f"{name} transfer", "copy")
        self.transform = Stopwatch(f"{name} transfer", "transform")
        self.transform_on_device = DeviceClock()
        # The transfer thread asleep until the device has room, by what the device was doing.
        self.device_copying = Stopwatch(f"{name} transfer", "device copying")
        self.device_transforming = Stopwatch(f"{name} transfer", "device transforming")
        self.device_stepping = Stopwatch(f"{name} transfer", "device stepping")
        self.wait = Stopwatch(f"{name} consumer", "wait")
        self.step = Stopwatch(f"{name} consumer", "step")  # runs only while someone watches

        self.batches = self.bytes = self.dropped = self.peak_bytes = self.peak_pinned = 0
        self.started = perf_counter()
        self.ended: float | None = None
        self.first_delivery: float | None = None
        self.at_first_delivery: dict[str, float] = {}
        self.waited_for_device = 0.0  # the part of `wait` when the consumer's GPU was still busy
        self.longest_wait = 0.0

        self._waiters: set[object] = set()
        self._device_when_wait_began = (0.0, 0.0)
        self._waited_until_last_delivery = 0.0
        self._histogram = [0] * _BUCKETS

    def begin(self) -> None:
        self.started = perf_counter()
        self.ended = self.ended and self.started

    def totals(self) -> dict[str, float]:
        return {
            "fetch": self.producer.fetch.read(),
            "staging": self.producer.staging.read(),
            "copy": self.copy.read() + self.device_copying.read(),
            "transform": self.transform.read() + self.transform_on_device.read(),
            "wait": self.wait.read(),
            "device": self.waited_for_device + self._stepping_during_wait(),
        }

    def begin_wait(self, waiter: object) -> None:
        if not self._waiters:
            if self.device_copying.batch:  # or the device has never been full
                self._device_when_wait_began = self.device_stepping.read(), self._device_moving()
            self.wait.batch = self.batches
            self.wait.start()
        self._waiters.add(waiter)

    def end_wait(self, waiter: object) -> None:
        self._waiters.discard(waiter)
        if not self._waiters:
            self.waited_for_device += self._stepping_during_wait()
            self.wait.stop()

    def count_delivery(self, nbytes: int) -> None:
        if not self.batches:
            self.at_first_delivery = self.totals()
            self.first_delivery = perf_counter()
            self._waited_until_last_delivery = self.wait.total
        elif (waited := self.wait.total - self._waited_until_last_delivery) > 0:
            self._waited_until_last_delivery = self.wait.total
            self.longest_wait = max(self.longest_wait, waited)
            bucket = int(math.log2(max(waited / _SHORTEST, 1)) * _BUCKETS_PER_OCTAVE)
            self._histogram[min(bucket, _BUCKETS - 1)] += 1
        if watched():
            self.step.batch = self.batches
            self.step.start()
        self.batches += 1
        self.bytes += nbytes

    def end(self) -> None:
        if self.step.since:
            self.step.stop()
        self.ended = self.ended or perf_counter()

    def wait_quantile(self, share: float) -> float:
        """Estimate, within 5%, the wait that this share of the batches after the first beat."""
        longer = (self.batches - 1) * (1 - share)
        for bucket in reversed(range(_BUCKETS)):
            longer -= self._histogram[bucket]
            if longer < 0 and self._histogram[bucket]:
                middle = _SHORTEST * math.exp2((bucket + 0.5) / _BUCKETS_PER_OCTAVE)
                return min(middle, self.longest_wait)
        return 0.0

    def _device_moving(self) -> float:
        return self.device_copying.read() + self.device_transforming.read()

    def _stepping_during_wait(self) -> float:
        if not (self.device_copying.batch and (since := self.wait.since)):
            return 0.0
        stepping = self.device_stepping.read() - self._device_when_wait_began[0]
        copying = self._device_moving() - self._device_when_wait_began[1]
        # A full device has two more steps queued behind the one that was slept on, so it is still
        # busy while the next batch is moved.
        return max(min(3 * stepping, perf_counter() - since - copying), 0.0)
