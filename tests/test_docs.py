"""The manual's samples run on two ranks without a warning, its links lead somewhere, and its reference is complete.

A Python block that begins with an import starts a script, and the blocks after it continue that script. A diff is a
script of its own: its new side is run, and may use the names of `READERS_OWN`. A comment on the line before a block
changes what is expected of it:

    <!-- warns: some words -->    zerorng must give a warning with these words, on at least one rank
    <!-- run: python -->          the block starts its own ranks, so it is run as a file
    <!-- given: FSDP2 -->         the block must load the state that this entry of `OLD_RUNS` has saved
"""

import ast
import importlib
import logging
import multiprocessing
import os
import re
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import run_python, run_unjoined

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (warns|run|given): ([^\n]*) -->\n+)?```(python|diff)\n(.*?)^```", re.M | re.S)
PUBLIC_MODULES = ["zerorng", "zerorng.optim", "zerorng.rng", "zerorng.nn", "zerorng.data", "zerorng.comm"]
RANKS = 2

# What a diff takes from the script that it changes. The frozen layer and the buffers are there to be kept equal.
READERS_OWN = """
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import zerorng


class Model(torch.nn.Sequential):
    def __init__(self):
        frozen = torch.nn.Linear(8, 8).requires_grad_(False)
        super().__init__(frozen, torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1))

    def forward(self, batch):
        return super().forward(batch).square().mean()


dataset, epochs = torch.linspace(-1, 1, 128 * 8).view(128, 8), 2
loader = dataset.split(32)
"""

# The runs that a reader may come from. Each trains `old` with `old_optimizer`, and saves them in its own way.
TRAIN = """
old_optimizer = torch.optim.AdamW(old.parameters(), lr=3e-4)
old(dataset).backward()
old_optimizer.step()
"""
OLD_RUNS = {
    "DDP": f"""
old = torch.nn.parallel.DistributedDataParallel(Model())
{TRAIN}
if dist.get_rank() == 0:
    torch.save(dict(model=old.state_dict(), optimizer=old_optimizer.state_dict()), "ddp.pt")
""",
    "FSDP2": f"""
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
old = dist.fsdp.fully_shard(Model(), mesh=dist.device_mesh.init_device_mesh("cpu", [dist.get_world_size()]))
{TRAIN}
saved = dist.checkpoint.state_dict.get_state_dict(old, old_optimizer)
dist.checkpoint.save(dict(model=saved[0], optimizer=saved[1]), checkpoint_id="fsdp2")
""",
    # DeepSpeed is not among the tests' packages. These are the files that the tools of its version 0.20.3 write.
    "DeepSpeed": f"""
import os
old = Model()
{TRAIN}
if dist.get_rank() == 0:
    os.mkdir("weights")
    torch.save(old.state_dict(), "weights/pytorch_model.bin")
    for name, param in old.named_parameters():
        for key, value in old_optimizer.state.get(param, dict()).items():
            os.makedirs(folder := "universal/zero/" + name, exist_ok=True)
            torch.save(value if key == "step" else dict(cat_dim=0, param=value), folder + "/" + key + ".pt")
""",
}
OLD_RUN_IS_LOADED = """
from torch.utils._pytree import tree_map_only
from torch.distributed.tensor import DTensor

expected = tree_map_only(DTensor, DTensor.full_tensor, [list(old.parameters()), old_optimizer.state_dict()["state"]])
torch.testing.assert_close([list(model.parameters()), optimizer.state_dict()["state"]], expected, rtol=0, atol=0)
assert isinstance(optimizer, zerorng.ShardedOptimizer) and optimizer.param_groups[0]["lr"] == 3e-4
"""


@dataclass(frozen=True)
class Block:
    """One sample. Its source is padded, so that a traceback gives the page's line."""

    source: str
    expected_warning: str | None = None


@dataclass(frozen=True)
class Script:
    """Samples that run one after another in the same processes."""

    page: Path
    line: int
    blocks: list[Block]
    starts_ranks: bool = False

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def scripts_of(page):
    text, scripts, continued = page.read_text(), [], None
    for match in BLOCK.finditer(text):
        marker, words, language, source = match.groups()
        line = text.count("\n", 0, match.start(4))
        if language == "diff":
            source = "".join("\n" if row[0] in "-\n" else row[1:] for row in source.splitlines(keepends=True))
        block = Block("\n" * line + source, words if marker == "warns" else None)
        if language == "diff":
            scripts.append(Script(page, line, [Block(READERS_OWN), block]))
        elif marker == "given":
            old_run = f"dist.init_process_group('gloo')\ntorch.manual_seed(0){OLD_RUNS[words]}dist.barrier()"
            scripts.append(Script(page, line, [Block(READERS_OWN), Block(old_run), block, Block(OLD_RUN_IS_LOADED)]))
        elif continued is None or source.startswith(("import ", "from ")):
            scripts.append(continued := Script(page, line, [block], starts_ranks=marker == "run"))
        else:
            continued.blocks.append(block)
    return scripts


class Heard(logging.Handler):
    """The warnings that zerorng gives in this process, through `warnings` or through its logger."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []
        logging.getLogger("zerorng").addHandler(self)
        warnings.simplefilter("always", RuntimeWarning)
        warnings.showwarning = self._show

    def emit(self, record):
        self.messages.append(record.getMessage())

    def _show(self, message, *_):
        """A warning names its caller's file, so only the stack tells who gave it."""
        giver = next(frame for frame in traceback.extract_stack()[-2::-1] if "warnings.py" not in frame.filename)
        if Path(giver.filename).is_relative_to(Path(zerorng.__file__).parent):
            self.messages.append(str(message))


def run_rank(rank, script, folder, port):
    """Run a script with the variables that torchrun sets. Return each block's warnings, and the model's weights."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "ROLE_RANK": rank, "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    numbers |= {"WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "ROLE_WORLD_SIZE": RANKS, "OMP_NUM_THREADS": 1}
    numbers |= {"MASTER_PORT": port, "TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_RUN_ID="manual", TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("PYTHONHASHSEED", None)  # A sample shows the warning for its absence.
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # For a loader's workers, in place of this rank's own method.
    heard, namespace, by_block = Heard(), {"__name__": "__main__"}, []
    for block in script.blocks:
        exec(compile(block.source, str(script.page), "exec"), namespace)
        by_block.append(heard.messages)
        heard.messages = []
    params = namespace["model"].parameters() if "model" in namespace else []
    return by_block, [param.tolist() for param in params if type(param) is torch.nn.Parameter]


def check_on_two_ranks(script, folder):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # torchrun's agent has the store.
    heard, weights = zip(*run_unjoined(RANKS, run_rank, script, folder, agent.port, limit_s=240), strict=True)
    for block, *by_rank in zip(script.blocks, *heard, strict=True):
        messages, words = [message for messages in by_rank for message in messages], block.expected_warning
        unexpected = [message for message in messages if words is None or words not in message]
        assert not unexpected, f"zerorng warned: {unexpected}"
        assert messages or words is None, f"zerorng did not warn of {words!r}"
    assert weights[0] == weights[1], "the ranks ended with different weights"


@pytest.mark.parametrize("script", [script for page in PAGES for script in scripts_of(page)], ids=str)
def test_samples_run(script, tmp_path):
    if script.starts_ranks:
        (tmp_path / "train.py").write_text("".join(block.source for block in script.blocks))
        env = {"PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "error::RuntimeWarning", "CUDA_VISIBLE_DEVICES": ""}
        run_python("train.py", cwd=tmp_path, env=env)
    else:
        check_on_two_ranks(script, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_sample_is_passed_over(page):
    assert len(re.findall(r"```\s*(?:py|diff)", page.read_text())) == len(BLOCK.findall(page.read_text()))


SKIPS_A_STEP = """```python
import torch, zerorng
zerorng.init(seed=1)
weight = torch.nn.Parameter(torch.ones(1))
optimizer = zerorng.optim.SGD([weight], lr=1)
(weight * torch.inf).backward()
optimizer.step()
```"""
LOGS_ON_RANK_1 = """```python
import logging, os
if os.environ["RANK"] == "1":
    logging.getLogger("zerorng").warning("words")
```"""
BUILDS_TWO_MODELS = """```python
import os, torch
model = torch.nn.Linear(1, 1 + int(os.environ["RANK"]))
```"""


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        (SKIPS_A_STEP, "zerorng warned"),
        (LOGS_ON_RANK_1, "zerorng warned"),
        (f"<!-- warns: other words -->\n{SKIPS_A_STEP}", "zerorng warned"),
        ("<!-- warns: words -->\n```python\npass\n```", "did not warn"),
        (BUILDS_TWO_MODELS, "different weights"),
    ],
    ids=["warns", "logs", "warns of something else", "is silent", "parts"],
)
def test_a_bad_sample_fails(text, failure, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=failure):
        check_on_two_ranks(*scripts_of(page), tmp_path)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{name}#{anchor}"


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_reference_lists_every_public_name(module):
    reference = (ROOT / "docs" / "api.md").read_text()
    names = importlib.import_module(module).__all__
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "zerorng").rglob("*.py")]
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]
    assert len(quotes) > 20 and [quote for quote in quotes if quote not in texts] == []
