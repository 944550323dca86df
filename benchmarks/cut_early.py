"""Replays finished answers through the loop watcher, to see what `cutEarly` would save and lose.

    python benchmarks/cut_early.py --max-ratio 6 answers.parquet ...

Each file has a `response` column; other files are skipped. Built-in shapes that repeat on request follow.
"""

import argparse
import time
from pathlib import Path

import pyarrow.parquet as pq

from tracemill.rules.compression import LoopWatcher, ratio

PIECE_CHARS = 4  # about a token


def cut_at(text: str, max_ratio: float) -> int | None:
    watcher = LoopWatcher(max_ratio)
    ends = range(PIECE_CHARS, len(text), PIECE_CHARS)
    return next((end for end in ends if watcher(text[end - PIECE_CHARS : end])), None)


def report(name: str, texts: list[str], max_ratio: float) -> None:
    over = over_chars = cut = lost = saved = 0
    for text in texts:
        end, is_over = cut_at(text, max_ratio), ratio(text) > max_ratio
        over += is_over
        over_chars += len(text) * is_over
        if end:
            cut += 1
            lost += not is_over
            saved += len(text) - end
    print(
        f"{name:28} {len(texts):6,} answers {sum(map(len, texts)):11,} chars | over the bound {over:4}"
        f" ({over_chars:9,} chars) | cut {cut:4}, of which would pass {lost:3} | saved {saved:9,} chars"
    )


def shapes() -> dict[str, str]:
    def table(rows: int) -> str:
        lines = (f"| {n:<10} | {n**2:<10} | {n**3:<10} |" for n in range(1, rows + 1))
        return "| n | square | cube |\n|---|---|---|\n" + "\n".join(lines)

    def staircase(steps: int) -> str:
        words = (__doc__ or "").split() * 4
        return "\n".join(" " * n + word for n, word in enumerate(words[:steps]))

    return {
        "table, 50 rows": table(50),
        "table, 500 rows": table(500),
        "staircase, 30 steps": staircase(30),
        "staircase, 100 steps": staircase(100),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--max-ratio", type=float, default=6)
    arguments = parser.parse_args()

    answers: list[str] = []
    for path in arguments.files:
        if "response" in pq.read_schema(path).names:
            texts = pq.read_table(path)["response"].drop_null().to_pylist()
            report(path.stem, texts, arguments.max_ratio)
            answers += texts
    report("all", answers, arguments.max_ratio)
    report("over 20,000 characters", [text for text in answers if len(text) > 20_000], arguments.max_ratio)
    report("with a table", [text for text in answers if text.count("|\n") >= 5], arguments.max_ratio)
    for name, text in shapes().items():
        report(f"{name} ({ratio(text):.1f})", [text], arguments.max_ratio)

    joined = "".join(answers)
    for size in (10**4, 10**5, 10**6):
        started, repeats = time.process_time(), 10**6 // size
        for _ in range(repeats):
            cut_at(joined[:size], float("inf"))
        print(f"watching {size:9,} chars: {time.process_time() - started:.2f} CPU-s a million")


if __name__ == "__main__":
    main()
