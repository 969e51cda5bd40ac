"""Policies by name, from a file and from an installed package."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvsim
from kvsim.policies import PolicyError
from kvsim.policies._loading import load_policy

TINY = ("w1-a", "--limit", 12, "--warmup", 0)
NEWEST = '''
from kvsim.policies import admission, pair

pair("newest-lfu", admission="newest", eviction="lfu")


@admission("newest")
class Newest:
    """Serve the newest.

    More words.
    """

    def __init__(self, tau=10, name: str = "x", loud: bool = False, cap: int | None = 3):
        self.settings = tau, name, loud, cap

    def order(self, queue):
        print("a stray print")
        return list(queue)[::-1]


@admission("fcfs")
class Usurper(Newest):
    pass
'''
PLAIN = re.sub(r"(?m)^(@admission|pair).*\n", "", NEWEST)  # these would stay registered in the tests' process


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(PLAIN)
    return tmp_path / "mine.py"


def test_settings_take_the_constructors_types(file):
    policy = load_policy("admission", f"{file}:Newest:tau=2.5, name=7,loud=on,cap=none")
    assert policy.create().settings == (2.5, "7", True, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_loads_however_it_was_saved(file, encoding):
    file.write_bytes(PLAIN.replace('"x"', '"é"').replace("\n", "\r\n").encode(encoding))
    assert load_policy("admission", f"{file}:Newest").create().settings[1] == "é"


def test_a_changed_file_is_read_again(file):
    load_policy("admission", f"{file}:Newest")
    file.write_text(PLAIN.replace("tau=10", "tau=20"))
    assert load_policy("admission", f"{file}:Newest").create().settings[0] == 20


def test_a_constructor_that_takes_a_seed_gets_the_runs():
    class Seeded:
        def __init__(self, seed=0):
            self.seed = seed

        def order(self, queue):
            return queue

    assert load_policy("admission", Seeded).create(seed=7).seed == 7


@pytest.mark.parametrize(
    ("kind", "spec", "message"),
    [
        ("admission", "peeek", "Did you mean 'peek'"),
        ("admission", "lru", "Unknown admission policy 'lru'"),
        ("admission", "k-lpm:kk=2", "no setting 'kk'.*Choose from: k"),
        ("admission", "k-lpm:2", "key=value"),
        ("admission", "k-lpm:k=2.5", "must be of type int"),
        ("admission", "k-lpm:k=0", r"Policy k-lpm:k=0: k must be 1 or more\.$"),
        ("admission", "peek:share=nan", "must be of type float"),
        ("admission", "peek:share=70", "from 0 to 1"),
        ("admission", "dlpm:quantum=inf", "quantum must be"),
        ("eviction", "peek:mode=clusters", "plain, cluster, recency, decay"),
        ("admission", "absent.py:Newest", "Cannot read the policy file"),
        ("admission", "{file}", "needs a class name"),
        ("admission", "{file}:Newst", "Did you mean 'Newest'"),
        ("routing", "{file}:Newest", r"no method route\(\)"),
    ],
)
def test_a_bad_spec_says_what_to_change(file, kind, spec, message):
    with pytest.raises(PolicyError, match=message):
        load_policy(kind, spec.format(file=file))


@pytest.mark.parametrize(("source", "message"), [("class Mine(:", "SyntaxError"), ("\nimport absent_", "line 2")])
def test_a_file_that_does_not_run_is_named(file, source, message):
    file.write_text(source)
    with pytest.raises(PolicyError, match=rf"mine\.py.*{message}"):
        load_policy("admission", f"{file}:Mine")


def test_a_misspelled_hook_is_refused_rather_than_never_called(file):
    file.write_text("class Mine:\n    def order(self, queue): ...\n    def on_admitted(self): ...")
    with pytest.raises(PolicyError, match=r"on_admitted.*perhaps to on_admit\(\)"):
        load_policy("admission", f"{file}:Mine")


def test_a_policy_may_extend_a_built_in_type(file):
    file.write_text("class Mine(dict):\n    def order(self, queue): ...")
    assert load_policy("admission", f"{file}:Mine").create() == {}


def test_a_policy_that_sorts_the_tree_in_place_stops_the_run():
    class InPlace:
        def order(self, queue):
            queue.tree.members.sort(key=lambda request: -request.index)
            return list(queue.tree.members)

    with pytest.raises(kvsim.InputError, match="use sorted"):
        kvsim.run("w1-a", limit=20, time_scale=0, admission=InPlace)


def install(folder, monkeypatch, source):
    (folder / "theirs.py").write_text(source)
    (info := folder / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[kvsim.policies]\ntheirs = theirs\n")
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_an_installed_package_adds_policies_but_replaces_none(cli, tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, NEWEST)
    listed = {policy["name"]: policy for policy in json.loads(cli("policies", "--json").stdout)["admission"]}
    assert listed["newest"]["description"] == "Serve the newest."
    assert listed["newest"]["settings"] == {"tau": 10, "name": "x", "loud": False, "cap": 3}
    assert listed["fcfs"]["description"] == "Serve in arrival order."
    config = json.loads(cli("run", *TINY, "--policy", "newest-lfu:tau=1", "--json").stdout)["config"]
    assert (config["admission"], config["eviction"]) == ("newest:tau=1", "lfu")


def test_a_broken_package_is_named(cli, tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "raise RuntimeError('broken')")
    done = cli("policies")
    assert (done.returncode, done.stdout) == (2, "")
    assert "theirs" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_misbehaving_policy_stops_the_command_with_its_name(cli, file):
    file.write_text(PLAIN.replace("[::-1]", " * 2"))
    done = cli("run", *TINY, "--admission", "mine.py:Newest", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(r"Policy mine\.py:Newest returned request \d+ twice", done.stderr)
    assert "Traceback" not in done.stderr


def test_every_policy_is_listed_and_documented():
    listed = kvsim.list_policies().policies
    manual = (Path(__file__).parents[2] / "docs" / "policies.md").read_text()
    assert {"admission", "eviction", "routing"} == set(listed["kind"])
    for policy in listed[listed["kind"] != "routing"].itertuples():
        assert policy.description
        assert f"`{policy.name}`" in manual
        assert policy.name == "smith" or all(f"`{setting}=" in manual for setting in policy.settings)


def test_policies_load_with_the_standard_library_alone():
    code = "from kvsim.policies._registry import classes; classes('admission', 'peek'); classes('eviction', 'peek')"
    folder = Path(kvsim.__file__).parents[1]
    assert subprocess.run([sys.executable, "-S", "-c", code], cwd=folder, check=False).returncode == 0


def test_a_file_that_fills_every_part_is_run_once(tmp_path, capsys):
    (file := tmp_path / "all.py").write_text(
        "from kvsim.policies import RankedEviction\nprint('it ran')\n"
        "class Both(RankedEviction):\n    def rank(self, prefix): return 0\n    def order(self, queue): return queue\n"
        "class First:\n    def route(self, request, replicas): return replicas[0]\n"
    )
    kvsim.run("chat", limit=5, policy=f"{file}:Both", router=f"{file}:First", replicas=2)
    assert capsys.readouterr().err.count("it ran") == 1


@pytest.mark.parametrize(("spec", "warns"), [("deadline", 1), ("deadline:margin=0.1", 1), ("deadline:default_s=9", 0)])
def test_deadline_warns_of_a_trace_without_deadlines(spec, warns):
    warnings = kvsim.run("chat", limit=5, admission=spec).summary["warnings"]
    assert sum("No request has a deadline" in warning for warning in warnings) == warns


def test_a_policy_warns_only_of_a_field_that_no_request_has():
    class Picky:
        def __init__(self, field="priority"):
            self.warnings_without = {"session": "No sessions.", field: "No priorities."}

        def order(self, queue):
            return queue

    warnings = kvsim.run("chat", limit=5, admission=Picky).summary["warnings"]
    assert ("No sessions." in warnings, "No priorities." in warnings) == (False, True)
    with pytest.raises(kvsim.InputError, match="keys are among deadline_s"):
        kvsim.run("chat", limit=5, admission=Picky("deadline"))
