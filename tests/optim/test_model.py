"""With `model=`, all that DDP guaranteed holds."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.twins import assert_same_everywhere, batch, digest, loss_of, mlp, rank, world
from zerorng.comm._control.channel import Channel

OPTIONS = {"max_chunk_bytes": 2000, "timeout": 30}


def own_mlp(seed=None):
    """As when only rank 0 has loaded the weights."""
    torch.manual_seed(rank() if seed is None else seed)
    return nn.Sequential(nn.Linear(7, 131), nn.Tanh(), nn.Linear(131, 13), nn.Tanh(), nn.Linear(13, 3))


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.5)


def assert_matches(model, plain):
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert_same_everywhere(digest(model.state_dict().values()))


class Pair:
    """A model whose head is sharded and whose body is not, beside one process that does every rank's work."""

    def __init__(self, steps_body=True, wrap=lambda model: model, **options):
        self.model, self.plain = own_mlp(), own_mlp(0)
        self.head = zerorng.shard(sgd(self.model[4].parameters()), model=wrap(self.model), **OPTIONS, **options)
        self.optimizers = [self.head, sgd(self.plain[4].parameters())]
        if steps_body:
            self.optimizers += [sgd(self.model[:4].parameters()), sgd(self.plain[:4].parameters())]
        self.passes = 0

    def backward(self, ranks=None, loss=loss_of):
        self.passes += 1
        for who in range(world()) if ranks is None else ranks:
            if who == rank():
                loss(self.model, self.passes, who).backward()
            (loss(self.plain, self.passes, who) / world()).backward()

    def step(self, **how):
        for optimizer in self.optimizers:
            optimizer.step()
        for optimizer in self.optimizers:
            optimizer.zero_grad(**how)
        assert_matches(self.model, self.plain)

    def train(self, steps=2):
        for _ in range(steps):
            self.backward()
            self.step()


def frozen_body():
    model, plain = own_mlp(), own_mlp(0)
    for net in (model, plain):
        net[:4].requires_grad_(False)
    optimizers = zerorng.optim.SGD(model[4].parameters(), lr=0.1, momentum=0.5, model=model), sgd(plain[4].parameters())
    counts = []
    for step in range(5):
        with mock.patch.object(Channel, "reduce", autospec=True, side_effect=Channel.reduce) as reduce:
            loss_of(model, step, rank()).backward()
            (sum(loss_of(plain, step, who) for who in range(world())) / world()).backward()
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
        counts.append(reduce.call_count)
    assert_matches(model, plain)
    return counts[2:]


def test_a_frozen_body_that_only_rank_0_loaded_is_copied_and_costs_no_round_trip(play):
    assert play(2, frozen_body) == [[2, 2, 2]] * 2


def plain_body(set_to_none):
    pair = Pair()
    for passes in (1, 2, 1):
        for _ in range(passes):
            pair.backward()
        assert type(pair.model[0].weight.grad) is torch.Tensor
        torch.testing.assert_close(pair.model[0].weight.grad, pair.plain[0].weight.grad)
        pair.step(set_to_none=set_to_none)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("size", [1, 3])
def test_a_plain_optimizer_gets_averaged_gradients(play, size, set_to_none):
    play(size, plain_body, set_to_none)


def whole_model_clipped():
    pair = Pair(steps_body=False)  # Nothing clears the body's gradient, so it grows from step to step.
    for _ in range(3):
        pair.backward()
        norms = [nn.utils.clip_grad_norm_(net.parameters(), 0.05) for net in (pair.model, pair.plain)]
        torch.testing.assert_close(*norms)
        assert norms[0] > 0.05
        pair.step()


def test_the_whole_model_is_clipped_while_the_optimizer_holds_the_head(play):
    play(2, whole_model_clipped)


def unequal_work():
    pair = Pair()
    for script in ([None, [1]], [[0]], [[2], [2], None], []):
        for ranks in script:
            pair.backward(ranks)
        pair.step()
    pair.optimizers.reverse()  # The plain optimizer is now the first to need the others' passes.
    pair.backward(), pair.backward([1])
    pair.step()
    pair.backward(), pair.backward([1])
    pair.model.zero_grad(), pair.plain.zero_grad()  # Rank 0 clears before it hears of rank 1's second pass.
    pair.train(1)
    pair.backward(loss=lambda net, *labels: net[: 1 + 2 * labels[1]](batch(labels)).square().mean())
    pair.step()


def test_ranks_may_make_unequal_passes_and_reach_different_parameters(play):
    play(3, unequal_work)


def only_the_head_is_cleared(then):
    """Rank 0 clears before it hears of rank 1's pass, which makes the body's first gradient."""
    pair = Pair()
    pair.backward(loss=lambda net, *labels: net[4](batch(labels, shape=(5, 13))).square().mean())
    pair.backward([1])
    for optimizer in pair.optimizers[:2]:
        optimizer.zero_grad()
    if then == "a pass":
        pair.backward()
    elif then == "close":
        pair.head.close()
    elif then == "a new group":
        pair.head.add_param_group({"params": pair.model[0].weight})
        torch.testing.assert_close(pair.head.full_grad(pair.model[0].weight), pair.plain[0].weight.grad)
    if then in ("a pass", "a step"):
        pair.step()
    else:
        torch.testing.assert_close(pair.model[2].weight.grad, pair.plain[2].weight.grad)


@pytest.mark.parametrize("then", ["a step", "a pass", "a new group", "close"])
def test_a_peers_gradient_outlasts_a_clear_of_other_parameters(play, then):
    play(3, only_the_head_is_cleared, then)


def edited_early(edit):
    pair = Pair()
    told = pytest.warns(RuntimeWarning, match="cleared, clipped or unscaled differently")
    with contextlib.nullcontext() if rank() else told:
        pair.backward(), pair.backward([1])
        if edit == "clip":
            nn.utils.clip_grad_norm_(pair.model[:4].parameters(), 0.01)
        elif edit == "unscale":
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(torch.ones(())), scaler.unscale_(pair.optimizers[2])
        else:
            pair.optimizers[2].zero_grad(), pair.backward()
        pair.optimizers[2].step()


@pytest.mark.parametrize("edit", ["clip", "unscale", "clear"])
def test_an_edit_before_a_peers_last_pass_is_told(play, edit):
    play(2, edited_early, edit)


def cleared_in_a_loop():
    pair = Pair()
    with pytest.raises(zerorng.RankMismatchError, match="in the middle of the microbatches"):
        for index in zerorng.microbatches(2):
            loss_of(pair.model, index).backward()
            pair.optimizers[2].zero_grad()


def zero_after_no_sync():
    pair = Pair()
    pair.backward()
    with pair.head.no_sync():
        pair.backward()
    pair.optimizers[2].zero_grad(set_to_none=False)
    with pytest.raises(zerorng.RankMismatchError, match=r"edited in place after a backward pass inside no_sync"):
        pair.backward()


def test_an_edit_that_would_miss_what_is_averaged_already_is_refused(play):
    play(2, zero_after_no_sync)


def test_a_clear_inside_the_loop_is_refused(play):
    play(2, cleared_in_a_loop)


def sparse_in_loops():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 3, sparse=True), nn.Linear(3, 1))
    plain, optimizer = copy.deepcopy(model), zerorng.shard(sgd(model[1].parameters()), model=model)
    for index in zerorng.microbatches(5):
        model(torch.tensor([index, 9, 2 * index])).square().sum().backward()
    (sum(plain(torch.tensor([index, 9, 2 * index])).square().sum() for index in range(5)) / 5).backward()
    torch.testing.assert_close(model[0].weight.grad.coalesce(), plain[0].weight.grad.coalesce())
    optimizer.close()
    return digest([model[0].weight.grad.to_dense()])


def test_a_sparse_gradient_from_a_loop_stays_sparse_with_the_same_bits(play):
    assert len({bits for size in (1, 2) for bits in play(size, sparse_in_loops)}) == 1


def changed_later():
    model = own_mlp()
    model[:4].requires_grad_(False)
    optimizer = zerorng.shard(sgd(model[4].parameters()), model=model)
    if rank() == 0:
        sgd(model[:4].parameters()).step()  # Frozen parameters make no step collective.
    model.prompt = nn.Parameter(torch.tensor(1.0 + rank()))
    zerorng.shard(optimizer, model=model)
    (model.prompt * rank()).backward()
    return model.prompt.item(), model.prompt.grad.item()


def test_a_parameter_that_the_model_gains_is_shared_once_the_model_is_given_again(play):
    assert play(2, changed_later) == [(1.0, 0.5)] * 2


def other_passes():
    pair = Pair()
    with pair.head.no_sync():
        pair.backward(), pair.backward([1])
    pair.train(1)
    with pair.head.no_sync():
        pair.backward()
    pair.step()
    with pair.head.no_sync():
        pair.backward()
    pair.model.zero_grad(), pair.plain.zero_grad()
    pair.backward()
    if rank() == 0:
        torch.autograd.grad(loss_of(pair.model, "alone"), pair.model[0].weight)
    pair.step()

    def twice_checkpointed(net, *labels):
        inputs = batch(labels).requires_grad_()
        return sum(checkpoint(net, inputs * factor, use_reentrant=True).square().mean() for factor in (1, 2))

    pair.backward(loss=twice_checkpointed)
    pair.step()


def test_no_sync_autograd_grad_and_reentrant_checkpoints(play):
    play(2, other_passes)


def in_loops():
    pair = Pair()
    for step, count in enumerate((5, 2, 1)):
        for index in (loop := zerorng.microbatches(count)):
            loss_of(pair.model, step, index).backward()
            loop.add_weight(2)
        for index in range(count):
            (loss_of(pair.plain, step, index) / (2 * count)).backward()
        pair.step(set_to_none=bool(step))
    return digest(pair.model.parameters())


def test_micro_batches_give_the_same_bits_on_any_number_of_replicas(play):
    assert len({bits for size in (1, 2, 3) for bits in play(size, in_loops)}) == 1


def joined(is_given):
    pair = Pair()
    body = pair.optimizers[2]
    told = pytest.warns(RuntimeWarning, match="Give that optimizer to zerorng.join")
    with contextlib.nullcontext() if is_given or rank() else told, zerorng.join(*[body] * is_given):
        for step in range(1 + 2 * rank()):
            loss_of(pair.model, step, rank()).backward()
            pair.head.step(), body.step(), pair.model.zero_grad()
    for step in range(3):
        (sum(loss_of(pair.plain, step, who) for who in range(step > 0, 2)) / 2).backward()
        pair.optimizers[1].step(), pair.optimizers[3].step(), pair.plain.zero_grad()
    assert_matches(pair.model, pair.plain)
    if is_given:
        pair.train()


@pytest.mark.parametrize("is_given", [True, False])
def test_a_plain_optimizer_in_join(play, is_given):
    play(2, joined, is_given)


def thawing():
    pair = Pair()
    nets = pair.model, pair.plain
    for net in nets:
        net[:4].requires_grad_(False)
    pair.head.close()
    pair.optimizers[0] = pair.head = zerorng.shard(sgd(pair.model[4].parameters()), model=pair.model)
    pair.train()
    for net in nets:
        net[:4].requires_grad_()
    pair.train()
    pair.backward()
    del pair.optimizers[2:]
    for net, optimizer in zip(nets, pair.optimizers, strict=True):
        optimizer.add_param_group({"params": net[2].parameters()})
    pair.step()
    pair.train()
    torch.testing.assert_close(pair.model[0].weight.grad, pair.plain[0].weight.grad)
    pair.model[2].weight.data = pair.model[2].weight.data.double()
    with pytest.raises(ValueError, match=r"parameter '2\.weight' was torch\.float32"):
        pair.head.step()


def test_unfreezing_new_groups_and_names_in_messages(play):
    play(2, thawing)


def several_optimizers():
    pair = Pair()
    middle = zerorng.shard(sgd(pair.model[2].parameters()), model=[pair.model[:2], pair.model[2:]])
    pair.optimizers[2:] = [middle, sgd(pair.model[0].parameters()), sgd(pair.plain[:4].parameters())]
    pair.backward([1]), pair.train()
    for index in zerorng.microbatches(3):
        loss_of(pair.model, index).backward()
    (sum(loss_of(pair.plain, index) for index in range(3)) / 3).backward()
    pair.step()
    pair.head.close()  # The other one averages the head's gradient from now on.
    pair.optimizers[:2] = [sgd(pair.model[4].parameters()), sgd(pair.plain[4].parameters())]
    pair.train()
    middle.close()
    loss_of(pair.model, rank()).backward(), loss_of(pair.plain, rank()).backward()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (pair.model, pair.plain)))


def test_several_optimizers_share_a_model_until_the_last_is_closed(play):
    play(2, several_optimizers)


def collected():
    model = own_mlp()
    model.optimizer = zerorng.shard(sgd(model[4].parameters()), model=model)
    loss_of(model, rank()).backward()
    model.optimizer.step()
    gone, body = weakref.ref(model.optimizer), model[0]
    dist.barrier()
    del model
    gc.collect()
    body.zero_grad()
    if rank() == 0:
        body(torch.ones(7)).sum().backward()
    return gone() is None, body.bias.grad is None or body.bias.grad.eq(1).all().item()


def test_a_model_that_holds_its_optimizer_is_collected_and_leaves_no_hook(play):
    assert play(2, collected) == [(True, True)] * 2


def compiled():
    wrappers = []
    pair = Pair(wrap=lambda model: wrappers.append(torch.compile(model, backend="aot_eager")) or wrappers[0])
    for _ in range(2):
        pair.backward(loss=lambda net, *labels: loss_of(wrappers[0] if net is pair.model else net, *labels))
        pair.step()
    return [param.name for param in pair.head._zerorng.state.params]


def test_a_compiled_model(play):
    assert play(2, compiled) == [["parameter '4.weight'", "parameter '4.bias'"]] * 2


class Tagger(nn.Module):
    """Tied weights, a sparse gradient, running statistics, and buffers that are constant, expanded or replaced."""

    def __init__(self):
        super().__init__()
        self.sparse, self.dense = nn.Embedding(11, 6, sparse=True), nn.Embedding(11, 6)
        self.norm, self.out = nn.BatchNorm1d(6), nn.Linear(6, 11)
        self.out.weight = self.dense.weight
        self.register_buffer("offset", torch.randn(6), persistent=False)
        self.register_buffer("last", torch.zeros(6))

    def forward(self, tokens):
        hidden = self.norm(self.sparse(tokens) + self.dense(tokens)) + self.offset + self.last
        self.last = hidden[0].detach().tanh()
        return self.out(hidden).square().mean()


def beside_ddp(broadcast_buffers):
    torch.manual_seed(rank())
    model, runs = Tagger(), []
    for is_sharded in (True, False):
        net = bare = copy.deepcopy(model)
        optimizers = [sgd(net.norm.parameters()), sgd(net.out.parameters())]
        optimizers.append(torch.optim.SparseAdam(net.sparse.parameters()))
        if is_sharded:
            zerorng.shard(optimizers[0], model=net, broadcast_buffers=broadcast_buffers)
        else:
            net = DistributedDataParallel(net, broadcast_buffers=broadcast_buffers)
        losses = []
        for step in range(3):
            losses.append(net(torch.tensor([rank(), step, 5 + rank(), 9])))
            losses[-1].backward()
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
        runs.append([losses, dict(bare.named_parameters()), dict(bare.named_buffers()) if rank() == 0 else None])
        if is_sharded:
            bits = digest(bare.buffers())
    torch.testing.assert_close(*runs)
    return bits


@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_buffers_tied_weights_and_sparse_gradients_are_as_under_ddp(play, broadcast_buffers):
    first, second = play(2, beside_ddp, broadcast_buffers)
    assert (first == second) is broadcast_buffers


def odd_buffers():
    model = nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3))
    model.register_buffer("cache", None)
    model.register_buffer("wide", torch.full((3,), rank()).expand(4, 3))
    model.register_buffer("own", torch.tensor(rank()))
    model.expert = nn.Parameter(torch.tensor(1.0 + rank()))
    model._ddp_params_and_buffers_to_ignore = ["own", "expert"]
    optimizer = zerorng.shard(sgd(model[0].parameters()), model=model)
    with zerorng.join():
        for step in range(1 + 2 * rank()):
            model.cache = torch.zeros(1 + rank())
            (loss_of(model, step, rank()) + model.expert.square()).backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same_everywhere(digest(model[1].buffers()))
    found = model.wide.sum(), model.own, len(model.cache), model.expert.grad, model[1].num_batches_tracked
    return list(map(int, found))


def test_caches_and_what_ddp_ignores_stay_each_ranks_own_and_a_joined_rank_is_no_source(play):
    assert play(2, odd_buffers) == [[0, 0, 1, 2, 3], [0, 1, 2, 12, 3]]


def late_buffer():
    model = own_mlp()
    optimizer = zerorng.shard(sgd(model.parameters()), model=model)
    model.register_buffer("first_batch", torch.tensor(7 + rank()))
    optimizer.step()
    return model.first_batch.item()


def test_a_buffer_that_is_registered_before_the_first_step_is_shared(play):
    assert play(2, late_buffer) == [7, 7]


def held_though_ignored():
    model = own_mlp()
    model._ddp_params_and_buffers_to_ignore = ["4.bias"]
    told = pytest.warns(RuntimeWarning, match=r"told to ignore '4\.bias', but this optimizer holds it")
    with contextlib.nullcontext() if rank() else told:
        zerorng.shard(sgd(model.parameters()), model=model)


def test_holding_what_ddp_would_ignore_is_told(play):
    play(2, held_though_ignored)


def test_one_replica_takes_a_model_with_offloaded_layers():
    model = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 2, device="meta"), nn.LazyLinear(2)])
    assert isinstance(zerorng.shard(sgd(model[0].parameters()), model=model), zerorng.ShardedOptimizer)


def experts():
    model = own_mlp()
    alone = [dist.new_group([who]) for who in range(world())][rank()]
    own = zerorng.shard(sgd(model[2].parameters()), process_group=alone, model=model)
    shared = zerorng.shard(sgd(model[4].parameters()), model=model)
    assert torch.equal(model[2].weight, own_mlp()[2].weight)
    loss_of(model, rank()).backward()
    own.step(), shared.step()
    assert_same_everywhere(digest([model[0].weight, model[0].weight.grad, model[4].weight]))
    return digest(model[2].parameters())


def test_experts_with_an_optimizer_of_their_own_are_left_alone(play):
    assert len(set(play(2, experts))) == 2


def tensor_parallel(with_init):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if with_init:
        mesh = zerorng.init(0, tensor_parallel=2).mesh
    else:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3))

    model, plain = make(rank() // 2), make(0)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizers = [zerorng.shard(sgd(model[4].parameters()), model=model), sgd(model[:4].parameters())]
    optimizers.append(sgd(plain.parameters()))
    for step in range(2):
        loss_of(model, step, rank() // 2).backward()
        (sum(loss_of(plain, step, who) for who in range(2)) / 2).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    torch.testing.assert_close(whole, list(plain.parameters()))


@pytest.mark.parametrize("with_init", [True, False])
def test_a_split_body_is_shared_among_replicas_only(play, with_init):
    play(4, tensor_parallel, with_init)


def refusals():
    model = own_mlp()
    before = digest(model.parameters())
    cases = [
        ({"model": model.parameters()}, "takes a module or a list of modules, not a generator"),
        ({"model": model if rank() else None}, "model= is absent on rank 0 but given on rank 1"),
        ({"model": [model, nn.Linear(2, 2 + rank())]}, r"the model's '1\.bias' is torch\.float32 \(2,\)"),
        ({"model": [model, nn.LazyLinear(2)]}, "has no values yet"),
        ({"model": DistributedDataParallel(mlp())}, "takes its place: remove it"),
        ({"broadcast_buffers": False}, "would have no effect without model="),
        ({"lr": 0.1}, "has no option 'lr'"),
    ]
    for options, message in cases:
        optimizer = sgd(model[4].parameters())
        with pytest.raises((TypeError, ValueError), match=message):
            zerorng.shard(optimizer, **options)
        assert type(optimizer) is torch.optim.SGD and digest(model.parameters()) == before
    zerorng.shard(optimizer, max_grad_norm=1)
    with pytest.raises(ValueError, match=r"sharded already, with 1\.0"):
        zerorng.shard(optimizer, max_grad_norm=2)
    assert zerorng.shard(optimizer, model=model) is optimizer
    assert_matches(model, own_mlp(0))


def test_what_cannot_work_is_refused_before_any_weight_changes(play):
    play(2, refusals)
