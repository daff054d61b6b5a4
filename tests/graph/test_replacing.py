"""What surrounds a replaced block."""

import pytest
import torch
import torch.nn.functional as F
from stand_ins import Spliced, kernel_for

LAST = {"memory_format": torch.channels_last}


@pytest.mark.parametrize(
    ("weight_layout", "is_copied"), [(torch.channels_last, False), (torch.contiguous_format, True)]
)
def test_a_result_keeps_its_layout_where_a_convolutions_weights_decide_the_next(weight_layout, is_copied):
    forward = "return nn.functional.instance_norm(x).relu().contiguous(memory_format=torch.channels_last)"
    kernel = kernel_for("", forward, "torch.randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last)")

    def network(x, weight):
        return F.conv2d(F.max_pool2d(F.instance_norm(x).relu(), 2), weight)

    inputs = torch.randn(2, 3, 4, 6).contiguous(**LAST), torch.randn(5, 3, 2, 2).contiguous(memory_format=weight_layout)
    spliced = Spliced(network, kernel)
    assert spliced.check(*inputs) == 1
    graph = spliced.graphs[0]
    assert graph(*inputs)[0].stride() == network(*inputs).stride()
    assert bool(graph.graph.find_nodes(op="call_method", target="contiguous")) == is_copied
