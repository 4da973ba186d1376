"""How many trials one card should run: more only while that raises their total throughput."""

import statistics

MIN_GAIN = 1.1
"""The factor by which throughput must rise when the trials on a card are doubled."""
_SAMPLES = 3
_STEPS_BEFORE_RETRY = 500


class Packing:
    """Doubles or halves the number of trials on one card, by how that changes their step times.

    It compares each trial only with itself, since configs differ in the cost of a step.
    """

    def __init__(self) -> None:
        self.max_trials = 2
        self._sharing_at_last_step: dict[int, int | None] = {}
        self._step_times: dict[int, dict[int, float]] = {}
        """For each trial, how long a step takes with each number of trials on the card."""
        self._gains: list[float] = []
        self._steps = 0

    def stepped(self, trial: int, seconds: float, sharing: int | None) -> None:
        """`sharing` is how many train on the card, or None while one of them is starting up."""
        before, self._sharing_at_last_step[trial] = self._sharing_at_last_step.get(trial), sharing
        if sharing is None or sharing != before or seconds <= 0:
            return
        times = self._step_times.setdefault(trial, {})
        times[sharing] = (times.get(sharing, seconds) + seconds) / 2
        if sharing == self.max_trials:
            self._steps += 1
            if self._steps > 0 and (halved := times.get(sharing // 2)):
                self._gains.append(2 * halved / seconds)
            self._decide()

    def has_stepped(self, trial: int) -> bool:
        return trial in self._sharing_at_last_step

    def left(self, trial: int) -> None:
        self._sharing_at_last_step.pop(trial, None)
        self._step_times.pop(trial, None)

    def _decide(self) -> None:
        if len(self._gains) >= _SAMPLES and statistics.median(self._gains) < MIN_GAIN:
            self.max_trials, self._steps = self.max_trials // 2, -_STEPS_BEFORE_RETRY
        elif len(self._gains) >= _SAMPLES or self._steps >= _SAMPLES * self.max_trials:
            self.max_trials, self._steps = self.max_trials * 2, 0
        else:
            return
        self._gains.clear()
