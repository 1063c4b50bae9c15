"""What goes into a grader's version."""

RULES = 1
"""Raise it when a built-in grader's scores change in a way that its settings do not show.

That, like new shipped weights, makes users' calibrations foreign, so it needs a migration in `load_calibration`.
"""
_SETTINGS = (
    *("model", "model_name", "model_id", "model_path", "engine", "api_base", "base_url", "azure_endpoint"),
    *("temperature", "reasoning_effort", "system_prompt", "max_tokens"),
)


def settings_of(part: object) -> dict[str, object]:
    """The class and model of a LlamaIndex LLM or reranker. Settings are listed by name, so that no key is read."""
    found: dict[str, object] = {"class": type(part).__qualname__}
    found |= {name: value for name in _SETTINGS if isinstance(value := getattr(part, name, None), str | int | float)}
    if (llm := getattr(part, "llm", None)) is not None:
        found["llm"] = settings_of(llm)
    if not found.keys() & {"model", "model_name"}:
        found["model"] = getattr(getattr(part, "metadata", None), "model_name", None)
    return found
