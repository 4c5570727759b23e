"""The private names in torch that `runtime.installs` replaces, each as its owner and its name."""

import torch
from torch._functorch import apis, autograd_function, eager_transforms
from torch.autograd import function
from torch.nn.modules import module
from torch.utils import checkpoint

VMAP_IMPL = apis, "vmap_impl"  # every torch.vmap calls it
BACKWARD_OF_GRAD = eager_transforms, "_autograd_grad"  # the backward pass of torch.func.grad
KEYS_OF_HIGHER_ORDER_OP = torch._ops, "_compute_keyset"
RULES_OF_TORCH_COND = torch.ops.higher_order.cond, "functorch_table"  # by the type of transform
HAS_SETUP_CONTEXT = function, "_is_setup_context_defined"
FUNCTION_CALL = function, "custom_function_call"  # Function.apply calls it under a transform
BIND_ARGUMENTS = function, "_bind_default_args"
SEED_OTHER_DEVICES = torch.random, "_seed_custom_device"  # torch.manual_seed calls it
BUFFER_HOOKS = module, "_global_buffer_registration_hooks"
SCRIPT_CALLS = (torch._C.ScriptFunction, "__call__"), (torch._C.ScriptMethod, "__call__")
REENTRANT_CHECKPOINT = checkpoint, "CheckpointFunction"
_STEPS = "_checkpoint_without_reentrant_generator"  # the newest torch has moved its body
OTHER_CHECKPOINT = checkpoint, f"{_STEPS}_impl" if hasattr(checkpoint, f"{_STEPS}_impl") else _STEPS
ARGUMENTS_OF_VMAP_RULE = autograd_function, "unwrap_batched"
TEXT_OF_WRAPPER = torch._tensor_str, "_functorch_wrapper_str_intern"  # repr of a mapped tensor
# Older checkpoints keep their inputs on the node of a Function, which a transform hides.
CHECKPOINTS_UNDER_TRANSFORMS = not hasattr(checkpoint, "_NoopSaveInputs")
