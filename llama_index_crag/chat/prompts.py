"""The prompts of LlamaIndex's `condense_plus_context` engine, laid over those of a query engine."""

from copy import copy
from dataclasses import dataclass

from llama_index.core.llms import ChatMessage, MessageRole
from llama_index.core.prompts import ChatPromptTemplate, PromptTemplate

from llama_index_crag.answer.prompts import WithSystemText
from llama_index_crag.engine import CorrectiveQueryEngine
from llama_index_crag.runtime.options import check_type

Prompt = str | PromptTemplate | None


def as_template(name: str, prompt: Prompt) -> PromptTemplate | None:
    check_type(f"{name}=", prompt, str | PromptTemplate | None, "a string or a PromptTemplate")
    return (PromptTemplate(prompt) if prompt else None) if isinstance(prompt, str) else prompt


@dataclass(frozen=True)
class ChatPrompts:
    """What one conversation tells the generator."""

    system: str = ""
    context: PromptTemplate | None = None
    context_refine: PromptTemplate | None = None

    def applied_to(self, engine: CorrectiveQueryEngine) -> CorrectiveQueryEngine:
        """A shallow copy that has these prompts. The original may be serving other conversations."""
        if not (self.system or self.context or self.context_refine):
            return engine
        # LlamaIndex has no public way to give an engine another synthesizer.
        twin = copy(engine)
        twin._response_synthesizer = synthesizer = copy(engine._response_synthesizer)
        templates = synthesizer.get_prompts()
        for name, own, variable in (
            ("text_qa_template", self.context, "context_str"),
            ("summary_template", self.context, "context_str"),
            ("refine_template", self.context_refine, "context_msg"),
        ):
            if own and name in templates:
                templates[name] = _as_chat_template(own, variable)
        synthesizer.update_prompts({name: WithSystemText.around(each, self.system) for name, each in templates.items()})
        return twin


def _as_chat_template(prompt: PromptTemplate, variable: str) -> ChatPromptTemplate:
    """As in the stock engine, the prompt is the system message. One that leaves out the evidence gets it at its end."""
    shows_evidence = variable in (*prompt.template_vars, *(prompt.template_var_mappings or ()))
    text = prompt.template if shows_evidence or prompt.function_mappings else f"{prompt.template}\n\n{{{variable}}}"
    question = (prompt.template_var_mappings or {}).get("query_str", "query_str")
    return ChatPromptTemplate(
        [ChatMessage(text, role=MessageRole.SYSTEM), ChatMessage(f"{{{question}}}", role=MessageRole.USER)],
        template_var_mappings=prompt.template_var_mappings,
        function_mappings=prompt.function_mappings,
        **prompt.kwargs,  # type: ignore[arg-type]
    )
