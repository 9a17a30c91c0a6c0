"""LoRA adapters that are chosen for each request."""

from __future__ import annotations

from dataclasses import InitVar, dataclass, field


@dataclass(frozen=True)
class LoRARequest:
    """An adapter, as vLLM names one. It is found by its path, or by its name if it has none. The id plays no part."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = field(default=False, kw_only=True)  # a folder that has changed is always read again
    lora_local_path: InitVar[str | None] = field(default=None, kw_only=True)  # an older name

    def __post_init__(self, lora_local_path: str | None) -> None:
        object.__setattr__(self, "lora_path", self.lora_path or lora_local_path or "")
