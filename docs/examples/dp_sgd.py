"""DP-SGD on a transformer: clip each example's gradient, sum, add noise. No privacy accounting."""

import torch
from torch import nn

import treevmap

CLIP, NOISE, EXPECTED_BATCH = 1.0, 0.8, 128
torch.manual_seed(0)
sentences = torch.randint(50, (2048, 8))
labels = (sentences == 7).any(1).long() | (sentences < 3).any(1)  # does a rare word occur?


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 32)
        self.encoder = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0)
        self.head = nn.Linear(32, 2)

    def forward(self, sentence):  # one sentence, with no batch dim
        return self.head(self.encoder(self.words(sentence)).mean(0))


def loss(model, sentence, label):
    return nn.functional.cross_entropy(model(sentence), label)


@treevmap.vmap(in_dims=(None, 0, 0), chunk_size="auto", reduce="sum")
def clipped_sum(model, sentence, label):
    grads = treevmap.grad(loss)(model, sentence, label)
    norm = torch.stack([g.norm() for g in grads.values()]).norm()
    return {name: g * (CLIP / norm).clamp(max=1) for name, g in grads.items()}


model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(60):
    # Poisson sampling: each example joins on its own, so a batch has any size, 0 included.
    chosen = torch.rand(len(sentences)) < EXPECTED_BATCH / len(sentences)
    with torch.no_grad():  # nothing differentiates the gradients in turn
        total = clipped_sum(model, sentences[chosen], labels[chosen])
    for name, parameter in model.named_parameters():
        noise = NOISE * CLIP * torch.randn_like(parameter)
        parameter.grad = (total[name] + noise) / EXPECTED_BATCH  # the real size is private
    optimizer.step()

accuracy = (treevmap.vmap(model)(sentences).argmax(1) == labels).float().mean()
print(f"accuracy on the training set: {accuracy:.1%}")
assert accuracy > 0.85

want = 0
for sentence, label in zip(sentences[:64], labels[:64], strict=True):
    grads = torch.autograd.grad(loss(model, sentence, label), [*model.parameters()])
    flat = torch.cat([g.flatten() for g in grads])
    want += flat * min(1, CLIP / flat.norm())
got = torch.cat([g.flatten() for g in clipped_sum(model, sentences[:64], labels[:64]).values()])
print(f"largest difference from a loop: {(got - want).abs().max():.1e}")
torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
