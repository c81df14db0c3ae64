"""The scheduler, the KV manager and the page pools, driving a stand-in for the device that checks every read."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from pagedmoe.models.state import MARKS, Blocks, Load, Pages
from pagedmoe.serve.schedule.kv import KvManager
from pagedmoe.serve.schedule.pages import BlockPool, PagePool
from pagedmoe.serve.schedule.scheduler import Scheduler
from pagedmoe.serve.schedule.speculation import PromptLookup
from pagedmoe.serve.schedule.tables import BlockTable, PageTable

PAGE, LONGEST, BLOCKS = 4, 32, 0  # The last stands for a recurrence among the windows.


def next_token(tokens):
    return (sum(tokens) * 7 + len(tokens) // 3) % 2


def answer_alone(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(next_token(tokens))
    return tokens


class Device:
    """The KV at a position is the whole prefix that it was computed from, and so is a block."""

    def __init__(self):
        self.kv, self.last_tokens = {}, {}

    def move(self, kept):
        places = (
            (kind, new, old, at)
            for kind, pages in enumerate(kept)
            for new, old in enumerate(pages)
            for at in range(PAGE)
        )
        self.kv = {(kind, new, at): self.kv.get((kind, old, at)) for kind, new, old, at in places}

    @staticmethod
    def tables(job, sort):
        return [(kind, table) for kind, table in enumerate(job.holding.tables) if isinstance(table, sort)]

    def recur(self, chunks, fed):
        """The sequences may run in any order, so none may touch a block that another writes."""
        writers, readers = {}, {}
        for (job, start, end, *_), tokens in zip(chunks, fed, strict=True):
            for kind, table in self.tables(job, BlockTable):
                source, ends, blocks = table.row[0], table.row[1::2], table.row[2::2]
                assert not start or self.kv[kind, source, 0] == tokens[:start]
                assert ends == sorted(set(ends)) and start < ends[0] and ends[-1] == end and len(ends) <= 1 + MARKS
                readers |= {job: source} if start else {}
                for position, block in zip(ends, blocks, strict=True):
                    assert block not in writers
                    self.kv[kind, block, 0], writers[block] = tokens[:position], job
        assert all(writers.get(block, job) is job for job, block in readers.items())

    def draft(self, chunk, count):
        """A drafting layer writes past the chunk. Here that spoils the pages, so no job may need what they held."""
        for kind, table in self.tables(chunk.job, PageTable):
            for at in range(chunk.end, chunk.end + count - 1):
                self.kv[kind, table.row[at // PAGE], at % PAGE] = None

    def run(self, chunks):
        fed, results = [], []
        for job, start, end, drafts, _, _ in chunks:
            tokens = [*job.tokens, *drafts] if start < len(job.tokens) else [*job.tokens, self.last_tokens[job.lane]]
            fed.append(tokens[:end])
            for kind, table in self.tables(job, PageTable):
                for at in range(start, end):
                    self.kv[kind, table.row[at // PAGE], at % PAGE] = tokens[: at + 1]
        self.recur(chunks, fed)
        for (job, start, end, drafts, samples, _), tokens in zip(chunks, fed, strict=True):
            for kind, table in self.tables(job, PageTable):
                for at in range(max(start - (table.pool.window or LONGEST) + 1, 0), end):
                    assert self.kv[kind, table.row[at // PAGE], at % PAGE] == tokens[: at + 1]
            sampled = [next_token(tokens[: end - len(drafts)])]
            while len(sampled) <= len(drafts) and sampled[-1] == drafts[len(sampled) - 1]:
                sampled.append(next_token(tokens[: end - len(drafts) + len(sampled)]))
            if samples:
                self.last_tokens[job.lane] = sampled[-1]
            results.append(sampled)
        return list(zip(chunks, results, strict=True))


def assert_accounted_for(scheduler):
    for kind, pool in enumerate(scheduler.kv.pools):
        tables = [job.holding.tables[kind] for job in scheduler.running]
        held = Counter(page for table in tables for page in table.held)
        assert [pool.is_free(page) for page in range(pool.size)] == [page not in held for page in range(pool.size)]
        if pool.window:
            most = (pool.window + scheduler.max_step_tokens) // PAGE + 2
            assert all(len(table.held) <= most for table in tables)


requests = st.tuples(
    st.integers(0, 12),  # The step at which it arrives.
    st.tuples(st.integers(0, 14), st.lists(st.integers(0, 1), min_size=1, max_size=6)),  # Zeros, then these.
    st.integers(1, 12),  # The tokens of its answer.
    st.none() | st.integers(0, 30),  # The step at which it is aborted.
)


@settings(max_examples=500)
@given(
    requests=st.lists(requests, min_size=1, max_size=10),
    windows=st.sampled_from([[None], [5], [None, 3], [8, None], [BLOCKS], [BLOCKS, None], [None, BLOCKS]]),
    pages=st.integers(LONGEST // PAGE, 14),
    lanes=st.integers(1, 5),
    step_tokens=st.integers(1, 20),
    drafts=st.sampled_from([0, 0, 3]),
    caching=st.booleans(),
    resizes=st.dictionaries(st.integers(0, 30), st.integers(LONGEST // PAGE, 20)),  # Pages, by step.
)
def test_every_job_reads_its_own_kv_and_ends(requests, windows, pages, lanes, step_tokens, drafts, caching, resizes):
    def sizes(pages):
        load = Load(pages * PAGE, lanes, LONGEST, step_tokens, drafts, PAGE)
        return [pages - 6 if window == BLOCKS else Pages(1, 1, window).needed(load) for window in windows]

    pools = [BlockPool(n) if w == BLOCKS else PagePool(n, w) for n, w in zip(sizes(pages), windows, strict=True)]
    scheduler, device = Scheduler(KvManager(pools, PAGE, caching, {1}), lanes, step_tokens), Device()
    live, in_flight = {}, []

    def collect():
        while in_flight:
            chunk, sampled = in_flight.pop(0)
            if chunk.samples and (job := chunk.job) in live:
                scheduler.complete(chunk, sampled)
                expected, lookup, _ = live[job]
                assert job.tokens == expected[: len(job.tokens)]
                if job.tokens == expected:
                    del live[job]
                    scheduler.remove(job)
                elif drafts:
                    job.drafts = lookup.propose(job.tokens, drafts)

    for step in range(LONGEST * len(requests) + 15):
        for arrival, (zeros, tail), count, abort in requests:
            if arrival == step:
                job = scheduler.add([0] * zeros + tail, zeros + len(tail) + count)
                live[job] = answer_alone(job.tokens, job.max_length), PromptLookup(), abort
        for job in [job for job, (*_, abort) in live.items() if abort == step]:
            del live[job]
            scheduler.remove(job)
        if drafts:
            collect()
        if step in resizes and scheduler.kv.could_shrink_to(sizes(resizes[step])):
            device.move(scheduler.kv.resize(sizes(resizes[step]), [job.holding for job in scheduler.running]))
        chunks = scheduler.schedule()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= step_tokens
        assert len({chunk.job.lane for chunk in chunks}) == len(chunks) <= lanes
        launched = device.run(chunks)
        for chunk in chunks if drafts and windows in ([None], [BLOCKS, None]) else ():
            device.draft(chunk, scheduler.room_to_draft(chunk, drafts))
        collect()
        in_flight += launched
        assert_accounted_for(scheduler)
        if step > 12 and not live:
            break
    assert not live and scheduler.kv.usage == 0


def test_a_recurrence_goes_on_from_where_conversations_part():
    """With the fewest blocks that an engine has. 1 ends a message, and the 9s are thinking that a template drops."""
    blocks = Blocks((1, 1, 1)).needed(Load(0, 1, 4096, 512, 0, 16))
    scheduler = Scheduler(KvManager([BlockPool(blocks), PagePool(1000)], 16, True, {1}), 1, 512)

    def computed(prompt, answer=(8,) * 200):
        job = scheduler.add(prompt, len(prompt) + len(answer))
        while len(job.tokens) < job.max_length:
            for chunk in filter(lambda chunk: chunk.samples, scheduler.schedule()):
                scheduler.complete(chunk, [answer[len(job.tokens) - len(prompt)]])
        scheduler.remove(job)
        return len(prompt) - job.cached_tokens

    def said(token, count):
        return [token] * (count - 1) + [1]

    system, thinking = said(2, 700), [9] * 5
    history = system + said(3, 1300)
    assert computed(history + thinking) == 2005
    for turn in range(10, 14):
        history += said(8, 100) + said(turn, 300)
        assert computed(history + thinking) < 405 + 16
    assert computed([*history, *thinking, *[8] * 200, *said(4, 50)]) < 50 + 16  # A tool's result keeps the thinking.
    assert computed(system + said(5, 40)) < 40 + 16
    history = system + said(5, 40) + said(8, 90)
    computed(history + said(6, 500))
    assert computed(history + said(7, 500)) < 500 + 16
    document = [20] * 900
    assert [computed(document + [question] * 30) < 30 + 16 for question in (21, 22, 23)] == [False, False, True]


def test_one_job_goes_on_from_the_last_page_of_one_that_has_ended():
    scheduler = Scheduler(KvManager([PagePool(12), PagePool(12, 3)], PAGE), 3, 32)
    first = scheduler.add(range(6), 7)
    scheduler.complete(*scheduler.schedule(), [6])
    scheduler.remove(first)
    for prompt in [*range(5), 9, 9], range(9), range(9):
        scheduler.add(prompt, 10)
    assert [chunk.start for chunk in scheduler.schedule()] == [4, 6, 8]
    assert_accounted_for(scheduler)


def test_a_pool_gives_up_unnamed_pages_first_and_then_the_longest_unused():
    pool = PagePool(3)
    old, new, unnamed = (pool.take() for _ in range(3))
    for page, name in ((old, b"old"), (new, b"new")):
        pool.publish(page, name)
        pool.release(page)
    pool.release(unnamed)
    assert [pool.take(), pool.take()] == [unnamed, old]
    assert (pool.find(b"old"), pool.find(b"new")) == (None, new)


def test_a_shrinking_pool_keeps_the_most_recently_used_prefixes():
    pool = PagePool(4)
    old, new, held = (pool.take() for _ in range(3))
    for page, name in ((old, b"old"), (new, b"new")):
        pool.publish(page, name)
        pool.release(page)
    assert pool.resize(2) == [held, new]
    assert (pool.find(b"old"), pool.find(b"new"), pool.free) == (None, 1, 1)


def test_prompt_lookup_continues_the_latest_repeat():
    assert PromptLookup().propose([1, 2, 3, 1, 2, 4, 5, 1, 2], 3) == [4, 5, 1]
    assert PromptLookup().propose([1, 2, 3], 3) == []
