"""One layer in two optimizers, on the simulated device."""

import torch

import zerorng
from tests.optim.test_shared_parameters import OVERLAPS, in_turn, loss_of, make_model, make_optimizers
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import inputs_for
from tests.twins import rank, world


@on_simulated(2)
def test_a_borrowed_gradient_has_no_races():
    zerorng.init(7, device=DEVICE)
    for overlap in OVERLAPS[:2]:
        model, plain_model = make_model().to(DEVICE), make_model()
        ours, plain = make_optimizers(zerorng.optim, model, overlap), make_optimizers(torch.optim, plain_model, overlap)

        def backward(head, model=model):
            model[head](model[0](inputs_for(model, head, rank())).tanh()).square().mean().backward()

        def replay(head, model=plain_model):
            sum(loss_of(model, head, who) / world() for who in range(world())).backward()

        for _ in range(3):
            in_turn(ours, backward), in_turn(plain, replay)
        torch.testing.assert_close([param.cpu() for param in model.parameters()], list(plain_model.parameters()))
