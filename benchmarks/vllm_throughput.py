"""Tokens per second of a vLLM engine on a CPU, stock against xqa.

python benchmarks/vllm_throughput.py [--model NAME] [--workload 1x4096 8x1024] [--new-tokens 64] [--rounds 3]

A workload is so many requests, which arrive together, by the length of their random prompts. "prompt" counts their
tokens until every request has its first answer, "decode" the answers after that, and "whole" all answers over all the
time. Each engine lives in a process of its own; they take turns at each step, and the median round counts.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from xqa._cli.bench.peers import OFFLINE

PLUGINS = {"stock": "", "xqa": "xqa"}
SETTLING_SECONDS = 0.02  # for the other engine's threads to stop spinning

engine: Any = None  # each worker process has one


class Step(NamedTuple):
    seconds: float
    answers: dict[str, int]  # how many tokens each request that got one now has


def start(plugins: str, args: argparse.Namespace) -> str:
    """Starts this process's engine, and says what it attends with."""
    global engine
    # With vLLM's own worker processes, the idle engine would spin on the other's cores.
    os.environ.update(OFFLINE, VLLM_PLUGINS=plugins, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    import torch
    from vllm import LLM

    llm = LLM(
        args.model,
        dtype=args.dtype,
        kv_cache_dtype=args.kv_cache_dtype,
        kv_cache_memory_bytes=int(args.cache_gib * 2**30),
        max_model_len=max(length for _, length in args.workload) + args.new_tokens,
        enforce_eager=not args.compile,
        enable_prefix_caching=False,  # every round has the same prompts
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
    )
    engine = llm.llm_engine
    add_requests(2, 64, 4)
    while step():  # warms up
        pass
    layers = engine.vllm_config.compilation_config.static_forward_context.values()
    impls = {type(layer.impl).__name__ for layer in layers if hasattr(layer, "impl")}
    return f"{', '.join(sorted(impls))} on {torch.get_num_threads()} threads"


def add_requests(requests: int, length: int, new_tokens: int) -> None:
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    vocabulary = range(engine.model_config.get_vocab_size())
    for request in range(requests):
        prompt = random.Random(request).choices(vocabulary, k=length)
        engine.add_request(str(request), {"prompt_token_ids": prompt}, greedy)


def step() -> Step | None:
    if not engine.has_unfinished_requests():
        return None
    began = time.perf_counter()
    outputs = engine.step()
    seconds = time.perf_counter() - began
    return Step(seconds, {output.request_id: len(output.outputs[0].token_ids) for output in outputs})


def rates_of(steps: list[Step], requests: int, length: int, new_tokens: int) -> dict[str, float]:
    """Tokens per second of one round."""
    answered: dict[str, int] = {}
    prompt = decode = 0.0
    for seconds, answers in steps:
        if len(answered) < requests:
            prompt += seconds
            answered |= answers
        else:
            decode += seconds
    return {
        "prompt": requests * length / prompt,
        "decode": (requests * new_tokens - sum(answered.values())) / decode,
        "whole": requests * new_tokens / (prompt + decode),
    }


def run_round(workers: dict[str, ProcessPoolExecutor], *work: int) -> dict[str, dict[str, float]]:
    """The engines take turns at every step, since a shared machine's speed drifts by more than they differ."""
    steps: dict[str, list[Step]] = {name: [] for name in workers}
    for worker in workers.values():
        worker.submit(add_requests, *work).result()
    busy = list(workers)
    while busy:
        for name in random.sample(busy, len(busy)):
            time.sleep(SETTLING_SECONDS)
            if taken := workers[name].submit(step).result():
                steps[name].append(taken)
            else:
                busy.remove(name)
    return {name: rates_of(taken, *work) for name, taken in steps.items()}


def workload(text: str) -> tuple[int, int]:
    requests, length = map(int, text.split("x"))
    return requests, length


def measure(workers: dict[str, ProcessPoolExecutor], rounds: int, *work: int) -> list[str]:
    """A cell for each phase: the median rate of each engine, and their ratio."""
    rates = [run_round(workers, *work) for _ in range(rounds)]
    cells = []
    for phase in ("prompt", "decode", "whole"):
        stock, ours = (statistics.median(rate[name][phase] for rate in rates) for name in PLUGINS)
        cells.append(f"{stock:.1f} -> {ours:.1f} ({ours / stock:.2f}x)")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", type=workload, nargs="+", default=[(1, 4096), (4, 1024), (8, 128)])
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--cache-gib", type=float, default=0.5, help="for each engine")
    parser.add_argument("--compile", action="store_true", help="let vLLM compile the model, which takes minutes")
    args = parser.parse_args()
    if args.new_tokens < 2 or args.rounds < 1:
        parser.error("--new-tokens must be at least 2, and --rounds at least 1")

    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in PLUGINS}
    starting = {name: worker.submit(start, PLUGINS[name], args) for name, worker in workers.items()}
    print(f"{args.model}, {args.dtype}, {args.new_tokens} new tokens")
    for name, started in starting.items():
        print(f"{name}: {started.result()}")
    print("\n| Requests x prompt | Prompt tokens/s | Decode tokens/s | Whole |\n| --- | --- | --- | --- |")
    for requests, length in args.workload:
        cells = measure(workers, args.rounds, requests, length, args.new_tokens)
        print(f"| {requests} x {length} | {' | '.join(cells)} |", flush=True)
    for worker in workers.values():
        worker.shutdown()


if __name__ == "__main__":
    main()
