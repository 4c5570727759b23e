"""Every private torch name that treevmap uses, under a name of ours. Nothing here has state."""

import torch

from treevmap.compat.check import missing_names

if _missing := missing_names():
    raise ImportError(
        f"treevmap needs private names that torch {torch.__version__} lacks: "
        f"{', '.join(_missing)}. It works with torch 2.11 to 2.16: install one of those, or a "
        "newer treevmap."
    )
