"""Fine-tune pretrained MiniLM with DP-SGD, to tell praise from complaints. No privacy accounting.

It needs `transformers`, and downloads 90 MB once. Set MODEL to fine-tune another name or folder.
"""

import itertools
import os

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import treevmap

MODEL = os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2")
CLIP, NOISE, EXPECTED_BATCH, STEPS = 1.0, 0.5, 128, 30
torch.manual_seed(0)
subjects = ["the film", "our hotel room", "this phone", "the soup", "my flight", "the new album"]
verbs = ["was", "seems", "is really", "turned out to be", "was , in the end ,"]
verdicts = ["awful", "great", "terrible", "lovely", "bad", "excellent", "horrible", "wonderful"]
reviews = [*itertools.product(subjects, verbs, verdicts)]
labels = torch.tensor([verdicts.index(review[-1]) % 2 for review in reviews])
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokens = tokenizer([*map(" ".join, reviews)], padding=True, return_tensors="pt")
ids, masks = tokens["input_ids"], tokens["attention_mask"]


def loss(model, ids, mask, label):  # one review. The model wants a batch dim
    return model(ids[None], attention_mask=mask[None], labels=label[None]).loss


# Auto mode, as transformers branches on whether a mask is all ones. Dropout differs by example.
@treevmap.vmap(
    in_dims=(None, 0, 0, 0), mode="auto", randomness="different", chunk_size="auto", reduce="sum"
)
def clipped_sum(model, ids, mask, label):
    grads = treevmap.grad(loss)(model, ids, mask, label)
    norm = torch.stack([g.norm() for g in grads.values()]).norm()
    return {name: g * (CLIP / norm).clamp(max=1) for name, g in grads.items()}


model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2).train()
model.get_input_embeddings().requires_grad_(
    False
)  # half the weights, and most would get only noise
trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
optimizer = torch.optim.Adam(trained.values(), lr=1e-3)
for _ in range(STEPS):
    # Poisson sampling: each example joins on its own, so a batch has any size.
    chosen = torch.rand(len(ids)) < EXPECTED_BATCH / len(ids)
    with torch.no_grad():  # nothing differentiates the gradients in turn
        total = clipped_sum(model, ids[chosen], masks[chosen], labels[chosen])
    for name, parameter in trained.items():
        noise = NOISE * CLIP * torch.randn_like(parameter)
        parameter.grad = (total[name] + noise) / EXPECTED_BATCH  # the real size is private
    optimizer.step()

model.eval()  # without dropout, a loop gives the same numbers
with torch.no_grad():
    accuracy = (model(ids, attention_mask=masks).logits.argmax(1) == labels).float().mean()
print(f"accuracy on the training set: {accuracy:.1%}")

want, sample = 0, (ids[::15], masks[::15], labels[::15])
for example in zip(*sample, strict=True):
    grads = torch.autograd.grad(loss(model, *example), [*trained.values()])
    flat = torch.cat([g.flatten() for g in grads])
    want += flat * min(1, CLIP / flat.double().norm())
with torch.no_grad():
    got = torch.cat([g.flatten() for g in clipped_sum(model, *sample).values()])
print(f"largest difference from a loop: {(got - want).abs().max():.1e}")
torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
