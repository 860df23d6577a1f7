"""Ship a policy's bfloat16 weights after each step of RL, to a receiver that has those of the step before."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import zstandard

import gradstore
from benchmarks.harness import Bar, Step, check_same, folder_bytes, print_table, raw_bytes, timed
from gradstore.codecs import decode_delta, encode_delta
from gradstore.runtime.threads import default_threads

RATES = (1e-6, 1e-5)
SKIPPED_STEPS, STEPS = 10, 6  # Adam's first updates are its largest
GROUP, PROMPT_TOKENS, NEW_TOKENS = 8, 8, 12
STORE = "gradstore `put`, `replay`"


def policy_weights(rate: float) -> Iterator[Step]:
    """REINFORCE with group-normalised rewards, which favour long words. AdamW updates float32 master weights."""
    import torch
    import transformers

    from benchmarks.traces import TEXT, windows

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer(TEXT[:200_000], verbose=False).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0)
    for step in range(-SKIPPED_STEPS, STEPS):
        prompts = windows(tokens, 1, PROMPT_TOKENS).repeat(GROUP, 1)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        ids = model.generate(prompts, do_sample=True, pad_token_id=tokenizer.eos_token_id, **lengths)
        rewards = torch.tensor([float(len(text)) for text in tokenizer.batch_decode(ids)])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        logits = model(ids).logits[:, PROMPT_TOKENS - 1 : -1]
        chosen = logits.log_softmax(-1).gather(-1, ids[:, PROMPT_TOKENS:, None])
        optimizer.zero_grad()
        (-advantages * chosen.mean((1, 2))).mean().backward()
        optimizer.step()
        if step >= 0:
            yield {name: each.detach().numpy().astype(ml_dtypes.bfloat16) for name, each in model.named_parameters()}


def words(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint16)


def xor_encode(before: np.ndarray, after: np.ndarray) -> bytes:
    return zstandard.compress(words(before) ^ words(after), 1)


def xor_decode(before: np.ndarray, data: bytes) -> np.ndarray:
    return np.bitwise_xor(words(before), np.frombuffer(zstandard.decompress(data), np.uint16), out=words(before))


def pairs_encode(before: np.ndarray, after: np.ndarray) -> bytes:
    indices = np.flatnonzero(words(before) != words(after))
    return indices.astype(np.uint32).tobytes() + words(after)[indices].tobytes()


def pairs_decode(before: np.ndarray, data: bytes) -> np.ndarray:
    count = len(data) // 6
    words(before)[np.frombuffer(data, np.uint32, count)] = np.frombuffer(data, np.uint16, offset=4 * count)
    return before


def gaps_encode(before: np.ndarray, after: np.ndarray) -> bytes:
    indices = np.flatnonzero(words(before) != words(after))
    gaps = np.diff(indices, prepend=0).astype(np.uint32).view(np.uint8).reshape(-1, 4)
    return zstandard.compress(gaps.T.tobytes() + words(after)[indices].tobytes(), 1)


def gaps_decode(before: np.ndarray, data: bytes) -> np.ndarray:
    count = len(data := zstandard.decompress(data)) // 6
    gaps = np.frombuffer(data, np.uint8, 4 * count).reshape(4, count).T.copy().view(np.uint32)
    words(before)[np.cumsum(gaps)] = np.frombuffer(data, np.uint16, offset=4 * count)
    return before


def zipnn_coder() -> Any:
    from zipnn import ZipNN

    return ZipNN(bytearray_dtype="bfloat16", delta_compressed_type="byte", threads=default_threads())


def zipnn_encode(before: np.ndarray, after: np.ndarray) -> bytes:
    return zipnn_coder().compress(words(after).data.cast("B"), delta_second_data=words(before).data.cast("B"))


def zipnn_decode(before: np.ndarray, data: bytes) -> np.ndarray:
    return np.frombuffer(zipnn_coder().decompress(data, delta_second_data=words(before).data.cast("B")), np.uint16)


class Method(NamedTuple):
    encode: Callable[[np.ndarray, np.ndarray], bytes]
    decode: Callable[[np.ndarray, bytes], np.ndarray]
    """It may update the receiver's weights in place."""
    has_threads: bool = False
    """If not, the tensors are spread over all cores."""


METHODS = {
    "gradstore `encode_delta`": Method(encode_delta, decode_delta, has_threads=True),
    "XOR, zstd": Method(xor_encode, xor_decode),
    "indices and values": Method(pairs_encode, pairs_decode),
    "gaps and values, zstd": Method(gaps_encode, gaps_decode),
    "ZipNN's delta mode": Method(zipnn_encode, zipnn_decode, has_threads=True),
}


def measure(steps: list[Step], scratch: Path) -> dict[str, list[float]]:
    """By method, the medians of an update's bytes, the seconds to make it, and the seconds to apply it."""
    found = defaultdict(list)
    with ThreadPoolExecutor(default_threads()) as pool:
        for number, (before, after) in enumerate(pairwise(steps)):
            for name in Random(number).sample(list(METHODS), len(METHODS)):
                encode, decode, has_threads = METHODS[name]
                each, received = map if has_threads else pool.map, [array.copy() for array in before.values()]
                making, update = timed(lambda *call, each=each: list(each(*call)), encode, received, after.values())
                applying, result = timed(lambda *call, each=each: list(each(*call)), decode, received, update)
                check_same(result, after)
                found[name].append((sum(map(len, update)), making, applying))
    with gradstore.open(scratch) as store:
        puts = [(timed(store.put, step, ref="run")[0], folder_bytes(scratch)) for step in steps]
        versions = store.replay("run")
        next(versions)
        for ((_, size_before), (making, size)), step in zip(pairwise(puts), steps[1:], strict=True):
            applying, (_, result) = timed(next, versions)
            check_same(result.values(), step)
            found[STORE].append((size - size_before, making, applying))
    return {name: [median(column) for column in zip(*found[name], strict=True)] for name in (STORE, *METHODS)}


def report(rate: float, steps: list[Step], scratch: Path) -> Bar:
    found, raw = measure(steps, scratch / str(rate)), raw_bytes(steps[0])
    changed = median(
        sum(np.count_nonzero(words(before[name]) != words(after[name])) for name in after) / (raw // 2)
        for before, after in pairwise(steps)
    )
    rows = (
        [name, f"{size / raw:.2%}", f"{making * 1e3:.0f}", f"{applying * 1e3:.0f}"]
        for name, (size, making, applying) in found.items()
    )
    title = f"Updates of {raw / 1e6:.0f} MB of weights at a learning rate of {rate:g}, where {changed:.1%} change"
    print_table(title, ("Method", "Size", "Make, ms", "Apply, ms"), rows)
    best_peer = min(size for name, (size, *_) in found.items() if "gradstore" not in name)
    return Bar(f"An update at {rate:g}: size in the store / best peer", found[STORE][0] / best_peer, at_most=0.9)


def run(traces: Path, scratch: Path) -> list[Bar]:
    return [report(rate, list(policy_weights(rate)), scratch) for rate in RATES]
