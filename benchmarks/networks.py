"""How each library runs MiniLM and ResNet: NumPy arrays in, and a NumPy array out."""

import time
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from benchmarks import assets, report
from benchmarks.assets import MINILM, RESNET
from benchmarks.workers import median_call

Inputs = dict[str, np.ndarray]


class Network(ABC):
    """One model in one library. It lives in a worker."""

    @staticmethod
    def source(model: str) -> Path | None:
        """What the library loads the model from, or None if it has no such form of it."""
        return assets.checkpoint(model)

    @abstractmethod
    def run(self, inputs: Inputs) -> np.ndarray: ...

    def answer(self, inputs: Inputs) -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        result = self.run(inputs)
        return time.perf_counter() - start, result

    def round(self, inputs: Inputs, duration: float) -> float:
        return median_call(self.run, [inputs], duration)


class Tarry(Network):
    def __init__(self, source: Path) -> None:
        import tarry.models

        self.model = tarry.models.load(source)

    def run(self, inputs: Inputs) -> np.ndarray:
        return self.model(*inputs.values()).numpy()


class Transformers(Network):
    def __init__(self, source: Path) -> None:
        import torch
        from transformers import AutoConfig, AutoModel, AutoModelForImageClassification

        self.torch = torch
        if AutoConfig.from_pretrained(source).model_type == "resnet":
            model = AutoModelForImageClassification.from_pretrained(source)
            self.model = model.to(memory_format=torch.channels_last)
        else:
            self.model = AutoModel.from_pretrained(source, add_pooling_layer=False)

    def run(self, inputs: Inputs) -> np.ndarray:
        with self.torch.inference_mode():
            tensors = {name: self.torch.from_numpy(x) for name, x in inputs.items()}
            return self.model(**tensors)[0].numpy()


class OnnxRuntime(Network):
    """The exported graph, with every optimisation that a session makes by itself."""

    @staticmethod
    def source(model: str) -> Path | None:
        if model == MINILM:
            filename = "onnx/model.onnx"
            return assets.download("Xenova/all-MiniLM-L6-v2", filename) / filename
        folder = assets.checkpoint(model)
        return assets.made(folder, "model.onnx", _export_classifier, folder)

    def __init__(self, source: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        # Its default counts the host's physical cores, not those that this process may use.
        options.intra_op_num_threads = report.cores()
        self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])

    def run(self, inputs: Inputs) -> np.ndarray:
        return self.session.run(None, inputs)[0]


class OnnxRuntimeFused(OnnxRuntime):
    """The graph after ONNX Runtime's offline tool for transformers, which also fuses attention."""

    @staticmethod
    def source(model: str) -> Path | None:
        if model == RESNET:
            return None
        exported = OnnxRuntime.source(model)
        return assets.made(exported.parent.parent, "fused.onnx", _fuse_encoder, exported)


class TarryOnnx(Network):
    """The same file as ONNX Runtime is given."""

    source = staticmethod(OnnxRuntime.source)

    def __init__(self, source: Path) -> None:
        import tarry.onnx

        self.model = tarry.onnx.load(source)

    def run(self, inputs: Inputs) -> np.ndarray:
        return next(iter(self.model(inputs).values())).numpy()


def _export_classifier(path: Path, folder: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(folder)
    pixels = torch.zeros(1, 3, 224, 224)
    torch.onnx.export(model, (pixels,), path, input_names=["pixel_values"], dynamo=False)


def _fuse_encoder(path: Path, exported: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(exported), "bert")
    if not model.get_fused_operator_statistics()["Attention"]:
        raise RuntimeError("ONNX Runtime's tool did not fuse the attention layers")
    model.save_model_to_file(str(path))


OURS, IMPORTED, ORACLE = "tarry", "tarry.onnx", "transformers"
ONNX_RUNTIME = {"onnxruntime": OnnxRuntime, "onnxruntime.fused": OnnxRuntimeFused}
LIBRARIES = {OURS: Tarry, IMPORTED: TarryOnnx, **ONNX_RUNTIME, ORACLE: Transformers}
