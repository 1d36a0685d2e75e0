"""`state_bits=16` and `8`: the same bits at any size, in every way of saving, and state that programs can still use."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import assert_same_everywhere, batch, digest, rank
from zerorng._ops import backend

HYPER = {"AdamW": {"lr": 0.01}, "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1}}
RUNS = [("AdamW", 8, torch.bfloat16), ("AdamW", 16, torch.float16), ("AdamW", 8, torch.float32)]
RUNS += [("SGD", 8, torch.float16), ("SGD", 16, torch.bfloat16)]


def build(name="AdamW", bits=8, dtype=torch.bfloat16, **options):
    """Two weights are large enough to be compact, and neither ends on a block."""
    zerorng.init(seed=3)
    layers = nn.Linear(7, 601), nn.Dropout(0.1), nn.Linear(601, 13), nn.Tanh(), nn.Linear(13, 3)
    model = nn.Sequential(*layers).to(dtype)
    options = HYPER[name] | {"max_grad_norm": 1.0, "max_chunk_bytes": 6200, "timeout": 30} | options
    return model, getattr(zerorng.optim, name)(model.parameters(), state_bits=bits, **options)


def train(model, optimizer, steps):
    for step in steps:
        for index in zerorng.microbatches(4):
            model(batch(step, index).to(model[0].weight.dtype)).float().square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    states = optimizer.state_dict()["state"]
    return digest([*model.parameters(), *(own[key] for _, own in sorted(states.items()) for key in sorted(own))])


def unbroken_and_saved(folder, **options):
    found = []
    for number, run in enumerate(RUNS):
        model, optimizer = build(*run, **options)
        train(model, optimizer, range(2))
        zerorng.save(folder / str(number), model=model, optimizer=optimizer)
        if rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], folder / f"{number}.pt")
        found.append(train(model, optimizer, range(2, 5)))
    return found


def resumed(folder, **options):
    found = []
    for number, run in enumerate(RUNS):
        model, optimizer = build(*run, **options)
        zerorng.load(folder / str(number), model=model, optimizer=optimizer)
        found.append(train(model, optimizer, range(2, 5)))
        model, optimizer = build(*run, **options)
        weights, state = torch.load(folder / f"{number}.pt")
        optimizer.load_state_dict(state), model.load_state_dict(weights)
        assert train(model, optimizer, range(2, 5)) == found[-1], run
    return found


def alone(folder):
    with backend.using("torch"):
        return unbroken_and_saved(folder)


@pytest.mark.quick
def test_the_same_bits_on_any_number_of_replicas_and_across_a_resume(tmp_path):
    (expected,) = run_ranks(1, alone, tmp_path / "one")
    assert len(set(expected)) == len(RUNS)
    assert run_ranks(3, unbroken_and_saved, tmp_path / "three", transport="sockets") == [expected] * 3
    assert run_ranks(4, resumed, tmp_path / "one", transport="process_group") == [expected] * 4
    assert run_ranks(2, resumed, tmp_path / "three") == [expected] * 2


@on_ranks(2)
def test_other_partitions_and_an_overlapped_gather_change_no_bit(tmp_path):
    expected = train(*build(), range(3))
    for options in ({"partition": "tensors"}, {"partition": "none"}, {"overlap_gather": True, "model": []}):
        model, optimizer = build(**options)
        train(model, optimizer, range(2))
        zerorng.save(tmp_path / "saved", optimizer=optimizer)
        zerorng.load(tmp_path / "saved", optimizer=optimizer)
        assert train(model, optimizer, [2]) == expected, options


@pytest.mark.parametrize("put_away", [lambda data: data.new_empty(0), torch.zeros_like])
def test_a_state_dict_is_whole_while_the_weights_are_put_away(put_away):
    model, optimizer = build()
    train(model, optimizer, range(2))
    weights = copy.deepcopy(model.state_dict())
    for param in model.parameters():
        param.data = put_away(param.data)
    state, (model, optimizer) = optimizer.state_dict(), build()
    optimizer.load_state_dict(state), model.load_state_dict(weights)
    assert train(model, optimizer, [2]) == train(*build(), range(3))


@pytest.mark.parametrize("name", HYPER)
@on_ranks(2)
def test_torchs_distributed_checkpoint_resumes_exactly(name, tmp_path):
    model, optimizer = build(name)
    train(model, optimizer, range(2))
    dcp.save(dict(zip("01", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    expected, (model, optimizer) = train(model, optimizer, [2]), build(name)
    dcp.load(states := dict(zip("01", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=states["0"], optim_state_dict=states["1"])
    assert train(model, optimizer, [2]) == expected


@pytest.mark.parametrize("name", HYPER)
@on_ranks(2)
def test_state_moves_between_bits_and_to_plain_torch(name, tmp_path):
    for saved_bits in (32, 16, 8):
        model, optimizer = build(name, saved_bits)
        train(model, optimizer, range(3))
        zerorng.save(tmp_path / "saved", model=model, optimizer=optimizer)
        before = copy.deepcopy(optimizer.state_dict())
        plain = getattr(torch.optim, name)(copy.deepcopy(model).float().parameters())
        plain.load_state_dict(copy.deepcopy(before))
        for param in plain.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        plain.step()
        assert {value.dtype for own in plain.state.values() for value in own.values()} == {torch.float32}
        for bits in {32, 16, 8} - {saved_bits}:
            ends = []
            for from_file in (True, False):
                model, optimizer = build(name, bits)
                zerorng.load(tmp_path / "saved", model=model, **{"optimizer": optimizer} if from_file else {})
                if not from_file:
                    optimizer.load_state_dict(copy.deepcopy(before))
                found = optimizer.state_dict()["state"][0]
                for key, value in before["state"][0].items():
                    rtol = 0 if bits > saved_bits else 2.0 ** -{16: (8, 22), 8: (4, 15)}[bits][key == "master"]
                    atol = 2**-15 * value.abs().max().item() * (bits == 8 and key != "master")
                    torch.testing.assert_close(found[key].float(), value.float(), rtol=rtol, atol=atol)
                ends.append(train(model, optimizer, [3]))
            assert ends[0] == ends[1]


@pytest.mark.parametrize(("bits", "held"), [(32, 12), (16, 6), (8, 3 + 4 / 128)])
def test_bytes_a_parameter_and_a_group_that_opts_out(bits, held):
    large, kept, small = (nn.Parameter(torch.ones(size, dtype=torch.bfloat16)) for size in (4096, 4096, 4095))
    optimizer = zerorng.optim.AdamW([{"params": [large, small]}, {"params": [kept], "state_bits": 32}], state_bits=bits)
    sum(param.sum() for param in (large, kept, small)).backward()
    optimizer.step()
    masters = optimizer._zerorng.state.masters
    for index, (param, expected) in enumerate([(large, held), (small, 12), (kept, 12)]):
        moments = [optimizer.state[param][key].nbytes for key in ("exp_avg", "exp_avg_sq")]
        assert masters[index].nbytes + sum(moments) == expected * len(param)


@pytest.mark.parametrize("bits", [16, 8])
@on_ranks(2)
def test_a_weight_that_the_program_writes_wins(bits):
    model, optimizer = build(bits=bits)
    train(model, optimizer, range(2))
    written = torch.tensor([0.0, -0.0, 1.0, -3.0, 1e-30, 0.5, 0.0], dtype=torch.bfloat16).expand(601, 7)
    model[0].weight.data.copy_(written)
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [2])
    assert digest([model[0].weight]) == digest([written])


@pytest.mark.parametrize("bits", [16, 8])
@on_ranks(1, 2)
def test_programs_read_and_edit_compact_moments(bits):
    model, optimizer = build(bits=bits)
    train(model, optimizer, range(2))
    weight = model[0].weight

    def whole(key="exp_avg"):
        with optimizer.full_state(weight) as state:
            assert state[key].dtype == torch.float32 and state[key].shape == weight.shape
            return state[key].clone()

    before, state, mask = whole(), optimizer.state[weight], weight.detach() > 0
    state["exp_avg"].mul_(0.5).data.mul_(mask)
    torch._foreach_mul_([state["exp_avg"]], 4.0)
    assert torch.equal(whole(), before * 2 * mask) and before.count_nonzero() > 4000
    torch.save(state["exp_avg"], file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(state["exp_avg"]))
    if bits == 8:
        with pytest.raises(RuntimeError, match=r"through a view.*full_state"):
            state["exp_avg"].view(-1).unsqueeze(0).zero_()
        with pytest.raises(ValueError, match="read-only"):
            state["exp_avg"].numpy().fill(0)
    kept = state["exp_avg_sq"].as_subclass(torch.Tensor)
    with optimizer.full_state(weight) as edited:
        edited["exp_avg_sq"][3:] = 0
    assert kept.count_nonzero() == (0 if rank() else 21)
    assert whole("exp_avg_sq")[:3].all() and not whole("exp_avg_sq")[3:].any()
    state["exp_avg"] = torch.ones_like(weight, dtype=torch.float32)
    assert_same_everywhere(train(model, optimizer, [2]))
    assert whole().sub(0.9).abs().max() < 0.2
    assert optimizer.state[weight]["exp_avg"].nbytes < 1.1 * state["exp_avg"].numel() * bits / 8
    optimizer.state.clear()
    train(model, optimizer, [3])
    assert whole().abs().max() < 0.2


@on_ranks(4)
def test_tensor_parallel_weights_resume_exactly_and_at_another_split(tmp_path):
    def run(tensor_parallel, loads):
        layout = zerorng.init(seed=5, tensor_parallel=tensor_parallel)
        model = nn.Sequential(nn.Linear(7, 600), nn.Linear(600, 8), nn.Linear(8, 600)).bfloat16()
        parallelize_module(model, layout.mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        optimizer = zerorng.optim.AdamW(model.parameters(), state_bits=8, check_every=1)
        if loads:
            zerorng.load_without_rng(tmp_path / "saved", model=model, optimizer=optimizer)
        else:
            model(batch(0).bfloat16()).float().square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            zerorng.save(tmp_path / "saved", model=model, optimizer=optimizer)
        with optimizer.full_state(model[1].weight) as state:
            squares = state["exp_avg_sq"].full_tensor()
        for index in zerorng.microbatches(4):
            model(batch(index).bfloat16()).float().square().mean().backward()
        optimizer.step()
        assert_same_everywhere(digest([model[2].weight]))
        return digest([model[1].weight.full_tensor()]), squares

    expected, squares = run(2, loads=False)
    assert run(2, loads=True)[0] == expected
    torch.testing.assert_close(run(4, loads=True)[1], squares, rtol=0, atol=squares.max() * 2**-30)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("AdamW", {"state_bits": 4}, "state_bits=4 is unknown. Use one of 32, 16, 8"),
        ("AdamW", {"state_bits": 8, "amsgrad": True}, "state_bits=8 is for Adam and AdamW without amsgrad"),
        ("NAdam", {"state_bits": 16}, "state_bits=16 is for torch's Adam, AdamW and SGD, and not NAdam"),
        ("AdamW", {"state_bits": 8, "max_chunk_bytes": 500}, "500 is too small for state_bits=8.*at least 512"),
        ("AdamW", {"offload": True}, "the model is on the CPU. Leave it out"),
        ("AdamW", {"offload": "yes"}, "offload='yes' must be True or False"),
        ("AdamW", {"offload": True, "partition": "none"}, "can't go with partition='none'"),
        ("Adagrad", {"offload": True}, "offload=True is for torch's Adam, AdamW and SGD"),
    ],
)
def test_what_would_not_work_is_refused_when_built(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(zerorng.optim, name)([nn.Parameter(torch.ones(5000))], **options)


def test_a_groups_bits_are_checked_and_fixed():
    weight = nn.Parameter(torch.ones(5000))
    with pytest.raises(ValueError, match="state_bits='8' in group 0 is unknown"):
        zerorng.optim.AdamW([{"params": [weight], "state_bits": "8"}])
    with pytest.raises(ValueError, match="which group 0 is not"):
        zerorng.optim.RMSprop([{"params": [weight], "state_bits": 8}])
    optimizer = zerorng.shard(torch.optim.AdamW([{"params": [weight], "state_bits": 8}]))
    optimizer.param_groups[0]["state_bits"] = 16
    with pytest.raises(ValueError, match="state_bits=16 in group 0 was set after the build"):
        optimizer.step()
