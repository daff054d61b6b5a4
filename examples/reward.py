"""The judge as a reward for reinforcement learning: a model's replies in, numbers out."""

from concurrent.futures import ThreadPoolExecutor

from agent import evaluate

REPLY = """Here is my kernel.

```python
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, x):
        return {}
```
"""
BODIES = ["(x / self.temperature).softmax(-1)", "(x / self.temperature).sigmoid()", "x.softmax(7)"]


def reward(reply: str) -> tuple[float, str]:
    verdict = evaluate("softmax", reply, overrides={"batch_size": 8}, baselines=["eager"])
    return verdict.speedups.get("eager", 0.0), verdict.status


with ThreadPoolExecutor() as pool:
    for body, (score, status) in zip(BODIES, pool.map(reward, map(REPLY.format, BODIES)), strict=True):
        print(f"{score:.2f}  {status:10}  {body}")
