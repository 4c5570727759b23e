"""Statistics of per-example gradients, against one batch gradient, a good loop and Opacus."""

import copy
import json
import os
import subprocess
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad

import treevmap
from benchmarks.memory import peak_of

CLIP = 0.5


class Residual(nn.Sequential):
    def __init__(self, width):
        first, second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        super().__init__(first, nn.GroupNorm(4, width), nn.ReLU(), second, nn.GroupNorm(4, width))

    def forward(self, x):
        return (x + super().forward(x)).relu()


def mlp():
    layers = [nn.Linear(784, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers), (torch.randn(512, 784),), torch.randint(10, (512,))


def resnet():
    net = nn.Sequential()
    for inputs, width, stride in ((3, 32, 1), (32, 64, 2), (64, 128, 2)):
        net.extend([nn.Conv2d(inputs, width, 3, stride, 1), Residual(width)])
    net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)])
    return net, (torch.randn(64, 3, 16, 16),), torch.randint(10, (64,))


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask=None):
        places = torch.arange(ids.shape[1]).repeat(len(ids), 1)  # Opacus needs them by example
        return self.model(ids, attention_mask=mask, position_ids=places).logits


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 8000, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 32}
    others = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    config = GPT2Config(**sizes, **others, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    ids = torch.randint(1, 8000, (32, 32))
    return Logits(GPT2LMHeadModel(config)), (ids,), ids.roll(-1, 1)


def bert(tokens=32, shortest=8, dropout=0.0):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=8000,
        hidden_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=1024,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    lengths = torch.randint(shortest, tokens + 1, (32, 1))
    lengths[5] = tokens  # padding to the longest leaves one row unpadded
    mask = (torch.arange(tokens) < lengths).long()
    inputs = torch.randint(1, 8000, (32, tokens)) * mask, mask
    return Logits(BertForSequenceClassification(config)), inputs, torch.randint(2, (32,))


def training(dropout):
    return bert(tokens=128, shortest=64, dropout=dropout)


def lora(dropout):
    import peft

    net, inputs, labels = training(dropout)
    net.model = peft.get_peft_model(net.model, peft.LoraConfig(r=8, task_type="SEQ_CLS"))
    return net, inputs, labels


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float()


def autocast():
    net, inputs, labels = mlp()
    return Mixed(*net), inputs, labels


def trained(net):
    return {name: value for name, value in net.named_parameters() if value.requires_grad}


def losses(logits, y):
    each = F.cross_entropy(logits.flatten(0, -2), y.flatten(), reduction="none")
    return each.view(len(y), -1).mean(1)


def clipped(grads, queries):
    scale = (CLIP / torch.stack([g.norm() for g in grads]).norm()).clamp(max=1)
    return [scale * g for g in grads]


def squared(grads, queries):
    return [g * g for g in grads]


def dotted(grads, queries):
    return [sum(g.flatten() @ q.flatten() for g, q in zip(grads, queries, strict=True))]


JOBS = {
    "MLP, clipped sum": (mlp, clipped),
    "MLP, Fisher diagonal": (mlp, squared),
    "MLP, dot with a query": (mlp, dotted),
    "ResNet with GroupNorm, clipped sum": (resnet, clipped),
    "GPT-2 with tied embeddings, clipped sum": (gpt2, clipped),
    "BERT with padding, clipped sum": (bert, clipped),
    "BERT with dropout on 128 tokens, clipped sum": (training, clipped),
    "The same with LoRA, clipped sum": (lora, clipped),
    "MLP under bfloat16 autocast, clipped sum": (autocast, clipped),
}


class Job:
    def __init__(self, title, dropout=0.1):
        torch.manual_seed(0)
        self.model, self.statistic = JOBS[title]
        settings = (dropout,) if self.model in (training, lora) else ()
        self.net, self.inputs, self.labels = self.model(*settings)
        self.live = [*trained(self.net).values()]
        self.queries = [*map(torch.randn_like, self.live)]

    def batch(self):
        return torch.autograd.grad(losses(self.net(*self.inputs), self.labels).sum(), self.live)

    def loop(self):
        totals = None
        for *inputs, y in zip(*(t.split(1) for t in (*self.inputs, self.labels)), strict=True):
            grads, scale = torch.autograd.grad(losses(self.net(*inputs), y)[0], self.live), 1
            if self.statistic is clipped:
                scale = min(1, CLIP / torch.stack([g.norm() for g in grads]).norm().item())
            else:
                grads = self.statistic(grads, self.queries)
            totals = totals or [*map(torch.zeros_like, grads)]
            for total, g in zip(totals, grads, strict=True):
                total.add_(g, alpha=scale)
        return totals

    def mapped(self, chunk_size="auto"):
        params = {name: value.detach() for name, value in trained(self.net).items()}

        def loss(params, inputs, y):
            logits = functional_call(self.net, params, tuple(x[None] for x in inputs))
            return losses(logits, y[None])[0]

        def one(inputs, y):
            return self.statistic([*grad(loss)(params, inputs, y).values()], self.queries)

        mode = "auto" if isinstance(self.net, Logits) else "strict"
        run = treevmap.vmap(
            one, chunk_size=chunk_size, reduce="sum", mode=mode, randomness="different"
        )
        return lambda: torch.no_grad()(run)(self.inputs, self.labels)

    def by_hand(self):
        """Each weight's norm from its layer's input and output gradient. Only for the MLP."""
        x, inputs, outputs = self.inputs[0], [], []
        for layer in self.net:
            given, x = x, layer(x)
            if isinstance(layer, nn.Linear):
                inputs.append(given.detach())
                outputs.append(x)
        pairs = [
            *zip(inputs, torch.autograd.grad(losses(x, self.labels).sum(), outputs), strict=True)
        ]
        norms = sum(g.square().sum(1) * (a.square().sum(1) + 1) for a, g in pairs).sqrt()
        scales = (CLIP / norms).clamp(max=1)
        return [part for a, g in pairs for part in ((g.T * scales) @ a, scales @ g)]

    def opacus_hooks(self):
        from opacus import GradSampleModule

        net = GradSampleModule(copy.deepcopy(self.net), loss_reduction="sum")

        def run():
            net.zero_grad(set_to_none=True)
            losses(net(*self.inputs), self.labels).sum().backward()
            rows = [p.grad_sample for p in trained(net).values()]
            norms = torch.stack([g.flatten(1).norm(dim=1) for g in rows]).norm(dim=0)
            return [torch.tensordot((CLIP / norms).clamp(max=1), g, 1) for g in rows]

        return run

    def opacus_ghost(self):
        from opacus.grad_sample import GradSampleModuleFastGradientClipping as Ghost

        net = Ghost(copy.deepcopy(self.net), loss_reduction="sum", max_grad_norm=CLIP)

        def run():
            net.zero_grad(set_to_none=True)
            each = losses(net(*self.inputs), self.labels)
            each.sum().backward(retain_graph=True)
            scales = net.get_clipping_coef()
            net.disable_hooks()
            grads = torch.autograd.grad((scales * each).sum(), [*trained(net).values()])
            net.enable_hooks()
            return grads

        return run


def agree(got, want, tolerance):
    got, want = (torch.cat([t.flatten() for t in tensors]) for tensors in (got, want))
    return bool((got - want).norm() <= tolerance * want.norm())


def best_times(runs, rounds=5):
    """Slow contenders get two rounds."""
    best, synchronize = dict.fromkeys(runs, torch.inf), torch.get_device_module().synchronize
    for number in range(rounds):
        for name, run in runs.items():
            if number < 2 or best[name] < 0.5:
                start = time.perf_counter()
                run()
                synchronize()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def row(title):
    job, exact = Job(title), Job(title, dropout=0.0)  # results are compared without dropout
    runs = {"batch": job.batch, "treevmap": job.mapped(), "loop": job.loop}
    want, remarks, tolerance = exact.loop(), {}, 5e-2 if job.model is autocast else 2e-3
    assert agree(exact.mapped()(), want, tolerance), f"{title} differs from the loop"
    peers = {"hooks": Job.opacus_hooks, "ghost": Job.opacus_ghost}
    for name, make in peers.items() if job.statistic is clipped else ():
        try:
            remarks[name] = "" if agree(make(exact)(), want, tolerance) else " (another result)"
            runs[name] = make(job)
        except (NotImplementedError, RuntimeError):
            remarks[name] = "raises"
    if (job.model, job.statistic) == (mlp, clipped):
        runs["hand"] = job.by_hand
        assert agree(job.by_hand(), want, tolerance)
    best = best_times(runs)
    cells = {name: f"{seconds / best['batch']:.1f}" for name, seconds in best.items()}
    others = [cells.get(name, "") + remarks.get(name, "") for name in ("loop", *peers, "hand")]
    return [title, f"{best['batch'] * 1e3:.0f} ms", f"**{cells['treevmap']}**", *others]


def size_row(title):
    job = Job(title)
    sizes = [len(job.labels) // parts for parts in (4, 2, 1)]
    best = best_times({size: job.mapped(size) for size in (*sizes, "auto")})
    auto, size = best.pop("auto"), min(best, key=best.get)
    fixed = f"{best[size] * 1e3:.0f} ms at {size}"
    return [title, f"{auto * 1e3:.0f} ms", fixed, f"**{auto / best[size]:.2f}**"]


def memory_row(title):
    """In a new process, where freed blocks go back to the system at once."""
    command = [sys.executable, "-m", "benchmarks.gradients", title, str(torch.get_default_device())]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    batch, ours = json.loads(output)
    return [title, f"{batch:.0f}", f"{ours:.0f}", f"**{ours / batch:.1f}**"]


if __name__ == "__main__":
    torch.set_default_device(sys.argv[2])
    job = Job(sys.argv[1])
    runs = [job.batch, job.mapped()]
    for run in runs * 2:
        run()
    print(json.dumps([peak_of(run, sys.argv[2])[0] for run in runs]))
