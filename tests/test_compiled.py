"""The compiled form of the simulator's loop. `tests/pins` shows that it gives the results of the plain one."""

import ast
import copy
import os
import pickle
import shutil
import subprocess
import sys
import weakref

import pytest

import kvsim
from compile_core import sources
from kvsim import _compiled
from kvsim.clock import PS_PER_S, to_s

needs_build = pytest.mark.skipif(not _compiled.is_in_use(), reason="kvsim is not compiled: run `make install`")
PROBE = """
import kvsim.clock, kvsim.fleet.leap
print(kvsim.clock.to_ps(1), kvsim.fleet.leap.__file__.endswith(".py"))
"""


def probe(folder, **environment):
    environment = os.environ | environment | {"PYTHONPATH": str(folder)}
    return subprocess.check_output([sys.executable, "-c", PROBE], env=environment, text=True).split()


@needs_build
def test_an_edit_never_runs_stale_compiled_code(tmp_path):
    package = shutil.copytree(_compiled.PACKAGE, tmp_path / "kvsim", ignore=shutil.ignore_patterns("__pycache__"))
    assert probe(tmp_path) == [str(PS_PER_S), "False"]
    assert probe(tmp_path, KVSIM_COMPILED="0") == [str(PS_PER_S), "True"]

    clock = package / "clock.py"
    stamp = clock.stat()
    clock.write_text(clock.read_text().replace("seconds * 1e12", "seconds * 2e12"))
    os.utime(clock, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # of the same size and age
    shutil.rmtree(package / "__pycache__", ignore_errors=True)
    assert probe(tmp_path) == [str(2 * PS_PER_S), "True"]


def test_the_digest_covers_every_compiled_module():
    assert {file.parent for file in sources()} <= {_compiled.PACKAGE / layer for layer in _compiled._LAYERS}


def test_no_compiled_generator_expression_can_be_read_in_part():
    """mypyc makes a list of one at once. That is the same only where a call takes it whole, or mypyc inlines it."""
    takers = {"all", "any", "join", "max", "min", "next", "set", "sorted", "sum", "tuple", "update"}
    for file in sources():
        nodes = list(ast.walk(ast.parse(file.read_text())))
        calls = [node for node in nodes if isinstance(node, ast.Call) and node.args]
        taken = {call.args[0] for call in calls if ast.unparse(call.func).rpartition(".")[2] in takers}
        lazy = [node.lineno for node in nodes if isinstance(node, ast.GeneratorExp) and node not in taken]
        assert not lazy, f"{file}, lines {lazy}: write a list, or a function that yields"


def test_late_times_are_rounded_once():
    times = [2**53 + 1 + 2 * 7919 * n for n in range(1000)]
    assert [to_s(ps) for ps in times] == [ps / PS_PER_S for ps in times]


@pytest.mark.parametrize("lag_s", [0, 0.1])
def test_a_router_may_treat_what_it_is_given_as_plain_objects(lag_s):
    class Hoarder:
        def route(self, request, replicas):
            last = copy.copy((replicas + replicas)[-1])
            assert (last,) + replicas * 1 == (last, *replicas)
            last.sent = getattr(last, "sent", 0) + 1
            assert weakref.ref(last)().sent == request.index + 1
            assert pickle.loads(pickle.dumps(request)).id == copy.deepcopy(request).id == request.id
            return last

    summary = kvsim.run("agents", router=Hoarder, replicas=2, router_lag_s=lag_s, limit=120).summary
    assert [replica["requests"] > 0 for replica in summary["per_replica"]] == [False, True]


def test_a_policys_fault_names_only_its_own_code():
    class Faulty:
        def route(self, request, replicas):
            return replicas[9]

    with pytest.raises(kvsim.InputError, match=r"\([^;]*test_compiled.py, line \d+, in route\)"):
        kvsim.run("chat", router=Faulty, replicas=2, limit=5)
