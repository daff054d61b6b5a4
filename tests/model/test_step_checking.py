import torch
from torch import nn

from agent.model.checking import truth_of
from agent.model.subject import Subject
from agent.model.timings import Variant


class InFp32(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        weights = {name: weight.float() for name, weight in self.model.named_parameters()}
        return torch.func.functional_call(self.model, weights, x.float()).to(x.dtype)


def test_exact_gradients_pass_where_the_models_own_are_noisy():
    torch.manual_seed(0)
    norms = [nn.BatchNorm1d(64, track_running_stats=False) for _ in range(10)]
    layers = [each for norm in norms for each in (nn.Linear(64, 64), norm, nn.ReLU())]
    subject = Subject(nn.Sequential(*layers).bfloat16(), torch.randn(256, 64).bfloat16(), backward=True)
    with subject.at_work():
        truth, model = truth_of(subject), subject.copy()
        exact = Variant(model, InFp32(model))
        own, wanted = (truth.results(each)["the gradient of 0.weight"].float() for each in (Variant(model), exact))
        assert (own - wanted).norm() > 0.2 * wanted.norm()
        assert truth.objection(exact) == ""
        model[0].weight.register_hook(lambda gradient: 0.3 * gradient)
        assert "the gradient of 0.weight has" in truth.objection(exact)
