"""Small objects: records that are built, serialised, parsed, indexed and dropped, and trees."""

import json
import zlib

ROUNDS = 2
RECORDS = 20_000
DEPTH = 15


def record(number: int) -> dict:
    tags = [f"tag{number * tag % 997}" for tag in range(number % 7)]
    return {"id": number, "name": f"user {number}", "score": number / 3, "tags": tags}


def tree(depth: int) -> tuple:
    return (tree(depth - 1), tree(depth - 1)) if depth else ()


def leaves(node: tuple) -> int:
    return leaves(node[0]) + leaves(node[1]) if node else 1


def work(first: int) -> int:
    text = json.dumps([record(number) for number in range(first, first + RECORDS)])
    index: dict[str, list[tuple[float, str]]] = {}
    for item in json.loads(text):
        for tag in item["tags"]:
            index.setdefault(tag, []).append((-item["score"], item["name"].upper()))
    best = sorted((tag, min(entries)) for tag, entries in index.items())
    return zlib.crc32(repr(best).encode()) + len(text.split(",")) + leaves(tree(DEPTH))


print(sum(work(turn * RECORDS) for turn in range(ROUNDS)))
