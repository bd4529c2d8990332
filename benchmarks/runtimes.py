"""The peers of `dispatch(model)`. Each takes a model and its input, and returns a call."""

import tempfile
import warnings
from pathlib import Path

import torch


def exported(model, *inputs, **options):
    """The inputs are called x0, x1 and so on."""
    options |= {"input_names": [f"x{at}" for at in range(len(inputs))], "dynamo": False}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, inputs, f"{folder}/model.onnx", **options)
        return Path(folder, "model.onnx").read_bytes()


def onnx_session(onnx):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    return onnxruntime.InferenceSession(onnx, options)


def onnx_runtime(model, x, onnx):
    session, feed = onnx_session(onnx), {"x0": x.numpy()}
    return lambda: session.run(None, feed)[0]


def openvino(model, x, onnx):
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(onnx), "CPU", settings).create_infer_request()
    return lambda: request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0]


def inductor(model, x, onnx):
    torch.compiler.reset()
    compiled = torch.compile(model, options={"freezing": True})
    with torch._inductor.config.patch(freezing=True):
        compiled(x)
    return lambda: compiled(x)


PEERS = {"onnxruntime": onnx_runtime, "openvino": openvino, "inductor": inductor}
