"""Every private torch name that treevmap uses, under a name of ours. Nothing here has state."""

import torch

try:
    from treevmap.compat import (  # noqa: F401
        ambient,
        dispatch,
        graph,
        operators,
        replaceable,
        tensors,
        tracing,
        transforms,
    )
except ImportError as error:
    raise ImportError(
        f"treevmap needs a private name that torch {torch.__version__} lacks ({error}). "
        "It works with torch 2.11 to 2.16: install one of those, or a newer treevmap."
    ) from error
