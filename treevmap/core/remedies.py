"""What to write in place of a line that needs a Python value from a mapped tensor."""

import functools
import linecache
import re

import torch

_BRANCH = "An if or a while stays vectorized as treevmap.cond or treevmap.while_loop."
_NUMBER = "Keep the value in a tensor."
_OTHER = "Branch with treevmap.cond. To select entries, use torch.where, which keeps the shape."
_TENSOR_FORMS = {
    "min": "torch.minimum",
    "max": "torch.maximum",
    "sorted": "torch.sort",
    "any": "torch.any",
    "all": "torch.all",
    "round": "torch.round",
}


@functools.lru_cache(256)  # auto mode asks at each split, though few are ever reported
def remedy_for_read(place: str) -> str:
    """Advice for the line at `place`, which is "file:line".

    Built-ins such as `max` leave no stack frame, so this looks for them in the source text.
    """
    file, _, number = place.rpartition(":")
    line = linecache.getline(file, int(number)).partition("#")[0] if number.isdigit() else ""
    forms = {
        f"Python's {name}": form
        for name, form in _TENSOR_FORMS.items()
        if re.search(rf"(?<![\w.]){name}\(", line)
    }
    names = re.findall(r"\bmath\.(\w+)\(", line)
    forms |= {f"math.{name}": f"torch.{name}" for name in names if hasattr(torch, name)}
    remedies = [f"In place of {name} on tensors, write {form}." for name, form in forms.items()]
    if re.search(r"\b(if|elif|while)\b", line):
        remedies.append(_BRANCH)
    elif not remedies and re.search(r"\.(item|tolist)\(|(?<![\w.])(int|float)\(", line):
        remedies.append(_NUMBER)
    return " ".join(remedies) or _OTHER
