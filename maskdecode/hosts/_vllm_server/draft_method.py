"""The plugin that vLLM loads in each process. It only makes a name known to `--speculative-config`."""

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig, register_speculative_method


class DraftMethod(SpeculatorConfig):
    speculator_class = "maskdecode.hosts._vllm_server.speculator.MaskSpeculator"


def register() -> None:
    register_speculative_method("maskdecode", DraftMethod)
