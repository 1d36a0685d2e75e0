"""`plan` foretells, to the byte, what real ranks hold and send."""

from pathlib import Path

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import run_ranks
from tests.twins import world
from zerorng._cli import estimate, shapes, text
from zerorng._cli.main import main

CHUNK_BYTES = 50_000
CLASSES = {
    "adamw": ("AdamW", {}),
    "adam": ("Adam", {}),
    "sgd": ("SGD", {}),
    "sgd-momentum": ("SGD", {"momentum": 0.9}),
    "adagrad": ("Adagrad", {}),
    "rmsprop": ("RMSprop", {}),
    "adafactor": ("Adafactor", {}),
}
CASES = [*((name, None) for name in CLASSES), ("adamw", "tensors"), ("adamw", "none"), ("adafactor", "none")]
CASES = [(*case, 32, 1) for case in CASES]  # the class, the partition, the state's bits, and passes in a run
CASES += [("adamw", None, 8, 1), ("adamw", "tensors", 16, 1), ("sgd-momentum", None, 8, 1), ("adam", None, 32, 2)]


def awkward():
    """Prime sizes, two dtypes, a tied weight and a frozen one."""
    model = nn.Sequential(
        nn.Embedding(1009, 67), nn.Conv1d(67, 131, 3), nn.Linear(131, 257).bfloat16(), nn.Linear(67, 1009)
    )
    model[3].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    return model


def frozen():
    return nn.Linear(2, 2).requires_grad_(False)


def lazy():
    return nn.LazyLinear(3)


def reads_a_value():
    return nn.Linear(2, int(torch.ones(()).item()))


def state_bytes(optimizer):
    """Of the parameters that are trained, leaving out their step counts."""
    states = [state for param, state in optimizer.state.items() if param.requires_grad]
    return sum(value.nbytes for state in states for key, value in state.items() if key != "step" and value is not None)


def train(optimizer, params, run=1):
    for _ in range(2):
        optimizer.zero_grad()
        for _ in zerorng.microbatches(run * world(), per_exchange=run) if run > 1 else [0]:
            sum(param.float().square().sum() for param in params).backward()
        optimizer.step()


def measure(transport):
    zerorng.init(seed=0)
    measured = {}
    for name in CASES:
        class_name, options = CLASSES[name[0]]
        params = list(awkward().parameters())
        optimizer = getattr(zerorng.optim, class_name)(
            params, max_chunk_bytes=CHUNK_BYTES, transport=transport, partition=name[1], state_bits=name[2], **options
        )
        train(optimizer, params, name[3])
        parts, last = optimizer._zerorng.parts(), optimizer.last_step
        held = [
            sum(t.nbytes for t in table.tensors if t is not None)
            for table in (parts.grads.shards.table, optimizer._zerorng.state.masters)
        ]
        measured[name] = [
            sum(param.nbytes for param in params),
            *held,
            state_bytes(optimizer),
            last.gradient_bytes_sent,
            last.parameter_bytes_sent,
        ]
        measured[name, "chunks"] = last.chunks
        used = vars(parts.comms.transport)
        buffers = [memoryview(used["_link"].memory)] if "_link" in used else used.get("_spare", [])
        measured[name, "buffers"], measured["transport"] = sum(buffer.nbytes for buffer in buffers), optimizer.transport
        del parts, used, buffers
        optimizer.close()
    return measured


@pytest.mark.parametrize("ranks, transport", [(1, "auto"), (2, "auto"), (3, "process_group")])
def test_the_plan_is_what_ranks_measure(ranks, transport):
    assert CLASSES.keys() == estimate.OPTIMIZERS.keys()
    params = shapes.of_model(f"{__name__}:awkward", None)
    for rank, measured in enumerate(run_ranks(ranks, measure, transport)):
        for name in CASES:
            rule, relays = estimate.OPTIMIZERS[name[0]], transport == "process_group"
            planned, chunks = estimate.sharded(
                params,
                ranks,
                rule,
                CHUNK_BYTES,
                relays=relays,
                partition=name[1],
                state_bits=name[2],
                sends_sums=name[3] > 1,
            )
            *held, gradients, parameters, relayed = (by_rank[rank] for by_rank in vars(planned).values())
            assert [*held, gradients + relayed, parameters] == measured[name], name
            # The real order of gradients may pack them a little differently.
            assert measured[name, "chunks"] == pytest.approx(2 * chunks, abs=4)
            shared = measured["transport"] == "shared_memory"
            assert measured[name, "buffers"] <= estimate.buffer_bytes(ranks, CHUNK_BYTES, shared_memory=shared)


@pytest.mark.parametrize("name", CLASSES)
def test_ddps_column_is_what_plain_torch_holds(name):
    params = list(awkward().parameters())
    optimizer = getattr(torch.optim, CLASSES[name][0])(params, **CLASSES[name][1])
    train(optimizer, params)
    gradient_bytes = sum(param.grad.nbytes for param in params if param.requires_grad)
    planned = estimate.replicated(params, 4, estimate.OPTIMIZERS[name], masters=False)
    assert (planned.gradients, planned.masters, planned.state) == (gradient_bytes, 0, state_bytes(optimizer))
    assert planned.gradients_sent == 1.5 * gradient_bytes


@pytest.mark.parametrize("numel", [1, 127, 10**5 + 3, 124 * 10**6, 7 * 10**9, 10**12])
def test_a_count_becomes_exactly_that_many_parameters(numel):
    assert sum(param.numel() for param in shapes.of_transformer(numel, torch.float32)) == numel


def test_counts_take_suffixes():
    assert list(map(text.count, ["64", "1_024", "124m", "1.1B", "7e9"])) == [64, 1024, 124e6, 1_100_000_000, 7e9]


def totals(capsys, arguments):
    assert main(["plan", *arguments.split()]) == 0
    return [" ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines() if line.startswith("  total")]


def test_7b_on_64_ranks(capsys):
    def row(*bytes_a_parameter):
        return " ".join(f"{7e9 * count / 2**30:.2f} GiB" for count in bytes_a_parameter)

    command, share = "--parameters 7B --ranks 64 --dtype bf16", 63 / 64
    assert totals(capsys, command) == [row(2 + 16 / 64, 8, 16), row(4 * share, 4 * share, 4 * share)]
    assert totals(capsys, f"{command} --microbatches 4")[1] == row(10 * share, 4 * share, 4 * share)
    in_a_run = [row(6 + 16 / 64, 8, 16), row(6 * share, 4 * share, 4 * share)]
    assert totals(capsys, f"{command} --microbatches 4 --per-exchange 4 --overlap-gather") == in_a_run
    for flags, held in (("--state-bits 16", 2 + 10 / 64), ("--state-bits 8", 2 + 7.03 / 64), ("--offload", 2)):
        assert totals(capsys, f"{command} {flags}")[0] == row(held, 8, 16)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--memory 80GiB", "are the defaults"),
        ("--memory 80GiB --activations 20GiB", "are state_bits=16:"),
        ("--memory 40GiB", "are state_bits=8:"),
        ("--memory 24GiB", "are offload=True:"),
        ("--memory 80GiB --microbatches 4 --per-exchange 4", "are state_bits=16, per_exchange=4:"),
        ("--memory 12GiB", "No settings fit: the smallest, offload=True, take 14."),
        ("--memory 24GiB --optimizer rmsprop", "No settings fit: the smallest, the defaults"),
    ],
)
def test_it_names_the_cheapest_settings_that_fit(capsys, arguments, words):
    assert main(f"plan --parameters 7B --ranks 2 --dtype bf16 {arguments}".split()) == 0
    assert words in capsys.readouterr().out


def test_a_model_takes_the_dtype_asked_for(capsys):
    numel = sum(param.numel() for param in awkward().parameters())
    held, sent = totals(capsys, f"--model {__name__}:awkward --ranks 1 --dtype fp64 --optimizer sgd --device cpu")
    assert held == " ".join([text.size(8 * (2 * numel - 1009))] * 2)
    assert sent == "0 B 0 B"


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("", "required: command"),
        ("plan --ranks 2", "--parameters --model is required"),
        ("plan --parameters 7X --ranks 2", "'7X' is not a count"),
        ("plan --parameters 1.5 --ranks 2", "'1.5' is not a count"),
        ("plan --parameters 1e99 --ranks 2", "too many"),
        ("plan --parameters 7B --ranks 0", "'0' is not a count"),
        ("plan --parameters 7B --ranks 2 --dtype int4", "invalid choice: 'int4'"),
        ("plan --parameters 7B --ranks 2 --max-chunk-bytes lots", "'lots' is not a size"),
        ("plan --parameters 7B --ranks 3 --max-chunk-bytes 8", "3 ranks need at least 12 bytes"),
        ("plan --parameters 7B --ranks 2 --max-chunk-bytes 1kB", "too many to plan"),
        ("plan --parameters 1M --ranks 1B --max-chunk-bytes 8GiB", "too many to plan"),
        ("plan --parameters 7B --ranks 2 --memory much", "'much' is not a size"),
        ("plan --parameters 7B --ranks 2 --offload --device cpu", "--offload needs --device cuda"),
        ("plan --parameters 7B --ranks 2 --state-bits 8 --optimizer adagrad", "are for adamw, adam and sgd"),
        ("plan --ranks 2 --model torch.nn", "names no function"),
        ("plan --ranks 2 --model no_such_module:build", "can't be imported"),
        ("plan --ranks 2 --model torch.nn:Linear", "must take no arguments"),
        ("plan --ranks 2 --model builtins:list", "returned a list"),
        (f"plan --ranks 2 --model {__name__}:reads_a_value", "on the meta device"),
        (f"plan --ranks 2 --model {__name__}:frozen", "no trainable parameters"),
        (f"plan --ranks 2 --model {__name__}:lazy", "lazy parameters"),
        ("doctor --tensor-parallel 2", "does not divide the world size"),
        ("doctor --transport pigeon", "invalid choice: 'pigeon'"),
    ],
)
def test_bad_input_gives_one_line(capsys, arguments, words):
    with pytest.raises(SystemExit) as ended:
        raise SystemExit(main(arguments.split()))
    out, err = capsys.readouterr()
    assert ended.value.code and not out
    assert words in err and err.count("\n") == 1


def test_the_manual_shows_the_real_output(capsys):
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    command, shown = page.split("$ python -m zerorng ")[1].split("```")[0].split("\n", 1)
    assert main(command.split()) == 0
    assert capsys.readouterr().out == shown
