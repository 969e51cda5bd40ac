from collections.abc import Iterable, Iterator

from kvsim.policies import Queue, Waiting, admission, require

from ._clusters import Clusters
from ._indexes import Indexed
from ._lanes import Lanes
from ._scores import ScoredClusters
from ._walks import take_turns

_ROUNDING = 1e-9  # shares of 0.7 and 0.3 must tie at the tenth pick


@admission("clpm")
class Clpm(Indexed):
    """PEEK's cluster-aware LPM: warm requests, then one pioneer per cold prefix, with a lane for the oldest."""

    def __init__(
        self, group_major: bool = False, dynamic_lane: bool = False, share: float = 0.7, guard: bool = True
    ) -> None:
        require(0 <= share <= 1, "share must be from 0 to 1")
        self._dynamic_lane = dynamic_lane
        self._guard = guard
        self._age_share = 1 - share
        self._index: Clusters = Clusters() if group_major else ScoredClusters()

    def order(self, queue: Queue) -> Iterable[Waiting]:
        singletons = self._index.own[None]
        if self._dynamic_lane:
            wait_s = queue.now_s - singletons[0].arrival_s if singletons else 0.0
            target = 0.15 + 0.5 * len(singletons) / len(queue) + 0.3 * min(1.0, wait_s / 2.0)
            self._age_share = 0.7 * self._age_share + 0.3 * min(max(target, 0.10), 0.60)
        if self._guard and len(singletons) == len(queue):
            return iter(queue)
        lanes = Lanes(queue, self._index)
        lane_a = self._index.by_request(queue.tree) if isinstance(self._index, ScoredClusters) else lanes.by_group()
        return take_turns(_stride(lane_a, lanes.by_age(), self._age_share))


def _stride(lane_a: Iterator[Waiting], lane_b: Iterator[Waiting], share_b: float) -> Iterator[Iterator[Waiting]]:
    """A lane's clock is its turn's number over its share. They are compared multiplied out, as a share may be 0."""
    turn_a = turn_b = 1
    while True:
        if turn_a * share_b <= turn_b * (1 - share_b) + _ROUNDING:
            turn_a += 1
            yield lane_a
        else:
            turn_b += 1
            yield lane_b
