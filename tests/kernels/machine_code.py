"""The machine code of a shipped kernel for sm_90, and the shortest ways through it."""

import functools
import re
import subprocess
import tempfile
from bisect import bisect
from collections import deque
from importlib.metadata import files
from itertools import groupby

from xqa import _C

LINE = re.compile(r"^(?:(\.L_\w+):|\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;)", re.MULTILINE)


class Listing:
    def __init__(self, text):
        self.instructions, self._labels = [], {}
        for label, instruction in LINE.findall(text):
            if label:
                self._labels[label] = len(self.instructions)
            else:
                self.instructions.append(instruction)

    @staticmethod
    @functools.cache
    def of(prefix):
        """The one kernel whose name begins so."""
        (spec,) = (spec for spec in _C.precompiled_specs(90) if spec.name.startswith(prefix))
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(_C.jit_compile(spec).cubin.image)
            cubin.flush()
            return Listing.read(cubin.name)

    @staticmethod
    def read(path):
        (disassembler,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
        return Listing(subprocess.check_output([disassembler, "-c", path], text=True))

    def find(self, pattern):
        return [index for index, text in enumerate(self.instructions) if re.search(pattern, text)]

    def way(self, *stops):
        """The instructions on the shortest way from the first stop through the others, less the first."""
        return [self.instructions[index] for leg in map(self._leg, stops, stops[1:]) for index in leg]

    def _leg(self, start, goal):
        came_from, queue = {}, deque([start])
        while goal not in came_from:
            index = queue.popleft()
            for successor in self._successors(index):
                if successor not in came_from:
                    came_from[successor] = index
                    queue.append(successor)
        leg = [goal]
        while came_from[leg[-1]] != start:
            leg.append(came_from[leg[-1]])
        return reversed(leg)

    def _successors(self, index):
        text = self.instructions[index]
        if branch := re.search(r"\bBRA\b.*\((\.L_\w+)\)", text):
            yield self._labels[branch[1]]
        if not re.match(r"BRA `|EXIT$|RET\b", text):
            yield index + 1


def count(pattern, instructions):
    return sum(bool(re.search(pattern, text)) for text in instructions)


def instructions_before_first_copy(name):
    """In the order of the listing, whichever branches a call takes."""
    return Listing.of(name).find("LDGSTS|UTMALDG")[0]


def wgmma_turn(name):
    """A turn of the main loop, from its first product on, where no token is masked and no reference moves."""
    listing = Listing.of(name)
    first = listing.find("HGMMA")[0]
    release = next(index for index in listing.find(r"SYNCS\.ARRIVE") if index > first)
    return listing.way(first, release, first)


def while_a_product_is_in_flight(instructions):
    """They must begin with a product."""
    groups = 0
    for text in instructions:
        if wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", text):
            groups = min(groups, int(wait[1], 16))
        elif re.search(r"HGMMA.*gsb0", text):
            groups += 1
        elif groups > 0:
            yield text


def epilogues(name):
    """A warp's ways between the barriers that end a piece: with an output, and with a partial result."""
    listing = Listing.of(name)
    barriers = listing.find(r"\bBAR\.SYNC\S* 0x1,")
    start = next(index for index in barriers if index > listing.find("HG?MMA")[-1])

    turns = [index for index in listing.find(r"LDSM\S*\.MT") if index > start]
    reciprocal = max(index for index in listing.find(r"MUFU\.RCP") if index < turns[0])
    tail = max(index for index in listing.find(r"STS\.64") if index < reciprocal)
    stores = [index for index in listing.find(r"\bSTG") if index > start]
    rows = [index for index in stores if index > turns[0]][: len(turns)]
    parts = max((list(run) for _, run in groupby(stores, lambda index: bisect(barriers, index))), key=len)
    end = next(index for index in barriers if index > rows[-1])
    return listing.way(start, tail, reciprocal, *rows, end), listing.way(start, *parts, end)
