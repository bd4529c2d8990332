"""The settings of Dynamo and Inductor that hold for our captures and compilations alone."""

import sys
from typing import Any

DYNAMO = {
    "specialize_float": True,  # A symbolic float can go stale unguarded.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # Or `weight.data = ...` goes unseen.
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_recursive_dict_tags_for_guards": False,
    "rewrite_assert_with_torch_assert": False,  # Or an `assert` would raise `RuntimeError`.
    "replay_side_effects": True,
    "record_runtime_overhead": False,
    "use_lamba_guard_for_object_aliasing": False,
    "enable_cpp_symbolic_shape_guards": False,
    "suppress_errors": False,
    "error_on_recompile": False,
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
}

FLAGS = "-fno-fast-math", "-ffp-contract=off", "-fwrapv"
# Each is set even where it is the default, since a variable or the program may have changed that.
INDUCTOR: dict[str, Any] = {
    # Without these, seeded random numbers and half-precision rounding differ from the plain call's.
    "fallback_random": True,
    "emulate_precision_casts": True,
    # A forked child inherits Inductor's pool without its threads, and would wait on it for ever.
    "compile_threads": 1,
    # These rewrite by the algebra of real numbers, in which x + 0 is x and 0 * x is 0.
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    "constant_and_index_propagation": False,
    "use_pre_grad_passes": False,
    "freezing": False,
    "joint_custom_pre_pass": None,
    "joint_custom_post_pass": None,
    "post_grad_custom_pre_pass": None,
    # Torch's kernels get their tensors as in the plain call, and what they return is checked.
    "layout_optimization": False,
    "force_layout_optimization": False,
    "comprehensive_padding": False,
    "keep_output_stride": True,
    "size_asserts": True,
    "implicit_fallbacks": True,
    "use_post_grad_passes": True,
    "nan_asserts": False,
    "unsafe_skip_cache_dynamic_shape_guards": False,
    "assume_32bit_indexing": False,
    # The code is that which the sweep has run.
    "cpu_backend": "cpp",
    "cuda_backend": "triton",
    "cpp_wrapper": False,
    "triton.cudagraphs": False,
    "use_fast_math": False,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "cpp.use_decompose_tanh": False,
    "cpp.enable_unsafe_math_opt_flag": False,
    # Inductor puts this after "-ffp-contract=", at the end of its flags for arithmetic. With flags
    # of our own, no library is shared with a compilation whose compiler had no trial.
    "cpp.enable_floating_point_contract_flag": " ".join(["off", *FLAGS]),
}
