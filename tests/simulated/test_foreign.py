"""Classes that zerorng does not know, on the simulated device."""

import zerorng
from tests.optim.test_foreign import DecaysMatrices, Rule
from tests.optim.test_unsharded import Everything
from tests.simulated.launch import on_simulated
from tests.simulated.pair import Pair


@on_simulated(2)
def test_each_partition(tmp_path):
    for kind, hyper, partition in (
        (Rule, {}, "elements"),
        (DecaysMatrices, {}, "tensors"),
        (Everything, {"noise": 0.0}, "none"),
    ):
        pair = Pair(max_grad_norm=0.1)
        pair.optimizer = zerorng.ShardedOptimizer(pair.model.parameters(), kind, **hyper, **pair.options)
        pair.plain = kind(pair.masters, **hyper)
        assert pair.optimizer.partition == partition
        pair.train(2)
        zerorng.save(tmp_path / partition, optimizer=pair.optimizer)
        zerorng.load(tmp_path / partition, optimizer=pair.optimizer)
        pair.train(1)
        pair.plain.state.pop("norm", None)
        pair.check()
