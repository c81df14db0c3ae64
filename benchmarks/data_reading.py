"""Time to read a JSON Lines file with --skip_bad_rows, when a tenth of its lines are broken. It should be linear.

python benchmarks/data_reading.py
"""

import json
import tempfile
import time
from pathlib import Path

from pagedmoe.models.hf.tokenizer import Tokenizer
from pagedmoe.train.data import DataOptions, load_examples


def main() -> None:
    tokenizer, line = Tokenizer.of_bytes(), json.dumps({"prompt": "Why? " * 60, "completion": "So. " * 20})
    print("rows    CPU seconds (measured)")
    for rows in (20_000, 40_000, 80_000):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.jsonl")
            path.write_text("\n".join(line[:-9] if number % 10 == 9 else line for number in range(rows)))
            start = time.process_time()
            load_examples(str(path), tokenizer, DataOptions(skip_bad_rows=True))
            print(f"{rows:<7,} {time.process_time() - start:.1f}")


if __name__ == "__main__":
    main()
