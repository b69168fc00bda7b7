"""What each kind of XQACache costs a model in bytes, in KL divergence and in the pass keys that it finds.

python benchmarks/transformers_caches.py [--models NAME...] [--context 6144] [--scored 64] [--draws N] [--states FOLDER]

The texts are two chapters of Python's language reference and the source of argparse, as the running interpreter
ships them, each with five-digit pass keys spread through it. The model runs in fp32. A prompt attends to itself
unrounded, so each is run once and its states fill every cache. The tokens after it are scored 16 at a time. A pass
key counts as found if, after a question, the model's first choice is right for every digit.

A prompt is too dear to run for many keys. So each of `--draws` writes other keys over the first ones, and computes
again only the states of their digits and of the sentence after them.
"""

import argparse
import copy
import gc
import inspect
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from xqa.integrations.transformers import XQACache, enable
from xqa.integrations.transformers._lazy import attend

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
TEXTS = {
    "compound": topics["compound"],
    "specialnames": topics["specialnames"],
    "argparse": inspect.getsource(argparse),
}
DOORS = ["red", "green", "blue", "yellow"]
STEP = 16
AFTER_A_KEY = 6  # tokens of ". Remember it." and the empty line
FP4 = torch.float4_e2m1fn_x2
CACHES = {
    "int8": lambda context: {"dtype": torch.int8},
    "fp8": lambda context: {"dtype": torch.float8_e4m3fn},
    "int8+fp4": lambda context: {"dtype": (torch.int8, FP4)},
    "fp4": lambda context: {"dtype": FP4},
    "budget": lambda context: {"budget": context // 8},
}


class Passage(NamedTuple):
    prompt: Tensor
    scored: Tensor
    questions: list[tuple[Tensor, int]]  # each with its answer at the end, and the answer's count of tokens
    places: list[int]  # of the answers in the prompt


def passage_of(tokenizer: Any, name: str, context: int, scored: int) -> Passage:
    def encode(text: str) -> list[int]:
        return tokenizer(text, verbose=False).input_ids

    ids, draw, questions, places = encode(TEXTS[name]), random.Random(name), [], []
    for index, door in enumerate(DOORS):
        lead, key = f"\n\nThe pass key of the {door} door is ", str(draw.randrange(10_000, 100_000))
        place = context * (2 * index + 1) // (2 * len(DOORS))
        ids[place:place] = encode(f"{lead}{key}. Remember it.\n\n")
        questions.append((torch.tensor(encode(lead + key)), len(encode(key))))
        places.append(place + len(encode(lead + key)) - len(encode(key)))
    if len(ids) <= context + scored:
        raise SystemExit(f"the text {name!r} has only {len(ids)} tokens")
    return Passage(torch.tensor(ids[:context]), torch.tensor(ids[context : context + scored]), questions, places)


def logits(model: Any, tokens: Tensor, cache: Any, **options: Any) -> Tensor:
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # up to 5.17
    return model(tokens[None].to(model.device), **{keyword: cache}, **options).logits[0].cpu()


def states_of(model: Any, prompt: Tensor, file: Path | None) -> list[tuple[Tensor, Tensor]]:
    if file is not None and file.exists():
        saved_prompt, states = torch.load(file, map_location=model.device)
        if torch.equal(saved_prompt.cpu(), prompt):
            return states
    logits(model, prompt, cache := DynamicCache(config=model.config), logits_to_keep=1)
    states = [(layer.keys.clone(), layer.values.clone()) for layer in cache.layers]
    if file is not None:
        torch.save((prompt, states), file)
    return states


def bytes_of(cache: Any) -> int:
    """Of every tensor that the cache keeps alive."""
    storages, seen, unvisited = {}, set(), [cache]
    while unvisited:
        each = unvisited.pop()
        if isinstance(each, Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        elif id(each) not in seen and not isinstance(each, type):
            seen.add(id(each))
            unvisited += gc.get_referents(each)
    return sum(storages.values())


def filled(config: Any, states: list[tuple[Tensor, Tensor]], **options: Any) -> XQACache:
    cache = XQACache(config, **options)
    for index, (keys, values) in enumerate(states):
        cache.update(keys, values, index)
    return cache


def run(model: Any, passage: Passage, cache: XQACache) -> tuple[Tensor, Tensor]:
    """The log probabilities after the scored tokens, and whether each pass key is found."""
    scored = torch.cat([logits(model, step, cache) for step in passage.scored.split(STEP)])
    return scored.log_softmax(dim=1), torch.tensor([finds(model, *each, cache) for each in passage.questions])


def finds(model: Any, question: Tensor, digits: int, cache: XQACache) -> bool:
    answer = logits(model, question[:-1], cache, logits_to_keep=digits).argmax(dim=1)
    cache.crop(1 - len(question))
    return torch.equal(answer, question[-digits:])


def redraw(model: Any, passage: Passage, states: list[tuple[Tensor, Tensor]], keys: list[Tensor]) -> list[Any]:
    """Writes these keys over those in `states`, and returns the questions that the exact model then answers."""
    questions, cache = [], filled(model.config, states)
    for (question, digits), place, key in reversed([*zip(passage.questions, passage.places, keys, strict=True)]):
        cache.crop(place - cache.get_seq_length())
        tokens = torch.cat([key, passage.prompt[place + digits :]])[: digits + AFTER_A_KEY]
        logits(model, tokens, cache, logits_to_keep=1)
        for layer, held in zip(cache.layers, states, strict=True):
            for old, new in zip(held, (layer.keys, layer.values), strict=True):
                old[:, :, place : place + len(tokens)] = new[:, :, place:]
        questions.append((torch.cat([question[:-digits], key]), len(key)))
    cache = filled(model.config, states)
    return [each for each in questions if finds(model, *each, cache)]


def scale_a_pair(model: Any, states: list[tuple[Tensor, Tensor]], pair: int, factor: float) -> None:
    """Makes one RoPE pair of the keys larger and that of the queries smaller, which changes no logit."""
    for layer, (keys, _) in zip(model.model.layers, states, strict=True):
        half = keys.shape[3] // 2
        layer.self_attn.k_proj.weight[pair::half] *= factor
        layer.self_attn.q_proj.weight[pair::half] /= factor
        keys[..., pair::half] *= factor


def share_of_bf16(config: Any, context: int, options: dict[str, Any]) -> float:
    """A layer's memory, spare room included, over the bytes of its tokens in bf16."""
    config = copy.deepcopy(config)
    config.num_hidden_layers = 1
    states = torch.randn(1, config.num_key_value_heads, context, config.head_dim).bfloat16()
    cache = filled(config, [(states, states)], **options)
    step = states[:, :, :1]
    attend(step.transpose(1, 2), *cache.update(step, step, 0))
    return bytes_of(cache) / (2 * states.nbytes)


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--texts", nargs="+", default=TEXTS, choices=TEXTS)
    parser.add_argument("--caches", nargs="+", default=CACHES, choices=CACHES)
    parser.add_argument("--context", type=int, default=6144)
    parser.add_argument("--scored", type=int, default=64)
    parser.add_argument("--draws", type=int, default=0, help="how many times to draw the pass keys again")
    parser.add_argument("--large-pair", type=int, help="scale this RoPE pair of the keys by 16, and the queries' down")
    parser.add_argument("--states", type=Path, help="a folder that keeps the prompts' states between runs")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    caches = {name: CACHES[name](args.context) for name in args.caches}
    for name in args.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(args.device)
        enable(model)
        results: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = {cache: [] for cache in ["exact", *caches]}
        tokenizer, redrawn = AutoTokenizer.from_pretrained(name), {cache: list[bool]() for cache in caches}
        for text in args.texts:
            passage = passage_of(tokenizer, text, args.context, args.scored)
            states = states_of(model, passage.prompt, args.states and args.states / f"{Path(name).name}-{text}.pt")
            if args.large_pair is not None:
                scale_a_pair(model, states, args.large_pair, 16)
            exact, findable = run(model, passage, filled(model.config, states))
            for cache, rows in results.items():
                got, found = exact, findable
                if cache in caches:
                    got, found = run(model, passage, filled(model.config, states, **caches[cache]))
                divergence, same = (exact.exp() * (exact - got)).sum(dim=1), got.argmax(dim=1) == exact.argmax(dim=1)
                rows.append((divergence, same, found[findable]))
            for draw in range(args.draws):
                numbers = random.Random(f"{name} {text} {draw}").sample(range(10_000, 100_000), len(DOORS))
                questions = redraw(model, passage, states, [torch.tensor(tokenizer(str(n)).input_ids) for n in numbers])
                for cache, options in caches.items():
                    held = filled(model.config, states, **options)
                    redrawn[cache] += [finds(model, *each, held) for each in questions]
            if args.large_pair is not None:
                scale_a_pair(model, states, args.large_pair, 1 / 16)

        print(name)
        print(f"{'cache':<12}{'of bf16':>9}{'mean KL':>9}{'worst text':>12}{'same top token':>16}{'pass keys':>11}")
        for cache, rows in results.items():
            divergence, same, found = map(torch.cat, zip(*rows, strict=True))
            share = share_of_bf16(model.config, args.context, caches.get(cache, {}))
            worst = max(row[0].mean() for row in rows)
            row = f"{share:>9.1%}{divergence.mean():>9.4f}{worst:>12.4f}{same.float().mean():>16.1%}"
            print(f"{cache:<12}{row}{f'{found.sum()} of {len(found)}':>11}", flush=True)
        for cache, answers in redrawn.items() if args.draws else ():
            print(f"{cache}: {sum(answers)} of the {len(answers)} redrawn keys that the exact model finds", flush=True)


if __name__ == "__main__":
    main()
