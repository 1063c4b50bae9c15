"""ONNX Runtime's execution providers."""

from collections.abc import Mapping, Sequence

from llama_index_crag.encoder.telemetry import import_onnxruntime

Provider = str | tuple[str, Mapping[str, object]]
"""As ONNX Runtime takes it: a name, or a name with its options."""
Providers = tuple[tuple[str, tuple[tuple[str, str], ...]], ...]

CPU = "CPUExecutionProvider"


def read_providers(providers: Sequence[Provider] | str | None) -> Providers:
    """A user's argument in hashable form. Raises ValueError for a provider that the installed runtime lacks."""
    if not providers:
        return ()
    available = import_onnxruntime().get_available_providers()
    frozen = []
    for provider in [providers] if isinstance(providers, str) else providers:
        match (provider, {}) if isinstance(provider, str) else provider:
            case (str(name), Mapping() as options):
                frozen.append((name, tuple(sorted((str(key), str(value)) for key, value in options.items()))))
            case _:
                raise TypeError("providers is a list of names, or of (name, options) pairs.")
        if name not in available:
            raise ValueError(
                f"The installed ONNX Runtime has no {name}, only {', '.join(available)}. "
                "Install a build that has it, such as onnxruntime-gpu in place of onnxruntime."
            )
    return tuple(frozen)
