"""The admission policies against their rules written plainly, and on small cases."""

from collections import Counter
from functools import partial
from itertools import islice, product
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvsim
from policies import plain
from policies.bench import Bench, histories, spell
from scenarios import random_settings, random_trace

worlds = given(seed=st.integers(), block_tokens=st.sampled_from([1, 5, 16]), by_piece=st.booleans())


def requests_of(rows):
    return [row.request for row in rows]


@pytest.mark.parametrize(
    ("group_major", "dynamic_lane", "guard"), [*product([0, 1], [0, 1], [1]), (0, 0, 0), (1, 1, 0)]
)
@settings(max_examples=20)
@worlds
def test_clpm_follows_the_specification(group_major, dynamic_lane, guard, seed, block_tokens, by_piece):
    policy = f"clpm:group_major={group_major},dynamic_lane={dynamic_lane},guard={guard}"
    bench, rule = (
        Bench(policy, block_tokens=block_tokens, by_piece=by_piece),
        plain.Clpm(group_major, dynamic_lane, guard),
    )
    for _ in histories(bench, Random(seed)):
        assert bench.order() == requests_of(rule.order(plain.rows_of(bench), bench.time_s))


RULES = {
    "priority": lambda rows: sorted(rows, key=lambda row: row.request.priority),
    "priority:high_first=true": lambda rows: sorted(rows, key=lambda row: -row.request.priority),
    "lpm:defer_siblings=false": plain.lpm,
    "lpm:fallback_above=6": lambda rows: rows if len(rows) > 6 else plain.siblings_last(plain.lpm(rows)),
    "shortest-prefill": lambda rows: sorted(rows, key=lambda row: row.uncached),
    "shortest-prefill:defer_siblings=true": lambda rows: plain.siblings_last(sorted(rows, key=lambda r: r.uncached)),
    "dfs-weight": plain.dfs_weight,
}


@pytest.mark.parametrize("policy", RULES)
@settings(max_examples=12)
@worlds
def test_stateless_policies_follow_their_rules(policy, seed, block_tokens, by_piece):
    bench = Bench(policy, block_tokens=1 if policy == "dfs-weight" else block_tokens, by_piece=by_piece)
    for _ in histories(bench, Random(seed)):
        assert bench.order() == requests_of(RULES[policy](plain.rows_of(bench)))


@settings(max_examples=20)
@worlds
def test_hrrn_follows_its_rule(seed, block_tokens, by_piece):
    waited_tokens = {}

    class Counting(Bench):
        def admit(self, request):
            for other in waited_tokens:
                waited_tokens[other] += request.prompt_tokens + request.generated_tokens - self.hit(request)
            del waited_tokens[request]
            super().admit(request)

        def arrive(self, *arguments, **facts):
            waited_tokens[super().arrive(*arguments, **facts)] = 0

        def preempt(self, request):
            super().preempt(request)
            waited_tokens[request] = 0

    bench = Counting("hrrn", block_tokens=block_tokens, by_piece=by_piece)
    for _ in histories(bench, Random(seed)):
        expected = plain.siblings_last(plain.hrrn(plain.rows_of(bench), waited_tokens, list(waited_tokens)))
        assert bench.order() == requests_of(expected)


@settings(max_examples=20)
@given(st.integers(), st.sampled_from([10, 50, 1000]))
def test_dlpm_follows_its_rule_however_much_of_an_order_is_admitted(seed, quantum):
    random, bench, deficits = Random(seed), Bench(f"dlpm:quantum={quantum}"), {}
    for _ in range(15):
        for _ in range(random.randint(1, 4)):
            request = bench.arrive("".join(random.choices("ab", k=5)), "c", tenant=random.choice(["x", "y", None]))
            deficits.setdefault(request.tenant, 0)
        rows, order = plain.rows_of(bench), bench.order()
        assert order == requests_of(plain.dlpm(rows, dict(deficits), quantum))
        admitted = requests_of(islice(plain.dlpm(rows, deficits, quantum), random.randint(0, 3)))
        for request in admitted:
            bench.admit(request)
        for request in admitted:
            bench.advance(request, 100)
            bench.finish(request)
            deficits[request.tenant] -= 2 * 8


def test_peek_is_clpm_with_every_part_on():
    one, other = Bench("peek"), Bench("clpm:group_major=true,dynamic_lane=true")
    for _ in zip(histories(one, Random(1), 200), histories(other, Random(1), 200), strict=True):
        assert [request.id for request in one.order()] == [request.id for request in other.order()]


@pytest.mark.parametrize(("share", "turns"), [(0.7, "AABAABAAAB"), (1, "AAAAAAAAAA"), (0, "BBBBBBBBBB")])
def test_stride_gives_ties_to_lane_a(share, turns):
    # At 0.7, A's clock reads 1.4, 2.9, 4.3, 5.7, 7.1, 8.6, 10 and B's 3.3, 6.7, 10.
    bench = Bench(f"clpm:share={share},guard=false")
    for length in range(1, 21):
        bench.arrive(chr(1000 + length) * length)  # A takes the longest first, B the oldest
    assert "".join("A" if request.index >= 10 else "B" for request in bench.order()[:10]) == turns


def test_k_lpm_keeps_its_pattern_when_one_is_admitted_per_cycle():
    bench = Bench("k-lpm:k=3")
    bench.store(spell("hot"))
    for letters in ("a", "b", "c", "hot1", "hot2", "hot3", "hot4"):
        bench.arrive(letters, id=letters)
    expected = ["a", "hot1", "hot2", "b", "hot3", "hot4", "c"]
    assert [request.id for request in bench.order()] == expected
    assert [request.id for request in bench.serve()] == expected


def test_a_preempted_request_can_end_with_more_output_than_it_was_queued_with():
    bench = Bench("shortest-prefill")
    ended, others = bench.arrive("a"), [bench.arrive("b"), bench.arrive("c")]
    bench.admit(ended)
    bench.preempt(ended)
    assert bench.order() == [ended, *others]
    bench.finish(ended)
    assert bench.order() == others


def test_vtc_evens_out_tokens_not_requests():
    bench = Bench("vtc")
    for _ in range(20):
        bench.arrive("aa", output="b", tenant="dear")  # 16 + 2 x 8
        bench.arrive("c", tenant="cheap")  # 8
    assert Counter(request.tenant for request in bench.serve(15)) == {"dear": 3, "cheap": 12}


def test_vtc_charges_output_while_it_is_generated():
    bench = Bench("vtc")
    talker, quiet = bench.arrive("a", output="bbbb", tenant="talker"), bench.arrive("cc", tenant="quiet")
    again = [bench.arrive("d", tenant="talker"), bench.arrive("e", tenant="quiet")]
    assert bench.order() == [talker, quiet, *again]
    bench.admit(talker)
    bench.admit(quiet)
    bench.advance(talker, 8 + 5)  # 8 + 2 x 5 passes 16
    assert bench.order() == again[::-1]


@pytest.mark.parametrize("served", [10, 14])
def test_vtc_gives_a_returning_tenant_no_credit_for_its_absence(served):
    bench = Bench("vtc")
    for _ in range(14):
        bench.arrive("a", tenant="steady")
    bench.serve(served)  # after 14, nobody waits
    for tenant in ["back"] * 4 + ["steady"] * 4:
        bench.arrive("b", tenant=tenant)
    assert Counter(request.tenant for request in bench.serve(4)) == {"steady": 2, "back": 2}


@pytest.mark.parametrize("seed", range(12))
def test_active_sessions_follows_its_rule(seed):
    rng = Random(seed)
    run = partial(kvsim.run, random_trace(rng, 60), **random_settings(rng), expected_error=False)
    built_in, stated = (run(admission=one).requests for one in ("active-sessions:active_s=0.2", plain.ActiveSessions))
    assert built_in.equals(stated)
