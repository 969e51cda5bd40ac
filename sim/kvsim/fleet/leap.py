"""The times of many decode steps, in closed form."""

from math import isqrt


class Leap:
    """Rounds of `update_from_output` and `schedule` in which a decode batch only repeats, each step a little longer.

    The scheduler hears of them late: when the leap ends, or when someone looks at the replica.
    """

    def __init__(self, end_ps: int, rounds: int, first_ps: int, growth_ps: int, *, overlap: bool) -> None:
        """`end_ps` is that of the batch itself."""
        self.rounds = rounds
        self.done = 0
        self._start_ps = end_ps
        self._first_ps = first_ps
        self._growth_ps = growth_ps
        self._lag = int(overlap)

    def end_ps(self, repeat: int) -> int:
        """When that repeat of the batch ends; the batch itself is repeat 0."""
        return self._start_ps + repeat * self._first_ps + repeat * (repeat + 1) // 2 * self._growth_ps

    def next_round_ps(self, rounds_done: int) -> int:
        return self.end_ps(rounds_done - self._lag)

    def token_times(self, done: int, rounds: int) -> tuple[int, int, int]:
        """Of the rounds after the first `done`: the time of the first and the last, and the longest gap between two."""
        first_ps, last_ps = self.next_round_ps(done), self.next_round_ps(rounds - 1)
        return (
            first_ps,
            last_ps,
            self._first_ps + (rounds - 1 - self._lag) * self._growth_ps if rounds > done + 1 else 0,
        )

    def rounds_by(self, time_ps: int) -> int:
        """How many of its rounds have happened by then: `end_ps`, solved for the repeat."""
        elapsed_ps, growth_ps = time_ps - self._start_ps, self._growth_ps
        if elapsed_ps < 0:
            repeat = -1 if elapsed_ps >= -self._first_ps else -2
        elif growth_ps:
            linear_ps = 2 * self._first_ps + growth_ps
            repeat = (isqrt(linear_ps * linear_ps + 8 * growth_ps * elapsed_ps) - linear_ps) // (2 * growth_ps)
        else:
            repeat = elapsed_ps // self._first_ps
        return max(min(repeat + self._lag + 1, self.rounds), 0)
