"""vLLM's names, with vLLM's meaning, over a sideloop handle. docs/vllm.md lists what differs."""

from sideloop_engine.adapters import LoRARequest
from sideloop_engine.outputs import Logprob, RequestMetrics

from ._arguments import AsyncEngineArgs, EngineArgs
from ._engines import AsyncLLM, AsyncLLMEngine, LLMEngine
from ._llm import LLM
from ._outputs import CompletionOutput, RequestOutput
from ._params import GuidedDecodingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams
from ._prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "GuidedDecodingParams",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
