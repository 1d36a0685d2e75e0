"""Which of a step's micro-batches fall to which replica."""


def runs_of(count: int, per_exchange: int, replica: int, replicas: int) -> list[range]:
    """One replica's runs of consecutive micro-batches. Runs are dealt round-robin, and the last may be shorter."""
    starts = range(replica * per_exchange, count, replicas * per_exchange)
    return [range(start, min(start + per_exchange, count)) for start in starts]
