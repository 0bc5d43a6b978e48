"""Random programs. Whatever is open has the right content, whatever is closed says so, and nothing leaks."""

import gc
from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rawcuda
from tests.support import ROOT, Spy, current_context, once

ANY = st.integers(0, 1000)
COLUMNS = 20


class Held:
    """An object and its model. The model alone says whether it is open."""

    def __init__(self, thing, *elders, content=None):
        self.thing, self.content = thing, content
        self.own_mark = [True]
        self.marks = [self.own_mark, *(mark for elder in elders for mark in elder.marks)]

    @property
    def is_open(self):
        return all(mark[0] for mark in self.marks)


def machine_for(driver):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.spy = Spy(driver)
            self.held = {kind: [] for kind in ("context", "buffer", "module", "stream", "pool")}

        def pick(self, kind, number):
            return self.held[kind][number % len(self.held[kind])] if self.held[kind] else None

        def expect(self, action, *needed):
            """It works if all that it needs is open, and is refused if not."""
            if all(held.is_open for held in needed):
                return action() or True
            with pytest.raises(rawcuda.ClosedError):
                action()
            return None

        @initialize()
        def start(self):
            self.open_a_context()
            self.upload(0, 0)
            self.make("module", 0)

        @rule()
        def open_a_context(self):
            self.held["context"].append(Held(rawcuda.Context(driver=self.spy)))

        @precondition(lambda self: self.held["context"])
        @rule(kind=st.sampled_from(["module", "stream", "pool"]), number=ANY)
        def make(self, kind, number):
            context = self.pick("context", number)
            makers = {
                "module": lambda: context.thing.load(ROOT / "ptx/population.ptx"),
                "stream": lambda: context.thing.create_stream(non_blocking=bool(number % 2)),
                "pool": context.thing.create_pool,
            }
            if made := self.expect(makers[kind], context):
                self.held[kind].append(held := Held(made, context))
                held.target = None
                if kind == "module":
                    made.globals["increment"].write(1)

        @rule(number=ANY, value=st.integers(0, 9))
        def upload(self, number, value):
            content = np.full((3, COLUMNS), value, np.float32)
            source = (number % 2 and self.pick("pool", number)) or self.pick("context", number)
            if source and (made := self.expect(lambda: source.thing.upload(content), source)):
                self.held["buffer"].append(held := Held(made, source, content=content))
                held.memory, held.is_pooled = Held(None, held), isinstance(source.thing, rawcuda.Pool)

        @rule(number=ANY)
        def view(self, number):
            whole = self.pick("buffer", number)
            if whole and len(whole.content) > 1 and (made := self.expect(lambda: whole.thing[1:], whole)):
                self.held["buffer"].append(held := Held(made, whole.memory, content=whole.content[1:]))
                held.memory, held.is_pooled = whole.memory, whole.is_pooled

        @rule(number=ANY, stream=ANY, value=st.integers(0, 9))
        def fill_on_a_stream(self, number, stream, value):
            buffer, side = self.pick("buffer", number), self.pick("stream", stream)
            if buffer and side and side.is_open:
                with rawcuda.Context(driver=self.spy) as brief:
                    side.thing.wait(brief.stream)
                    if self.expect(lambda: buffer.thing.fill(value, stream=side.thing), buffer):
                        buffer.content[:] = value
                    brief.stream.wait(side.thing)

        @rule(number=ANY, other=ANY)
        def point(self, number, other):
            module, buffer = self.pick("module", number), self.pick("buffer", other)
            if (
                module
                and buffer
                and self.expect(
                    lambda: module.thing.globals["population"].point_to(buffer.thing), module, buffer
                )
            ):
                module.target = Held(None, buffer.memory, content=buffer.content)

        @rule(number=ANY)
        def launch(self, number):
            module = self.pick("module", number)
            if module and (target := module.target):
                rows = len(target.content)
                if self.expect(
                    lambda: once(module.thing.kernels["step"], rows, COLUMNS, block=rows), module, target
                ):
                    target.content += 1

        @rule(number=ANY)
        def check(self, number):
            if buffer := self.pick("buffer", number):
                self.expect(
                    lambda: np.testing.assert_array_equal(buffer.thing.download(), buffer.content), buffer
                )

        @rule(kind=st.sampled_from(["buffer", "buffer", "context", "module", "stream", "pool"]), number=ANY)
        def close(self, kind, number):
            if held := self.pick(kind, number):
                held.thing.close()
                held.own_mark[0] = False

        @rule(
            kind=st.sampled_from(["buffer", "context", "module", "stream", "pool"]),
            number=ANY,
            in_a_cycle=st.booleans(),
        )
        def drop(self, kind, number, in_a_cycle):
            if held := self.pick(kind, number):
                self.held[kind].remove(held)
                held.cycle = held if in_a_cycle else None

        @rule()
        def collect_garbage(self):
            gc.collect(0)

        def teardown(self):
            for number in range(len(self.held["buffer"])):
                self.check(number)
            self.held.clear()
            gc.collect()
            rawcuda.Context(driver=self.spy).close()
            calls = Counter(self.spy.calls)
            for made, released in PAIRS:
                assert sum(calls[name] for name in made.split()) == calls[released], released
            assert current_context(rawcuda.raw.load(self.spy)) is None

    return Machine


PAIRS = [
    ("cuMemAlloc", "cuMemFree"),
    ("cuMemAllocFromPoolAsync", "cuMemFreeAsync"),
    ("cuMemPoolCreate", "cuMemPoolDestroy"),
    ("cuModuleLoadDataEx", "cuModuleUnload"),
    ("cuStreamCreate cuStreamCreateWithPriority", "cuStreamDestroy"),
    ("cuEventCreate", "cuEventDestroy"),
    ("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease"),
]


@pytest.mark.parametrize("is_checked", [False, True])
def test_random_programs(cu, on_gpu, is_checked):
    """Freed memory that a kernel reached would be reported by the CPU driver, or on a GPU by debug mode."""
    if is_checked and not on_gpu:
        pytest.skip("the CPU driver checks by itself")
    driver = rawcuda.debug.Debugger(cu.driver) if is_checked else cu.driver
    run_state_machine_as_test(machine_for(driver), settings=settings(max_examples=40, stateful_step_count=60))
