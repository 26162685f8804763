"""A pool's empty blocks, kept as runs of neighbours so that allocations are contiguous."""

from collections import OrderedDict


class EmptyRuns:
    """A segregated-fit allocator: neighbouring runs merge, and are binned by powers of two."""

    def __init__(self, capacity: int) -> None:
        self.blocks = capacity
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        # Bin n has the starts of the runs whose length has n bits, oldest first.
        self._bins: list[OrderedDict[int, None]] = [
            OrderedDict() for _ in range(capacity.bit_length() + 1)
        ]
        self._blocks_in_bin = [0] * len(self._bins)
        self._list(0, capacity)

    def has_runs(self, count: int, length: int) -> bool:
        """Whether `count` blocks lie in runs of about `length` or more."""
        return sum(self._blocks_in_bin[length.bit_length() :]) >= count

    def add(self, blocks: list[int]) -> None:
        self.blocks += len(blocks)
        start = stop = 0
        for block in sorted(blocks):
            if block != stop:
                self._merge(start, stop)
                start = block
            stop = block + 1
        self._merge(start, stop)

    def take(self, count: int, after: int | None = None) -> list[int]:
        """Takes from the run that follows `after`, if any, and then from those that fit best."""
        self.blocks -= count
        runs = []
        start = -1 if after is None else after + 1
        while count:
            if start not in self._stop_of:
                start = self._best_fit(count)
            stop = self._unlist(start)
            runs.append(run := range(start, min(stop, start + count)))
            self._list(run.stop, stop)
            count -= len(run)
        return [block for run in runs for block in run]

    def _best_fit(self, count: int) -> int:
        """The start of a short run that holds `count` blocks, or else of a long one."""
        for starts in self._bins[count.bit_length() :]:
            if starts and self._stop_of[start := next(iter(starts))] - start >= count:
                return start
        return next(iter(next(filter(None, reversed(self._bins)))))

    def _merge(self, start: int, stop: int) -> None:
        if start == stop:
            return
        if start in self._start_of:
            self._unlist(start := self._start_of[start])
        self._list(start, self._unlist(stop) if stop in self._stop_of else stop)

    def _list(self, start: int, stop: int) -> None:
        if length := stop - start:
            self._stop_of[start], self._start_of[stop] = stop, start
            self._bins[length.bit_length()][start] = None
            self._blocks_in_bin[length.bit_length()] += length

    def _unlist(self, start: int) -> int:
        """Returns the run's stop."""
        del self._start_of[stop := self._stop_of.pop(start)]
        length = stop - start
        del self._bins[length.bit_length()][start]
        self._blocks_in_bin[length.bit_length()] -= length
        return stop
