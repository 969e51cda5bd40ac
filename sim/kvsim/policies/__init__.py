"""What a policy is written against. Everything here loads with the standard library alone, so that the class that
was simulated also runs inside vLLM and SGLang.
"""

from kvsim.policies._cache import Cache
from kvsim.policies._engine import Engine
from kvsim.policies._errors import PolicyError, require
from kvsim.policies._prefix import Prefix
from kvsim.policies._queue import Queue
from kvsim.policies._ranked import RankedEviction
from kvsim.policies._ranking import Ranking
from kvsim.policies._registry import admission, eviction, pair, router
from kvsim.policies._replica import Fleet, Replica
from kvsim.policies._request import Request
from kvsim.policies._sent_prompts import SentPrompts
from kvsim.policies._waiting import TreeNode, Waiting

__all__ = [
    "Cache",
    "Engine",
    "Fleet",
    "PolicyError",
    "Prefix",
    "Queue",
    "RankedEviction",
    "Ranking",
    "Replica",
    "Request",
    "SentPrompts",
    "TreeNode",
    "Waiting",
    "admission",
    "eviction",
    "pair",
    "require",
    "router",
]
