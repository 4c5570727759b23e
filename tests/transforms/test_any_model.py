"""If `backward()` works on one example, `treevmap.grad` works on the batch."""

import copy
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import loop, stack, take
from support import IS_OLD_TORCH, auto, counted, host_only, may_loop, may_loop_in_torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treevmap
from treevmap.core.events import listening

hidden_loop = may_loop_in_torch
# transformers and TorchRL use it when they are imported.
uses_torchscript = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def squashed(model, x):
    return model(x).sin().sum()


def between_layers(step):
    return lambda model, x: model[1](step(model[0](x))).sin().sum()


def by_backward(loss, model, x):
    model.zero_grad()
    loss(model, x).backward()
    return {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def grad_of_pair(loss):
    return lambda *args: treevmap.grad_and_value(loss)(*args)[0]


def check(loss, model, x=None, modes=("strict", "auto"), runs=1, **tolerances):
    """Each reverse transform, with and without a map, and with and without `no_grad`."""
    x, loss = torch.randn(4, 3) if x is None else x, counted(loss)
    want = loop(functools.partial(by_backward, loss, model), x)
    for transform in (treevmap.grad, grad_of_pair, treevmap.jacrev):
        for is_recording in (True, False):
            with torch.set_grad_enabled(is_recording):
                alone = {name: g.to_dense() for name, g in transform(loss)(model, x[0]).items()}
                assert_close(alone, take(want, 0, 0), **tolerances)
                for mode in modes:
                    loss.calls = 0
                    got = treevmap.vmap(transform(loss), (None, 0), mode=mode)(model, x)
                    assert_close(got, want, **tolerances)
                    assert loss.calls <= runs


# ---------------------------------------------------------------- Functions and custom ops


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, gate := x.sigmoid())
        return x * gate

    @staticmethod
    def backward(ctx, slope):
        x, gate = ctx.saved_tensors
        return slope * gate * (1 + x * (1 - gate))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.strength = 0.5
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, slope):
        return -ctx.strength * slope


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, slope):
        return slope * ctx.saved_tensors[0]


class Sorted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        values, ctx.order = x.sort()
        ctx.mark_non_differentiable(ctx.order)
        return values, ctx.order

    @staticmethod
    def backward(ctx, slope, _):
        return torch.zeros_like(slope).scatter(0, ctx.order, slope)


class ReadsValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = x.abs().max().item()
        return x / ctx.scale

    @staticmethod
    def backward(ctx, slope):
        return slope / ctx.scale


class BranchesInBackward(Reversal):
    @staticmethod
    def backward(ctx, slope):
        return slope if slope.sum() > 0 else 2 * slope


class KeepsGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = ctx.x.tanh()
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, slope):
        return torch.autograd.grad(ctx.y, ctx.x, slope, retain_graph=True)


@pytest.mark.parametrize(
    "function", [Swish, Reversal, InPlace, Sorted, ReadsValues, BranchesInBackward, KeepsGraph]
)
def test_a_function_without_setup_context(function):
    step = (lambda h: Sorted.apply(h)[0]) if function is Sorted else function.apply
    check(between_layers(step), net())


def test_a_function_of_torch_ops_runs_once(monkeypatch):
    for name in ("forward", "backward"):
        monkeypatch.setattr(Swish, name, staticmethod(counted(getattr(Swish, name))))
    treevmap.vmap(treevmap.grad(between_layers(Swish.apply)), (None, 0))(net(), torch.randn(4, 3))
    assert Swish.forward.calls == Swish.backward.calls == 1


def cube_op(name):
    @torch.library.custom_op(f"any_model::{name}", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        shapes.append(x.shape)
        return torch.from_numpy(x.numpy(force=True) ** 3)

    shapes = []
    cube.register_autograd(
        lambda ctx, slope: 3 * ctx.saved_tensors[0] ** 2 * slope,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return cube, shapes


@host_only
@hidden_loop
@pytest.mark.parametrize("has_rule", [False, True])
def test_a_custom_op(has_rule):
    cube, shapes = cube_op(f"cube_{has_rule}")
    if has_rule:
        cube.register_vmap(lambda info, dims, x: (cube(x), dims[0]))
    check(between_layers(cube), net())
    assert len(shapes[-1]) == 1 + has_rule


@host_only
def test_a_foreign_kernel():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.array = x.detach().numpy()
            return torch.from_numpy(ctx.array**3)

        @staticmethod
        def backward(ctx, slope):
            return torch.from_numpy(3 * ctx.array**2 * slope.numpy(force=True))

    for step in (Cube.apply, treevmap.kernel(Cube.apply)):
        check(between_layers(step), net())


# ---------------------------------------------------------------- checkpoints


@pytest.fixture(params=[False, True], ids="reentrant={}".format)
def saving(request):
    return functools.partial(checkpoint, use_reentrant=request.param)


def test_a_checkpoint_around_weights(saving):
    check(lambda model, x: saving(model[1], model[0](x)).sin().sum(), net())


@pytest.mark.filterwarnings("ignore:None of the inputs")  # from torch, in the plain loop
def test_nested_checkpoints_around_a_function(saving):
    def loss(model, x):
        inner = functools.partial(saving, lambda h: model[1](Swish.apply(h)))
        return saving(lambda h: inner(h.sin()), model[0](x)).sin().sum()

    check(loss, net())


def test_a_checkpoint_around_a_branch(saving):
    def loss(model, x):
        return saving(lambda h: model[1](h if h.isfinite().all() else 0 * h), model[0](x)).sum()

    check(loss, net(), modes=["auto"])


@host_only
def test_a_checkpoint_under_autocast(saving):
    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return saving(model[1], model[0](x).float().softmax(0)).float().sin().sum()

    check(loss, net(), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_a_checkpoint_recomputes_with_the_same_dropout(saving, mode):
    def gradients(call):
        def loss(model, x):
            return call(functools.partial(block, model), model[0](x)).sin().sum()

        torch.manual_seed(1)
        mapped = treevmap.vmap(treevmap.grad(loss), (None, 0), mode=mode, randomness="different")
        return torch.no_grad()(mapped)(model, x)

    block = counted(lambda model, h: model[1](F.dropout(h, 0.5)))
    model, x = net(), torch.randn(4, 3)
    got = gradients(saving)
    assert block.calls == (1 if IS_OLD_TORCH else 2)
    assert_close(got, gradients(lambda function, h: function(h)))


def test_a_checkpoint_within_functional_call(saving, mode):
    class Saving(nn.Sequential):
        def forward(self, x):
            return saving(self[1], self[0](x))

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).sin().sum()

    model, other, x = Saving(*net()), net(), torch.randn(4, 3)
    with torch.no_grad():
        got = treevmap.vmap(treevmap.grad(loss), (None, 0), mode=mode)(other.state_dict(), x)
    assert_close(got, loop(functools.partial(by_backward, squashed, other), x))


# ---------------------------------------------------------------- hooks and inner gradients


def test_a_hook_that_sets_requires_grad():
    model = nn.Sequential(nn.Embedding(5, 3).requires_grad_(False), nn.Linear(3, 1))
    model[0].register_forward_hook(lambda module, args, output: output.requires_grad_())
    check(squashed, model, torch.randint(5, (4, 2)))


def test_a_gradient_penalty():
    def loss(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        return (slope.norm() - 1) ** 2

    check(loss, net())


def test_a_tensor_hook_runs_once_for_each_example():
    def loss(x):
        (h := x * 2).register_hook(seen.append)
        return h.square().sum()

    seen, x = [], torch.randn(5, 3)
    with pytest.warns(treevmap.LoopFallbackWarning, match="hooks"):
        assert_close(auto(treevmap.grad(loss))(x), 8 * x)
    assert_close(torch.stack(seen), 4 * x)


def test_a_hook_on_a_parameter():
    model = net()
    model[0].weight.register_hook(lambda slope: slope * torch.arange(3))
    model[0].weight.register_hook(lambda slope: slope / slope.norm())
    check(squashed, model)


def test_a_hook_on_a_parameter_may_read_values():
    model, x, norms = net(), torch.randn(4, 3), []
    model[0].weight.register_hook(lambda slope: norms.append(slope.norm().item()))
    got = treevmap.vmap(treevmap.grad(squashed), (None, 0))(model, x)
    assert_close(torch.tensor(norms), got["0.weight"].norm(dim=(1, 2)))


@may_loop
def test_a_backward_hook_of_a_module():
    model = net()
    model[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))
    check(squashed, model, modes=["strict"])
    check(squashed, model, modes=["auto"], runs=5)


# ---------------------------------------------------------------- layers


@pytest.mark.parametrize("is_recording", [False, True])
def test_batch_norm_in_training(is_recording):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(4, 5, 3)
    twin = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r'mode="auto".*GroupNorm'):
        treevmap.vmap(treevmap.grad(squashed), (None, 0))(model, x)
    with torch.set_grad_enabled(is_recording), pytest.warns(treevmap.LoopFallbackWarning):
        got = auto(treevmap.grad(squashed), (None, 0))(model, x)
    assert_close(got, loop(functools.partial(by_backward, squashed, twin), x))
    assert_close(model.state_dict(), twin.state_dict())


@hidden_loop  # only jacrev without a map has a sparse backward to batch
def test_a_sparse_embedding():
    check(squashed, nn.Embedding(5, 3, sparse=True), torch.randint(5, (4, 2)))


@host_only
@pytest.mark.parametrize(
    "norm",
    [nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4).eval()],
    ids=lambda n: type(n).__name__,
)
def test_a_norm_layer_under_autocast(norm):
    def loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x[None]).float().sin().sum()

    check(loss, nn.Sequential(nn.Linear(3, 4), norm), atol=5e-2, rtol=5e-2)


def test_a_module_that_overrides_named_parameters():
    class Narrow(nn.Linear):
        def named_parameters(self, prefix="", recurse=True):
            return super().named_parameters(prefix, recurse)

    check(squashed, Narrow(3, 2))


def test_dropout_in_attention_after_a_branch():
    @counted
    def loss(model, x, mask):
        x = F.dropout(x, 0.1)
        h = model[0](x if mask.all() else x * mask).view(1, 1, 2, 2)
        return model[1](F.scaled_dot_product_attention(h, h, h, dropout_p=0.1).flatten()).sum()

    masks = torch.arange(3) < torch.tensor([2] * 63 + [3])[:, None]
    mapped = auto(treevmap.grad(loss), (None, 0, 0), randomness="different", reduce="sum")
    assert mapped(net(), torch.randn(64, 3), masks)["1.bias"].tolist() == [64, 64]
    assert loss.calls <= 3


# ---------------------------------------------------------------- libraries


def bert(dropout=0.0):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes, **rates)
    return transformers.BertForMaskedLM(config)


def gpt2():
    transformers = pytest.importorskip("transformers")
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    others = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=1, n_head=2, **rates, **others
    )
    return transformers.GPT2LMHeadModel(config)


def llama_with_lora(is_reentrant):
    transformers, peft = map(pytest.importorskip, ["transformers", "peft"])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes, **heads)
    model = transformers.LlamaForCausalLM(config)
    # Newer versions of transformers warn of the older name.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": is_reentrant})
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def padded_batch():
    """Padding to the longest leaves one example unpadded, for which transformers drops the mask."""
    mask = torch.arange(6) < torch.tensor([3, 4, 6, 2, 5])[:, None]
    return torch.randint(1, 50, (5, 6)) * mask


def language_loss(model, ids):
    logits = model(input_ids=ids[None], attention_mask=(ids[None] > 0).long()).logits
    return F.cross_entropy(logits[0, :-1], ids[1:], ignore_index=0)


def clipped(grads):
    norm = torch.stack([g.norm() for g in grads.values()]).norm()
    return {name: g / norm for name, g in grads.items()}


def clipped_sum(model, ids, **options):
    """Also the kinds of the call's events."""
    events = []
    mapped = auto(
        lambda x: clipped(treevmap.grad(language_loss)(model, x)), reduce="sum", **options
    )
    with listening(events.append):
        return mapped(ids), [event.kind for event in events]


@host_only
@pytest.mark.parametrize(
    "build",
    [bert, gpt2, *[functools.partial(llama_with_lora, kind) for kind in (False, True)]],
    ids=["bert", "gpt2", "lora", "reentrant lora"],
)
@uses_torchscript
def test_a_transformer_on_a_padded_batch(build):
    model, ids = build().train(), padded_batch()
    rows = loop(lambda x: clipped(by_backward(language_loss, model, x)), ids)
    for is_recording in (False, True):
        with torch.set_grad_enabled(is_recording):
            got, kinds = clipped_sum(model, ids)
        assert_close(got, {name: g.sum(0) for name, g in rows.items()}, atol=1e-5, rtol=1e-4)
        assert kinds.count("run") <= 2 + is_recording
        assert is_recording or "dense gradient" not in kinds


@host_only
@pytest.mark.parametrize("is_mixed", [False, True])
@uses_torchscript
def test_a_transformer_with_dropout_stays_vectorized(is_mixed):
    with torch.no_grad(), torch.autocast("cpu", enabled=is_mixed):
        got, kinds = clipped_sum(bert(0.1).train(), padded_batch(), randomness="different")
    assert kinds == ["chunk", "run", "split", "run", "call"]
    assert 0 < torch.stack([g.norm() for g in got.values()]).norm() < 5


def ddpg_loss(objectives, modules):
    critic = modules.ValueOperator(modules.MLP(5, 1, num_cells=[8]), ["observation", "action"])
    return objectives.DDPGLoss(modules.Actor(nn.Linear(3, 2)), critic)


def ppo_loss(objectives, modules):
    from tensordict.nn import NormalParamExtractor, TensorDictModule

    body, keys = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["loc", "scale"]
    actor = modules.ProbabilisticActor(
        TensorDictModule(body, ["observation"], keys),
        keys,
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    critic = modules.ValueOperator(nn.Linear(3, 1), ["observation"])
    return objectives.ClipPPOLoss(actor, critic, entropy_bonus=False)


@host_only
@pytest.mark.parametrize("build", [ddpg_loss, ppo_loss])
@uses_torchscript
def test_a_loss_of_torchrl(build):
    from tensordict import TensorDict

    model = build(*map(pytest.importorskip, ["torchrl.objectives", "torchrl.modules"]))
    if build is ddpg_loss:
        pytest.importorskip("torchrl.objectives").SoftUpdate(model, eps=0.9)
    ends = dict.fromkeys(["done", "terminated"], torch.zeros(4, 1, dtype=torch.bool))
    steps = TensorDict(
        observation=torch.randn(4, 3),
        action=torch.rand(4, 2) * 0.9,
        action_log_prob=-torch.rand(4),
        advantage=torch.randn(4, 1),
        value_target=torch.randn(4, 1),
        next={"observation": torch.randn(4, 3), "reward": torch.randn(4, 1), **ends},
        batch_size=[4],
    )

    def loss(model, step):
        terms = model(step.unsqueeze(0).clone())
        return sum(term for name, term in terms.items() if name.startswith("loss"))

    want = stack([by_backward(loss, model, step) for step in steps.unbind(0)])
    for is_recording in (True, False):
        with torch.set_grad_enabled(is_recording):
            assert_close(treevmap.vmap(treevmap.grad(loss), (None, 0))(model, steps), want)


# ---------------------------------------------------------------- the other transforms


def test_forward_mode_through_attention(mode):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q).sin().sum()

    q = torch.randn(3, 1, 1, 2, 4, dtype=torch.double)
    want = loop(functools.partial(torch.autograd.functional.jacobian, attend), q)
    assert_close(treevmap.vmap(treevmap.jacfwd(attend), mode=mode)(q), want)


@pytest.mark.parametrize("jacobian", [treevmap.jacfwd, treevmap.jacrev])
def test_the_hessian_of_layer_norm(jacobian, mode):
    def normed(x):
        return F.layer_norm(x, (4,)).sin().sum()

    x = torch.randn(3, 4, dtype=torch.double)
    want = loop(functools.partial(torch.autograd.functional.hessian, normed), x)
    assert_close(treevmap.vmap(jacobian(jacobian(normed)), mode=mode)(x), want)


@dataclasses.dataclass
class Line:
    slope: torch.Tensor
    name: str


def test_vjp_and_jvp_of_a_container(mode):
    def square(line):
        return {"y": line.slope**2}

    def both(x):
        line = Line(x, "a")
        return treevmap.vjp(square, line)[1]({"y": x})[0], treevmap.jvp(square, (line,), (line,))[1]

    x = torch.randn(4)
    pulled, pushed = treevmap.vmap(both, mode=mode)(x)
    assert pulled.name == "a"
    assert_close((pulled.slope, pushed), (2 * x**2, {"y": 2 * x**2}))


def test_vjp_and_jvp_of_a_module_match_tangents_by_key(mode):
    def both(x):
        loss = functools.partial(squashed, x=x)
        pulled = treevmap.vjp(loss, model)[1](torch.tensor(1.0))[0]
        return pulled, treevmap.jvp(loss, (model,), (tangents,))[1]

    model, x = net(), torch.randn(4, 3)
    tangents = {name: torch.randn_like(p) for name, p in reversed([*model.named_parameters()])}
    want = loop(functools.partial(by_backward, squashed, model), x)
    along = sum((want[name] * tangent).flatten(1).sum(1) for name, tangent in tangents.items())
    assert_close(treevmap.vmap(both, mode=mode)(x), (want, along))


@pytest.mark.parametrize("has_hook", [False, True])
def test_grad_by_a_module_compiles(has_hook):
    model, x, graphs = net(), torch.randn(4, 3), []
    if has_hook:
        model[0].weight.register_hook(lambda slope: slope * 2)
    torch.compiler.reset()
    compiler = functools.partial(torch.compile, backend=lambda g, _: graphs.append(g) or g)
    got = treevmap.vmap(lambda row: treevmap.grad(squashed)(model, row), compile=compiler)(x)
    assert_close(got, loop(functools.partial(by_backward, squashed, model), x))
    assert graphs or has_hook or IS_OLD_TORCH
