"""The two places where a program that is fine in one process has no single meaning on several.

1. `p.grad` is None on a rank until that rank has made the gradient or heard of it. Stock tools skip such a
   parameter there, so the ranks edit the gradient differently. zerorng must get that right or raise on all ranks.
2. Ranks may run different numbers of backward passes, so a read that only some ranks make can't tell the others'
   next pass from a late one, and includes it. Its value is then not compared; training must be unaffected.
"""


class Sight:
    """Which gradients each rank is sure to see in `.grad`. `now` is the number of the operation being played."""

    def __init__(self, size):
        self.size, self.now = size, 0
        self.seen = [set() for _ in range(size)]
        self.held = [set() for _ in range(size)]  # made by this rank, and perhaps not sent
        self.assigned = set()  # still plain tensors, which a rank takes over at its next backward pass
        self.is_aligned = True  # All ranks have run the same number of backward passes.
        self.blind_edits = []  # operations of the first kind
        self.meetings = []  # operations that no rank leaves before all have come
        self.vague_reads = set()  # operations of the second kind
        self._open_reads = []
        self.has_lone_read = False
        self.partly_cleared = False  # Ranks that are out of step may notice this clear with the next, or before it.
        self.reader_is_behind = False  # Other ranks' next read may be paired with its earlier one.

    def sees(self, rank, names):
        return names <= self.seen[rank] | self.held[rank]

    def all_see(self, names):
        return all(self.sees(rank, names) for rank in range(self.size))

    def backward(self, reached, unsynced, is_regular):
        """`reached[rank]` has the layers of each pass. Ranks hear of the passes that run alongside their own."""
        self.more_to_come()
        rounds = [[names - unsynced for names in passes if names - unsynced] for passes in reached]
        self.is_aligned &= is_regular
        for rank, passes in enumerate(reached):
            if not any(passes):
                self.held[rank] -= self.assigned
            self.held[rank] |= unsynced & set().union(*passes)
            for others in rounds if self.is_aligned else [rounds[rank]]:
                self.seen[rank] |= set().union(*others[: len(rounds[rank])])
        self.is_aligned &= len(set(map(len, rounds))) == 1

    def assign(self, names):
        self.more_to_come()
        self.assigned |= names
        self.is_aligned &= not names
        for seen, held in zip(self.seen, self.held, strict=True):
            seen -= names
            held |= names

    def more_to_come(self):
        self.vague_reads.update(self._open_reads)
        self.reader_is_behind |= bool(self._open_reads)

    def unseen(self, name):
        self.is_aligned = False
        for seen in self.seen:
            seen.discard(name)

    def shown_to_all(self, names):
        self.seen = [set(names) for _ in range(self.size)]
        self.held, self.assigned = [set() for _ in range(self.size)], set()

    def meet(self, names):
        self.shown_to_all(names)
        self.meetings.append(self.now)
        self.is_aligned, self._open_reads, self.has_lone_read = True, [], False
        self.reader_is_behind = self.partly_cleared = False

    def read(self, ranks, names, is_sure_to_ask=True):
        self.has_lone_read |= len(ranks) < self.size or not is_sure_to_ask
        if not self.has_lone_read:
            self.meet(names)
            return
        self._open_reads.append(self.now)
        self.held = [held - self.assigned for held in self.held]  # Only the readers take those over.
        for rank in ranks:
            self.seen[rank] |= self.held[rank]
        if self.reader_is_behind:
            self.vague_reads.add(self.now)
        self.is_aligned = False

    def edit(self, names, clears=frozenset(), reads=False, surely_acts=True):
        """An edit of an optimizer's gradient, whose layers are `names`.

        An edit that touches no sent gradient can't hold back a rank that is ahead, whose next one others may see.
        """
        # A rank that edits sends the tensors that it has assigned only after that, too late for a peer's earlier read.
        if clears & self.assigned.union(*self.held) or (names and self.assigned):
            self.more_to_come()
        is_sent_unevenly = len({frozenset(clears & seen) for seen in self.seen}) > 1
        surely_acts &= all(clears <= seen and names & seen for seen in self.seen)
        is_sent_unevenly |= bool(clears) and self.partly_cleared and not self.is_aligned
        self.partly_cleared |= bool(clears)
        if is_sent_unevenly or not self.all_see(names) or not (self.is_aligned or surely_acts):
            self.blind_edits.append(self.now)
            if reads:  # The norm that it returns is that of the gradients that the rank saw.
                self.vague_reads.add(self.now)
        elif names and not clears and all(names <= seen for seen in self.seen):
            self._open_reads = []  # A read comes before the edits that other ranks make after it.
        if any(self.held) and not clears:
            self.is_aligned = False
        self._forget(clears)

    def clear_all(self, names):
        """It is enough that each rank sees one of the gradients that were sent, or that none was."""
        if names & self.assigned.union(*self.held):  # These are dropped before an earlier read is answered.
            self.more_to_come()
        was_sent = self.has_lone_read or any(names & seen for seen in self.seen)
        if self.partly_cleared and not self.is_aligned:
            self.blind_edits.append(self.now)
        elif not names or not self.all_see(names & self.assigned):
            self.edit(names)
        elif all(names & seen for seen in self.seen):
            self._open_reads = []
        elif was_sent or not self.is_aligned or not names <= set().union(*self.held):
            self.blind_edits.append(self.now)
        self._forget(names)

    def _forget(self, names):
        for known in self.seen + self.held:
            known -= names
