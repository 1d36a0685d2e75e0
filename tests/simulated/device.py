"""Making "sim" this process's accelerator. It can't be undone, so only a rank's own process does it."""

import importlib.util
import os
import types

import torch

DEVICE = "sim"
native = None  # The compiled module, once it is installed.
_libraries = []  # A library's registrations end with it.


def install(library):
    """Register the device with torch. Do it before the first backward pass, which starts autograd's threads."""
    global native
    spec = importlib.util.spec_from_file_location("_simulated_device", library)
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    torch.utils.rename_privateuse1_backend(DEVICE)
    native.register(os.path.dirname(torch.__file__) + os.sep)
    torch._register_device_module(DEVICE, _device_module())
    if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):  # as in torch 2.8
        _libraries.append(torch.library.Library("_", "IMPL"))
        _libraries[-1].fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    _libraries.append(torch.library.Library("aten", "IMPL"))  # torch's rule for `.data =` knows CUDA, but not this.
    _libraries[-1].impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")


def _device_module():
    """`torch.sim`: the part of `torch.cuda` that torch and zerorng ask of any accelerator."""
    generator = torch.Generator(DEVICE)  # The first one is the default generator.
    module = types.ModuleType(f"torch.{DEVICE}")
    module.is_available = module.is_initialized = lambda: True
    module._initialized = True  # Activation checkpointing saves the generator's state only if this is set.
    module._is_in_bad_fork = lambda: False
    module._lazy_init = lambda: None  # Without it, torch 2.11 takes the device for idle and skips `synchronize`.
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.set_device = torch.accelerator.set_device_index
    module.device = torch.accelerator.device_index
    module.synchronize = torch.accelerator.synchronize
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.manual_seed = module.manual_seed_all = generator.manual_seed
    module.get_rng_state = lambda device=None: generator.get_state()
    module.set_rng_state = lambda state, device=None: generator.set_state(state)
    return module
