"""Rounds by way of branches. Large jobs get them; here they are forced on small ones."""

import collections
import os
import random
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import run_ranks
from tests.twins import Twins, loss_of, rank
from zerorng.comm._control.rounds import ROOT, Rounds, branches


class Network:
    """The `Rounds` of every rank. Each connection keeps its order, and they take turns at random."""

    def __init__(self, size, cut, draws):
        self.wires, self.draws, self.at_root = collections.defaultdict(collections.deque), draws, 0
        self.ranks = [Rounds(n, size, cut, lambda to, message, n=n: self.send(n, to, message)) for n in range(size)]

    def send(self, sender, receivers, message):
        for receiver in receivers:
            self.at_root += ROOT in (sender, receiver)
            if receiver != sender:
                self.wires[sender, receiver].append(message)
        if sender in receivers:
            assert self.ranks[sender].handle(sender, message)

    def run(self, program):
        """`program(number, rounds)` is a generator that yields whenever it waits."""
        running = [program(number, rounds) for number, rounds in enumerate(self.ranks)]
        for _ in range(100_000):
            busy = [pair for pair, wire in self.wires.items() if wire]
            if not running and not busy:
                return
            turn = self.draws.choice(running + busy)
            if isinstance(turn, tuple):
                assert self.ranks[turn[1]].handle(turn[0], self.wires[turn].popleft())
            elif next(turn, "ended"):
                running.remove(turn)
        raise AssertionError("The ranks hang.")


@pytest.mark.parametrize("cut", [[], [range(1, 3), range(3, 6), range(6, 7)]], ids=["direct", "branches"])
def test_every_rank_gets_each_answer_whoever_withdraws_or_does_not_wait(cut):
    for seed in range(200):
        draws, answers = random.Random(seed), collections.defaultdict(dict)
        finals = collections.defaultdict(dict)

        def program(number, rounds, draws=draws, answers=answers, finals=finals):
            for turn in range(6):
                # An even round is like the end of backward. In an odd one a rank may withdraw.
                if turn % 2 == 0 and draws.random() < 0.5:
                    rounds.ignore()
                    rounds.submit([turn, "known"])
                    finals[turn][number] = [turn, "known"]
                elif number == ROOT:
                    while not rounds.is_complete:
                        yield
                    answers[turn][ROOT] = [turn, rounds.take()]
                    rounds.submit(answers[turn][ROOT])
                else:
                    answer, tries = None, 0
                    while answer is None:
                        finals[turn][number], may_withdraw = [turn, tries], turn % 2
                        rounds.submit([turn, tries])
                        while not rounds.is_complete:
                            if may_withdraw and tries < 2 and draws.random() < 0.2:
                                may_withdraw = rounds.withdraw()
                            yield
                        (answer,), tries = rounds.take(), tries + 1
                    answers[turn][number] = answer
                assert rounds.done == turn + 1

        Network(7, cut, draws).run(program)
        for turn, by_rank in answers.items():
            values = [finals[turn][number] for number in range(1, 7)]
            assert all(answer == [turn, values if ROOT in by_rank else "known"] for answer in by_rank.values()), seed


def test_the_root_of_1024_ranks_hears_32_and_answers_32():
    network = Network(1024, branches(1024), random.Random(0))
    for rounds in network.ranks[1:]:
        rounds.submit("equal")
    network.run(lambda *_: iter(()))
    assert network.ranks[ROOT].take() == ["equal"] * 1023
    network.ranks[ROOT].submit("answer")
    network.run(lambda *_: iter(()))
    assert [rounds.take() for rounds in network.ranks[1:]] == [["answer"]] * 1023 and network.at_root == 64


@pytest.mark.parametrize("size", [32, 33, 100, 257, 1024, 10_000])
def test_branches_hold_every_rank_but_the_root(size):
    assert [member for branch in branches(size) for member in branch] == list(range(1, size) if size > 32 else [])


def in_branches(function, *args):
    """Rank 1 leads 2, and rank 3 leads 4."""
    for module in ("endpoint", "rendezvous"):
        mock.patch(f"zerorng.comm._control.{module}.branches", lambda size: [range(1, 3), range(3, size)]).start()
    return function(*args)


def train_read_fail_and_start_again():
    twins = Twins()
    twins.train(2)
    for reader in range(5):
        twins.backward()
        if rank() == reader:
            torch.testing.assert_close(twins.model[0].weight.grad.norm(), twins.plain_model[0].weight.grad.norm())
        dist.barrier()
        twins.step()
    twins.train(2, lambda model, who, scale: [(loss_of(model[: 5 - who], n) * scale).backward() for n in range(who)])
    with pytest.raises(zerorng.RankMismatchError, match=r"ranks 0, 1, 2, 3 in optimizer\.step.*rank 4 in"):
        twins.optimizer.close() if rank() == 4 else twins.optimizer.step()
    twins.backward()
    failing = mock.patch.object(twins.optimizer._zerorng.parts().updater, "prepare", side_effect=MemoryError)
    if rank() == 2:
        failing.start()
    with pytest.raises((MemoryError, zerorng.PeerError)):
        twins.optimizer.step()
    for _ in range(2):
        twins = Twins()
        twins.train(1)
        twins.optimizer.close()


def test_a_job_with_branches_does_all_that_one_without_does():
    run_ranks(5, in_branches, train_read_fail_and_start_again)


def lose_a_rank(victim, how):
    twins = Twins(options={"timeout": 3600})
    twins.train(1)
    if rank() == victim:
        return os.kill(os.getpid(), signal.SIGKILL) if how == "died" else None
    with pytest.raises(zerorng.PeerError, match=f"rank {victim} died" if how == "died" else f"ended on rank {victim} "):
        loss_of(twins.model, 0).backward()
    return None


@pytest.mark.parametrize(("victim", "how"), [(3, "died"), (0, "ended"), (3, "ended"), (4, "ended")])
def test_a_root_a_leader_or_a_member_that_has_gone_is_named(victim, how):
    run_ranks(5, in_branches, lose_a_rank, victim, how, may_die=[victim], limit_s=100)
