"""Says when the Tensor engine runs at half its rate, as it does to keep its current from rising too fast."""

from collections import deque
from math import inf

from ranvier.target.chips import Costs


class Throttle:
    """That is so after a long pause, and whenever the engine was idle for more than half of the last window."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._recent: deque[tuple[float, float]] = deque()
        """The start and the end of each matmul that reaches into the window."""
        self._recent_ns = 0.0
        self._idle_since, self._warm_at = -inf, 0.0

    def duration(self, now: float, full_rate_ns: float) -> float:
        """Of the engine's next instruction, which starts now."""
        costs = self._costs
        if now - self._idle_since > costs.tensor_idle_ns:
            self._warm_at = now + costs.tensor_warming_ns
        if self._busy_since(now - costs.tensor_window_ns) < costs.tensor_window_ns / 2:
            duration = 2 * full_rate_ns
        else:
            duration = full_rate_ns + min(full_rate_ns, max(0.0, self._warm_at - now) / 2)
        self._idle_since = now + duration
        self._recent.append((now, self._idle_since))
        self._recent_ns += duration
        return duration

    def _busy_since(self, time: float) -> float:
        while self._recent:
            start, end = self._recent[0]
            if end > time:
                return self._recent_ns - max(0.0, time - start)
            self._recent_ns -= end - start
            self._recent.popleft()
        return 0.0
