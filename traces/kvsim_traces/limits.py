"""Bounds on input. They lie far above real use, and exist so that a broken or hostile file is refused quickly."""

MAX_RECORD_CHARS = 64 * 2**20
"""One line, or one element of a JSON array."""
MAX_NESTING = 100
MAX_BLANK_CHARS = 1_000_000
"""Blanks, empty lines or empty cells that follow one another."""
MAX_TOKENS = 100_000_000
"""In one prompt or one output."""
MAX_REQUESTS = 50_000_000
MAX_SEGMENTS = 500_000_000
"""In a whole trace: blocks, named segments and token ids. Those that turns share do not count."""
MAX_GENERATED = 5_000_000
"""Any count but that of its requests that a generator is asked for; the requests that --users adds."""
MAX_REPEATS = 2_000
"""Turns in a generated session; documents or tools in a generated prompt."""
MAX_MESSAGES = 10_000
"""In one ShareGPT conversation. Under some chat templates, its reading time grows with their square."""
MAX_SECONDS = 1e10
"""A time or a pause; about 300 years."""
MAX_WORKLOAD_CHARS = 2**20
MAX_PIPED_PARQUET_BYTES = 2**29
"""Parquet that is piped or compressed as a whole has to be held in memory."""
MAX_BAD_IN_A_ROW = 10_000
"""Lines that are skipped one after another."""
