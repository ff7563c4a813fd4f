"""Rewards responses that finish without repeating a word. Use with --reward-command 'python3 examples/reward.py'."""

import json
import sys


def score(response: str, finished: bool) -> float:
    words = response.lower().split()
    return len(set(words)) / len(words) if words and finished else 0.0


for line in sys.stdin:
    print(json.dumps([score(record["response"], record["finished"]) for record in json.loads(line)]), flush=True)
