from types import ModuleType

import kvsim
import kvsim_traces
from kvsim.sweeps.identity import code_digest, packages_digest


def test_a_digest_follows_the_code_and_nothing_else(tmp_path):
    def digest(name, text):
        (tmp_path / name).write_text(text)
        package = ModuleType("package")
        package.__path__ = [str(tmp_path)]
        return packages_digest((package,))

    first = digest("policy.py", "x = 1")
    assert digest("policy.pyc", "compiled") == first != digest("policy.py", "x = 2")


def test_the_digest_that_workers_are_held_to_covers_the_simulator_and_the_readers():
    assert code_digest() == packages_digest((kvsim, kvsim_traces))
