"""How many trials one card should run: more only while that raises their total throughput."""

import statistics

MIN_GAIN = 1.1
"""What doubling the trials on a card must bring."""
_SAMPLES = 3
_STEPS_BEFORE_RETRY = 500


class Packing:
    """Doubles or halves the number of trials on one card, by how that changes their step times.

    It compares each trial only with itself, since configs differ in the cost of a step.
    """

    def __init__(self) -> None:
        self.seats = 2
        self._crowds: dict[int, int | None] = {}
        self._step_times: dict[int, dict[int, float]] = {}
        """For each trial, how long a step takes in a crowd of each size."""
        self._gains: list[float] = []
        self._steps = 0

    def stepped(self, trial: int, seconds: float, crowd: int | None) -> None:
        """`crowd` is how many train on the card, or None while one of them is starting up."""
        before, self._crowds[trial] = self._crowds.get(trial), crowd
        if crowd is None or crowd != before or seconds <= 0:
            return
        times = self._step_times.setdefault(trial, {})
        times[crowd] = (times.get(crowd, seconds) + seconds) / 2
        if crowd == self.seats:
            self._steps += 1
            if self._steps > 0 and (halved := times.get(crowd // 2)):
                self._gains.append(2 * halved / seconds)
            self._decide()

    def has_stepped(self, trial: int) -> bool:
        return trial in self._crowds

    def left(self, trial: int) -> None:
        self._crowds.pop(trial, None)
        self._step_times.pop(trial, None)

    def _decide(self) -> None:
        if len(self._gains) >= _SAMPLES and statistics.median(self._gains) < MIN_GAIN:
            self.seats, self._steps = self.seats // 2, -_STEPS_BEFORE_RETRY
        elif len(self._gains) >= _SAMPLES or self._steps >= _SAMPLES * self.seats:
            self.seats, self._steps = self.seats * 2, 0
        else:
            return
        self._gains.clear()
