"""Each private name of torch's that we use, under the feature that is off without it."""

import torch

from autolayout.torch_api import compiler_settings
from autolayout.torch_api.lookup import Feature

_MINOR = int(torch.__version__.split(".")[1])


def _since(minor: int, names: str) -> str:
    """Names that torch has from release 2.`minor` on."""
    return names if minor <= _MINOR else ""


TUNING = Feature(
    "all tuning is off, and calls run plain",
    {
        "torch": "_VF.einsum backends.opt_einsum.m",
        "torch._C": """_are_functorch_transforms_active _len_torch_dispatch_stack _is_tracing
            _len_torch_function_stack _is_any_autocast_enabled _get_deterministic_algorithms
            _get_fp32_precision_getter _current_graph_task_id
            _will_engine_execute_node _storage_address _data_address
            _storage_Use_Count _autograd._top_saved_tensors_default_hooks
            _functorch.is_legacy_batchedtensor _dynamo.guards.TensorGuards.check""",
        "torch.Tensor": "_is_zerotensor _version _base _cdata",
        "torch.UntypedStorage": "_cdata",
        "torch.autograd": "forward_ad._current_level profiler._is_profiler_enabled",
        "torch.overrides": "_get_current_function_mode_stack _pop_mode_temporarily",
        "torch.utils": "_device.DeviceContext _python_dispatch._pop_mode",
    },
)
ALLOCATIONS = Feature(
    "the memory of candidates is not measured",
    {
        "torch._C": "_autograd._profiler_type _profiler._ExperimentalConfig",
        "torch.autograd": "_profiler_enabled _enable_profiler_legacy _disable_profiler_legacy",
    },
)
SCRIPTING = Feature(
    "TorchScript cannot compile autolayout.einsum, and torch.einsum is not patched",
    {"torch.jit._builtins": "_register_builtin"},
    needs=TUNING,
)
KERNELS = Feature("our compiled kernels are off", {"libtorch": "torch_parallel_for"})
HALF_PRODUCTS = Feature(
    "the CPU is taken to have no half-precision products",
    {"torch.ops.mkldnn": "_is_mkldnn_bf16_supported _is_mkldnn_fp16_supported"},
)
ONEDNN = Feature(
    "weights are not packed for oneDNN or MKL",
    {
        "torch.ops.mkldnn": """_reorder_convolution_weight _convolution_pointwise.default
            _reorder_linear_weight _linear_pointwise.default _nbytes"""
    },
)
MKL = Feature(
    "weights are not packed for MKL",
    {"torch.ops.mkl": "_mkl_reorder_linear_weight _mkl_linear.default"},
)

# Python kernels in torch's dispatcher. They tune operators, and see a function's random draws.
INTERCEPTING = Feature(
    "dispatched functions, operators and graphs run plain",
    {
        "torch._C": """_parse_dispatch_key(Fake) _dispatch_has_backend_fallback DispatchKeySet
            DispatchKey.BackendSelect DispatchKey.CPU DispatchKey.CUDA DispatchKey.XPU
            DispatchKey.MPS _dispatch_keyset_full_after _autograd._get_sequence_nr
            _dispatch_tls_is_dispatch_key_included _dispatch_tls_set_dispatch_key_included
            _dispatch_tls_is_dispatch_key_excluded _dispatch_tls_set_dispatch_key_excluded """
        + _since(13, "_is_key_in_tls _get_obj_in_tls _stash_obj_in_tls _remove_obj_from_tls"),
        "torch._C._dynamo.eval_frame": """set_code_exec_strategy _FrameExecStrategy
            _FrameAction.SKIP""",
        "torch._ops": """OpOverload OpOverloadPacket _higher_order_ops
            _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS""",
        "torch.ops.aten.mm.default": "_schema _handle.redispatch_boxed",
        "torch": "library.Library._destroy autograd.graph.Node._sequence_nr",
    },
    needs=TUNING,
)
OPERATORS = Feature(
    "operators and graphs are not tuned",
    {
        "torch._C": """_DisableAutocast _get_mkldnn_enabled _current_autograd_node
            _select_conv_backend _conv_determine_backend_memory_format""",
        "torch.ops.aten": """_addmm_activation _index_put_impl_ _adaptive_avg_pool3d
            _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
            _scaled_dot_product_flash_attention_for_cpu
            _scaled_dot_product_flash_attention_for_cpu_backward""",
    },
    needs=INTERCEPTING,
)
FUNCTIONS = Feature(
    "dispatched functions run plain",
    {
        "torch": """_neg_view autograd._unsafe_preserve_version_counter Tensor._backward_hooks
            utils._python_dispatch.TorchDispatchMode""",
        "torch._C": """_get_dispatch_stack_at _SchemaInfo.is_mutable DisableTorchFunctionSubclass
            _autograd._unsafe_set_version_counter _functions.MulBackward0._raw_saved_self
            ScriptModule._get_method ScriptModule._method_names""",
        "torch.nn.Module()": """_modules _parameters _buffers _forward_hooks _forward_pre_hooks
            _backward_hooks _backward_pre_hooks""",
        "torch.nn.modules.module": """_global_forward_hooks _global_forward_pre_hooks
            _global_backward_hooks _global_backward_pre_hooks""",
        "torch.ops.aten": "_standard_gamma _sample_dirichlet",
    },
    needs=INTERCEPTING,
)
FAKING = Feature(
    "a function's memory is predicted from smaller arguments alone",
    {"torch._subclasses.fake_tensor.FakeTensorMode": "is_our_fake from_tensor"},
)

# Reading a graph of Dynamo's, for `dispatch` and for the backend of `torch.compile`.
GRAPHS = Feature(
    "graphs are not tuned",
    {
        "torch._C": """_log_api_usage_once _dispatch_has_kernel _set_grad_enabled
            _nn.pad _fft _linalg _special _dispatch_keys _dynamo.guards.dict_version
            _dynamo.guards.GlobalStateGuard.check _dynamo.guards._empty_strided_cpu
            _dynamo.guards._reinterpret_tensor""",
        "torch.amp": "_enter_autocast _exit_autocast",
    },
    needs=OPERATORS,
)
CAPTURES = Feature(
    "dispatch does not capture: the strategies graph and compiled are off",
    {
        "torch._dynamo": """optimize OptimizedModule trace_rules.check utils.warn_once
            mutation_guard
            convert_frame.compile_lock convert_frame.preserve_global_state
            output_graph.OutputGraph.remove_node output_graph.SubgraphTracer.create_proxy
            output_graph.SubgraphTracer.create_graph_input""",
        "torch._dynamo.config": " ".join(
            [
                "patch",
                "disable",
                "allow_rnn",
                "allow_unspec_int_on_nn_module",
                *compiler_settings.DYNAMO,
            ]
        ),
        "torch._dynamo.eval_frame._stance": "stance backend skip_guard_eval_unsafe",
        "torch._dynamo.exc": "ShortenTraceback ObservedAttributeError Unsupported unimplemented",
        "torch._dynamo.guards": """install_guard GuardBuilder.ID_MATCH GuardBuilder.HASATTR
            GuardBuilder.CONSTANT_MATCH GuardBuilder.TYPE_MATCH GuardBuilder.DUPLICATE_INPUT
            _get_closure_vars
            GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT GuardManagerWrapper().root.add_lambda_guard
            GuardBuilder.add_python_lambda_leaf_guard_to_root install_object_aliasing_guard
            install_storage_overlapping_guard install_symbolic_shape_guard""",
        "torch._C._dynamo.guards": "GuardManager RootGuardManager DictGuardManager dict_version",
        "torch._dynamo.source": """AttrSource DictGetItemSource GlobalSource is_constant_source
            is_from_global_source is_from_local_source""",
        "torch._dynamo.symbolic_convert": """InstructionTranslatorBase.step is_stdlib _import_module
            InstructionTranslatorBase.inline_user_function_return
            InstructionTranslatorBase._format_value
            InliningInstructionTranslator.get_globals_source_and_value""",
        "torch._dynamo.types": """FrameAction.SKIP FrameExecStrategy
            ConvertFrameReturn().guarded_code ConvertFrameReturn().apply_to_code""",
        "torch._dynamo.variables": """ConstantVariable.create builder.VariableBuilder.__call__
            builder.SourcelessBuilder.create builder._automatic_dynamic builder.SetVariable
            builder.VariableBuilder.wrap_symfloat builder.GraphArg SymNodeVariable.evaluate_expr
            NestedUserFunctionVariable.get_function
            builder.make_dupe_guard BuiltinVariable.call_function TorchInGraphFunctionVariable
            functions.UserFunctionVariable.bind_args functions.invoke_and_store_as_constant
            functions.WrapperUserFunctionVariable.call_function misc.PythonModuleVariable
            misc.NumpyVariable.call_function misc.RandomVariable.call_method
            misc.LoggingLoggerVariable.call_method
            torch.TorchInGraphFunctionVariable._get_handlers torch.tracing_state_functions
            user_defined.call_random_fn """
        + _since(13, "object_protocol._get_cached_slots ")
        + _since(14, "base._tp_type base._compute_slotdefs"),
        "torch._dynamo.variables.dicts.ConstDictVariable": """as_python_constant
            getitem_const_raise_exception_if_absent """
        + (_since(14, "tp_repr_impl") or _since(13, "repr_impl")),
        "torch._dynamo.variables.dicts.DunderDictVariable": _since(
            13, "install_dict_contains_guard install_dict_keys_match_guard"
        ),
        "torch._dynamo.variables.user_defined.UserDefinedObjectVariable": (
            _since(14, "tp_getattro_impl") or "var_getattr"
        ),
        "torch._functorch.config": "patch donated_buffer",
        "torch.utils._sympy": "printers.PythonPrinter",
        "torch.compiler": _since(13, "_compile_session_context"),
        "torch.fx": """_symbolic_trace.is_fx_symbolic_tracing experimental._config.patch
            experimental._config.use_duck_shape experimental.symbolic_shapes.DimDynamic
            experimental.symbolic_shapes.ShapeEnv.create_symbol
            experimental.symbolic_shapes.ShapeEnv.create_unbacked_symfloat
            experimental.symbolic_shapes.ShapeEnv.ignore_fresh_unbacked_symbols""",
        "torch": """_guards.TracingContext.get _guards.TracingContext.extract_stack
            _C._set_grad_enabled amp._enter_autocast
            amp._exit_autocast distributions.Distribution._validate_args nn.Module._call_impl
            _C._set_deterministic_algorithms _C._select_conv_backend
            _prims_common.suggest_memory_format _meta_registrations._meta_grouped_mm_common""",
    },
    needs=FUNCTIONS,
)
INDUCTOR = Feature(
    "the strategy compiled is off",
    {
        "torch._inductor": """compile_fx.compile_fx cpp_builder.get_cpp_compiler ir.Pointwise.create
            custom_graph_pass.CustomGraphPass decomposition.decompositions lowering.lowerings
            lowering.make_fallback lowering.constrain_to_fx_strides
            config.post_grad_custom_post_pass""",
        "torch._inductor.config": " ".join(compiler_settings.INDUCTOR),
        "torch._decomp": "decomposition_table decompositions.upsample_compute_output_size",
        "torch._C.DispatchKey": "Autograd CompositeImplicitAutograd",
        "torch.ops.aten": """_unsafe_view _to_copy _softmax _log_softmax _softmax_backward_data
            _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d""",
        "torch.ops.aten.mm.default": "py_kernels _overloadname _dispatch_cache",
        "torch": """_functorch.config.cse _ops.HigherOrderOperator
            utils._sympy.functions.ModularIndexing""",
    },
    needs=CAPTURES,
)
