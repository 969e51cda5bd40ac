"""The policies' rules written out plainly over lists of tokens, with no tree, no index and no laziness."""

import math
from functools import cache
from typing import NamedTuple


class Row(NamedTuple):
    """What the rules need to know of one waiting request."""

    request: object
    tokens: str
    hit: int
    section: int
    cluster: str | None
    size: int
    score: int

    @property
    def arrival(self):
        return self.request.index

    @property
    def uncached(self):
        return len(self.tokens) + self.request.generated_tokens - self.hit


@cache
def common(one, other):
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def rows_of(bench):
    prompts = {request: bench.prompt(request) for request in bench.waiting}
    rows, cold_heads = [], set()
    for request, tokens in prompts.items():
        hit = bench.hit(request)
        section = 0 if hit > 32 else 2 if len(tokens) >= 32 and tokens[:32] in cold_heads else 1
        if section:
            cold_heads.add(tokens[:32])
        shared = [common(tokens, theirs) for other, theirs in prompts.items() if other is not request]
        depth = max(shared, default=0)
        size = 1 + shared.count(depth) if depth else 1
        # Count x edge length, summed along the path, counts each token once for every prompt that has it.
        rows.append(Row(request, tokens, hit, section, tokens[:depth] or None, size, len(tokens) + sum(shared)))
    return rows


class Clpm:
    def __init__(self, group_major, dynamic_lane, guard):
        self.group_major, self.dynamic_lane, self.guard = group_major, dynamic_lane, guard
        self.share_b = 0.3

    def order(self, rows, now_s):
        singletons = [row for row in rows if row.cluster is None]
        if self.dynamic_lane:
            wait_s = max((now_s - row.request.arrival_s for row in singletons), default=0)
            target = 0.15 + 0.5 * len(singletons) / len(rows) + 0.3 * min(1, wait_s / 2)
            self.share_b = 0.7 * self.share_b + 0.3 * min(max(target, 0.1), 0.6)
        if self.guard and len(singletons) == len(rows):
            return rows
        lane_a = (
            by_group(rows)
            if self.group_major
            else sorted(rows, key=lambda r: (r.section, -r.hit, -r.score, -r.size, r.arrival))
        )
        lane_b = sorted(rows, key=lambda r: (r.section, r.arrival, -r.hit))
        lanes, strides = (lane_a, lane_b), (1 / (1 - self.share_b), 1 / self.share_b)
        clocks, picked = list(strides), {}
        while len(picked) < len(rows):
            lane = int(clocks[1] < clocks[0] - 1e-9)  # ties go to A
            row = next(row for row in lanes[lane] if row.request not in picked)
            picked[row.request] = row
            clocks[lane] += strides[lane]
        return list(picked.values())


def by_group(rows):
    groups = {}
    for row in rows:
        groups.setdefault((row.section, row.cluster or row.request), []).append(row)
    ranked = sorted(groups.values(), key=lambda g: (g[0].section, -len(g[0].cluster or ()) * g[0].size, g[0].arrival))
    return [row for group in ranked for row in sorted(group, key=lambda r: (-r.hit, r.arrival))]


def siblings_last(rows):
    return [row for row in rows if row.section < 2] + sorted(
        (r for r in rows if r.section == 2), key=lambda r: r.arrival
    )


def lpm(rows):
    return sorted(rows, key=lambda row: -row.hit)


def hrrn(rows, waited_tokens, entered):
    def ratio(row):
        return waited_tokens[row.request] / row.uncached if row.uncached else math.inf

    return sorted(rows, key=lambda row: (-ratio(row), entered.index(row.request)))


def dfs_weight(rows, depth=0):
    """Over the cache tree at one token per node, where a request hangs at the end of its hit."""
    below = {}
    for row in rows:
        if row.hit > depth:
            below.setdefault(row.tokens[depth], []).append(row)
    subtrees = sorted(below.values(), key=lambda subtree: -len(subtree))
    return [row for subtree in subtrees for row in dfs_weight(subtree, depth + 1)] + [r for r in rows if r.hit == depth]


def dlpm(rows, deficits, quantum):
    """Passes over the queue in LPM order. It changes `deficits` as it goes."""
    left = lpm(rows)
    while left:
        while not any(deficits[row.request.tenant] > 0 for row in left):
            for tenant in deficits:
                deficits[tenant] += quantum * (deficits[tenant] <= 0)
        row = next(row for row in left if deficits[row.request.tenant] > 0)
        left.remove(row)
        deficits[row.request.tenant] -= row.uncached
        yield row


class ActiveSessions:
    """A policy that sorts the queue in each cycle."""

    def __init__(self):
        self.paused = {}

    def on_admit(self, request, cached_tokens, now_s):
        self.paused.pop(request.session, None)

    def on_finish(self, request, now_s):
        if request.session is not None:
            self.paused[request.session] = now_s + 0.2, request.prompt_tokens + request.generated_tokens

    def order(self, queue):
        def cost(request):
            uncached = request.prompt_tokens + request.generated_tokens - request.cached_tokens
            return (0, uncached) if request.session in self.paused else (1, uncached + 500 * request.arrival_s)

        self.paused = {session: pause for session, pause in self.paused.items() if pause[0] > queue.now_s}
        queue.ask_again_at(min((until_s for until_s, _ in self.paused.values()), default=math.inf))
        room = 0.9 * queue.kv_tokens - sum(tokens for _, tokens in self.paused.values())
        room -= sum(request.prompt_tokens for request in queue.running)
        for request in sorted(queue, key=cost):
            if request.session not in self.paused and (room := room - request.prompt_tokens) < 0:
                return
            yield request
