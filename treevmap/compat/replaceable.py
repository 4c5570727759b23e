"""The private names in torch that `core.installs` replaces, each as its owner and its name."""

import ctypes
import gc

import torch
from torch._functorch import apis, autograd_function, eager_transforms
from torch.autograd import function
from torch.nn.modules import module
from torch.utils import checkpoint, hooks


class _Attributes:
    """Lets `setattr` reach a class that is written in C, which Python would refuse."""

    __slots__ = ("__dict__", "cls")
    cls: type

    def __init__(self, cls: type) -> None:
        object.__setattr__(self, "cls", cls)
        (attributes,) = gc.get_referents(vars(cls))  # the dict behind the read-only view
        object.__setattr__(self, "__dict__", attributes)

    def __setattr__(self, name: str, value: object) -> None:
        # Python caches methods without a reference, so keep the old one until the cache is reset.
        old = vars(self)[name]
        vars(self)[name] = value
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(self.cls)
        del old


GENERATOR_METHODS = _Attributes(torch.Generator)
VMAP_IMPL = apis, "vmap_impl"  # every torch.vmap calls it
BACKWARD_OF_GRAD = eager_transforms, "_autograd_grad"  # the backward pass of torch.func.grad
KEYS_OF_HIGHER_ORDER_OP = torch._ops, "_compute_keyset"
RULES_OF_TORCH_COND = torch.ops.higher_order.cond, "functorch_table"  # by the type of transform
RULES_OF_FUNCTIONS = autograd_function.custom_function_call, "functorch_table"
HAS_SETUP_CONTEXT = function, "_is_setup_context_defined"
FUNCTION_CALL = function, "custom_function_call"  # Function.apply calls it under a transform
BIND_ARGUMENTS = function, "_bind_default_args"
BUFFER_HOOKS = module, "_global_buffer_registration_hooks"
SCRIPT_CALLS = (torch._C.ScriptFunction, "__call__"), (torch._C.ScriptMethod, "__call__")
DRAW_OF_DIRICHLET = torch.distributions.dirichlet, "_Dirichlet"
REENTRANT_CHECKPOINT = checkpoint, "CheckpointFunction"
_STEPS = "_checkpoint_without_reentrant_generator"  # the newest torch has moved its body
OTHER_CHECKPOINT = checkpoint, f"{_STEPS}_impl" if hasattr(checkpoint, f"{_STEPS}_impl") else _STEPS
ARGUMENTS_OF_VMAP_RULE = autograd_function, "unwrap_batched"
HOOKING_OF_TENSORS = hooks.BackwardHook, "_apply_on_tensors"  # a module's inputs, then its outputs
BACKWARD_HOOKS_OF_MODULE = module.Module, "_get_backward_hooks"
RUN_BACKWARD = torch.autograd, "_engine_run_backward"  # behind `backward` and `autograd.grad`
BACKWARD_OF_FUNCTION = function.BackwardCFunction, "apply"
TEXT_OF_WRAPPER = torch._tensor_str, "_functorch_wrapper_str_intern"  # repr of a mapped tensor
# Whether checkpoints work under a transform. Older ones keep their inputs on the node of a
# Function, which a transform hides.
CHECKPOINTS_UNDER_TRANSFORMS = not hasattr(checkpoint, "_NoopSaveInputs")
