"""The private operators that torch's own tools apply to `p.grad`."""

import torch

_aten = torch.ops.aten

to_copy = _aten._to_copy
has_compatible_shallow_copy_type = _aten._has_compatible_shallow_copy_type
unscale_ = _aten._amp_foreach_non_finite_check_and_unscale_
foreach_norm, foreach_zero_ = _aten._foreach_norm, _aten._foreach_zero_
foreach_mul_, foreach_div_ = _aten._foreach_mul_, _aten._foreach_div_
foreach_clamp_min_, foreach_clamp_max_ = _aten._foreach_clamp_min_, _aten._foreach_clamp_max_
