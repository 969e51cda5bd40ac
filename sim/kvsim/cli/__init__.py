"""The `kvsim` command. Its flags are public; this code is private."""

import gc

gc.set_threshold(10**6)  # At Python's 700, a command spends 10% of its time looking for garbage that is not there.
