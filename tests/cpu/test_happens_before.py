"""On random programs, compares the search for races with a plain model that has a vector clock per thread."""

import itertools
import random

import numpy as np
import pytest

from tests.cpu.checking import HEADER, checked_context, mistake_of

BLOCKS, BLOCK = 2, 96
THREADS = BLOCKS * BLOCK


class Program:
    """Straight code in which each instruction is run by chosen threads, with the order that it implies."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.scope = self.random.choice(["gpu", "gpu", "cta"])
        # Only a few threads access memory or pass messages, so that chains of them are likely.
        near = [0, 1, 2, 9, 31, 32, 33, 64, 96, 97, 128]
        self.actors = self.random.sample(near, self.random.randint(2, 5))
        self.clocks = np.eye(THREADS, dtype=np.int64)
        self.released = {}
        self.lines = []
        self.accesses = []

    def emit(self, threads, text):
        self.lines.append("mov.pred chosen, 0;")
        for word in {thread // 32 for thread in threads}:
            mask = sum(1 << thread % 32 for thread in threads if thread // 32 == word)
            self.lines.append(
                f"and.b32 t, bit, {mask}; setp.ne.u32 q, t, 0; setp.eq.and.u32 q, warp, {word}, q;"
                "or.pred chosen, chosen, q;"
            )
        self.lines += [f"@chosen {instruction};" for instruction in text.split(";")]

    def join(self, givers, takers):
        self.clocks[takers] = np.maximum(self.clocks[takers], self.clocks[givers].max(axis=0))
        self.clocks[givers, givers] += 1

    def barrier(self):
        block = self.random.randrange(BLOCKS)
        self.emit(threads := list(range(block * BLOCK, (block + 1) * BLOCK)), "bar.sync 0")
        self.join(threads, threads)

    def named_barrier(self):
        block, only_arrives = self.random.randrange(BLOCKS), self.random.random() < 0.5
        first, second = (
            [block * BLOCK + 32 * w + i for i in range(32)] for w in self.random.sample(range(3), 2)
        )
        if only_arrives:
            self.emit(first, "bar.arrive 1, 64")
        self.emit(waiters := second if only_arrives else first + second, "bar.sync 1, 64")
        self.join(first + second, waiters)

    def syncwarp(self):
        actor, size = self.random.choice(self.actors), self.random.choice([2, 4, 16, 32, None, None])
        lanes = (
            range(actor % 32 & -size, (actor % 32 & -size) + size)
            if size
            else {actor % 32, *self.some_lanes()}
        )
        threads = [actor // 32 * 32 + lane for lane in lanes]
        self.emit(threads, f"bar.warp.sync {sum(1 << lane for lane in lanes)}")
        self.join(threads, threads)

    def some_lanes(self):
        return self.random.sample([0, 1, 2, 9, 31], 2)

    def message(self):
        flag, actor = self.random.randrange(2), self.random.choice(self.actors)
        threads = self.random.choice(
            [[actor], sorted(self.actors), list(range(actor & -32, (actor & -32) + 32))]
        )
        fence = f"fence.acq_rel.{self.scope}"
        self.emit(
            threads, f"{fence}; atom.add.u32 t, [data+{4096 + 4 * flag}], 1; {fence}; add.u32 sum, sum, t"
        )
        for thread in threads:
            key = flag, thread // BLOCK if self.scope == "cta" else None
            self.released[key] = np.maximum(self.released.get(key, 0), self.clocks[thread])
            self.clocks[thread] = self.released[key]
            self.clocks[thread, thread] += 1

    def access(self):
        """Note a place at which a thread could access memory."""
        thread = self.random.choice(self.actors)
        self.accesses.append((len(self.lines), thread, self.clocks[thread].copy()))

    def ptx(self, pairs):
        """Return the program, in which each pair of accesses goes to a word of its own."""
        inserted = [[] for _ in range(len(self.lines) + 1)]
        for word, pair in enumerate(pairs):
            verbs = self.random.choice(["rw", "wr", "ww"])
            for verb, (line, thread, _) in zip(verbs, pair, strict=True):
                text = f"ld.u32 t, [data+{4 * word}]" if verb == "r" else f"st.u32 [data+{4 * word}], id"
                inserted[line].append(f"setp.eq.u32 q, id, {thread}; @q {text};")
        body = "\n".join(
            itertools.chain(
                *([*extra, line] for extra, line in zip(inserted, [*self.lines, ""], strict=True))
            )
        )
        return f"""{HEADER}.entry k(.param .u64 x) {{
            .reg .b64 data; .reg .b32 id, t, bit, warp, sum; .reg .pred chosen, q;
            ld.param.u64 data, [x]; mov.u32 id, %tid.x; mov.u32 t, %ctaid.x; mad.lo.u32 id, t, {BLOCK}, id;
            shr.u32 warp, id, 5; mov.u32 bit, %lanemask_eq;
            {body} }}""".encode()


@pytest.mark.parametrize("seeds", [range(20)])
def test_a_pair_of_accesses_is_reported_if_and_only_if_it_is_unordered(seeds):
    counts = {True: 0, False: 0}
    with checked_context() as ctx:
        data = ctx.upload(np.zeros(2048, np.uint32))

        def mistake_with(pairs):
            with ctx.load(program.ptx(pairs)) as module:
                return mistake_of(module.kernels["k"], data, grid=BLOCKS, block=BLOCK)

        for seed in seeds:
            program = Program(seed)
            steps = [
                program.barrier,
                program.named_barrier,
                program.syncwarp,
                program.message,
                program.access,
            ]
            for step in program.random.choices(steps, [1, 2, 5, 4, 9], k=24):
                step()
            pairs = {True: [], False: []}
            for first, second in itertools.combinations(program.accesses, 2):
                pairs[bool(first[2][first[1]] <= second[2][first[1]])].append((first, second))
            assert mistake_with(pairs[True]) is None, seed
            # The unordered accesses that are furthest apart are the most likely to be taken for ordered.
            for pair in sorted(pairs[False], key=lambda pair: pair[0][0] - pair[1][0])[:4]:
                assert mistake_with([pair]).kind == "race", seed
            counts = {is_ordered: counts[is_ordered] + len(found) for is_ordered, found in pairs.items()}
    assert min(counts.values()) > 100
