"""Runs a subgraph on ONNX Runtime."""

import logging
from collections.abc import Mapping
from typing import Any

import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto

from headway.models.device import Device
from headway.protocol.inputs import Floats

log = logging.getLogger(__name__)

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
ERRORS_ONLY = 3

Tensors = Mapping[str, NDArray[Any]]


class OnnxRuntime:
    def __init__(self, device: Device) -> None:
        wants_cuda = device.torch_device.type == "cuda"
        self.on_cpu = not (wants_cuda and CUDA in onnxruntime.get_available_providers())
        self.providers: list[Any] = [CPU]
        # Each lane's thread computes too, and the lanes share a session's thread pool.
        self.threads = device.lanes * (device.lane_threads - 1) + 1
        if not self.on_cpu:
            # The exhaustive search would run again for every new width.
            index = device.torch_device.index or 0
            options = {"device_id": index, "cudnn_conv_algo_search": "HEURISTIC"}
            self.providers.insert(0, (CUDA, options))
        elif wants_cuda:
            log.warning("speech runs on the CPU: the speech-gpu extra is not installed")

    def __str__(self) -> str:
        return f"onnxruntime {onnxruntime.__version__}, {CPU if self.on_cpu else CUDA}"


class OnnxSession:
    def __init__(self, model: ModelProto, runtime: OnnxRuntime) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = runtime.threads
        options.log_severity_level = ERRORS_ONLY
        options.enable_mem_pattern = False  # it would keep a memory plan for every shape seen
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, runtime.providers
        )
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, tensors: Tensors) -> dict[str, Floats]:
        """Runs the session on those of `tensors` that it takes as inputs."""
        outputs = self._session.run(self._outputs, {name: tensors[name] for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))
