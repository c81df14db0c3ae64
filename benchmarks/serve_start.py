"""Times `pagedmoe serve` from the command to the first token of its first answer.

Usage: python benchmarks/serve_start.py [RUNS [FLAG...]]     The first run warms the caches, and does not count.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
import urllib.request

TARGET_SECONDS = 10
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}  # A cache too.
COMMAND = [sys.executable, "-P", "-m", "pagedmoe.cli.main", "serve", "--port=0"]
QUESTION = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 1}


def run(flags: list[str]) -> tuple[float, str]:
    """Seconds, and the log with the time of each line."""
    start, log = time.perf_counter(), ""
    with subprocess.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        try:
            for line in process.stderr:
                log += f"{time.perf_counter() - start:5.1f}  {line}"
                if url := re.match(r"Serving .* at (\S+)", line):
                    urllib.request.urlopen(f"{url[1]}/v1/chat/completions", json.dumps(QUESTION).encode()).close()
                    return time.perf_counter() - start, log
            sys.exit(log)
        finally:
            process.kill()


if __name__ == "__main__":
    _, *results = (run(sys.argv[2:]) for _ in range(1 + int(sys.argv[1] if len(sys.argv) > 1 else 5)))
    seconds, logs = zip(*results, strict=True)
    print(logs[-1])
    median = statistics.median(seconds)
    print(f"measured: first answer after {median:.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
    sys.exit(median > TARGET_SECONDS)
