"""The prompts of LlamaIndex's `condense_plus_context` engine, laid over those of a query engine."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

from llama_index.core.chat_engine import condense_plus_context as stock
from llama_index.core.chat_engine.utils import get_prefix_messages_with_context
from llama_index.core.llms import ChatMessage, MessageRole
from llama_index.core.prompts import BasePromptTemplate, ChatPromptTemplate, PromptTemplate

from llama_index_crag.answer.prompts import WithSystemText, is_stock_template, room_in
from llama_index_crag.chat.memory import latest_that_fit
from llama_index_crag.engine import CorrectiveQueryEngine
from llama_index_crag.strips.refiner import count_tokens

Prompt = str | PromptTemplate | None
CONVERSATION_RULE = (
    "The conversation and these instructions count as context too, but the documents overrule earlier answers. "
    "A message that asks for no information lacks nothing."
)
_ROOM_FOR_EVIDENCE = 3000
"""Tokens that a long conversation leaves free. In a small window it leaves a tenth, less than the stock memory does."""


def as_template(prompt: Prompt) -> PromptTemplate | None:
    if isinstance(prompt, str):
        return PromptTemplate(prompt) if prompt else None
    return prompt


@dataclass(frozen=True)
class ChatPrompts:
    """What one conversation tells the generator."""

    system: str = ""
    context: PromptTemplate | None = None
    context_refine: PromptTemplate | None = None

    def history_that_fits(self, engine: CorrectiveQueryEngine, history: Sequence[ChatMessage]) -> list[ChatMessage]:
        room = room_in(engine._response_synthesizer).tokens - count_tokens(self.system)
        return latest_that_fit(history, room - min(_ROOM_FOR_EVIDENCE, room // 10))

    def applied_to(self, engine: CorrectiveQueryEngine, history: list[ChatMessage]) -> CorrectiveQueryEngine:
        """A shallow copy whose prompts show this history. The original may be serving other conversations."""
        # LlamaIndex has no public way to give an engine another synthesizer.
        twin = copy(engine)
        twin._response_synthesizer = synthesizer = copy(engine._response_synthesizer)
        templates: dict[str, BasePromptTemplate] = {}
        for name, template in synthesizer._get_prompts().items():
            prompt = self._context_prompt_for(name, template)
            if prompt and engine.corrector.shadow:
                role = synthesizer._llm.metadata.system_role
                messages = get_prefix_messages_with_context(prompt, self.system, [], history, role)
                templates[name] = ChatPromptTemplate(messages, function_mappings=prompt.function_mappings)
            else:
                inner = _as_chat_template(prompt, name) if prompt else template
                system = self.system if engine.corrector.shadow else f"{self.system}\n\n{CONVERSATION_RULE}".lstrip()
                templates[name] = WithSystemText.around(inner, system, history=history)
        synthesizer.update_prompts(templates)
        return twin

    def _context_prompt_for(self, name: str, template: BasePromptTemplate) -> PromptTemplate | None:
        """What takes the place of a synthesizer's template. One that the user gave to the query engine stays."""
        if name in ("text_qa_template", "summary_template"):
            own, default = self.context, stock.DEFAULT_CONTEXT_PROMPT_TEMPLATE
        elif name == "refine_template":
            own, default = self.context_refine, stock.DEFAULT_CONTEXT_REFINE_PROMPT_TEMPLATE
        else:
            return None
        return own or (PromptTemplate(default) if is_stock_template(template) else None)


def _as_chat_template(prompt: PromptTemplate, name: str) -> ChatPromptTemplate:
    """As in the stock engine, the prompt is the system message. One that leaves out the evidence gets it at its end."""
    variable = "context_msg" if name == "refine_template" else "context_str"
    shows_evidence = variable in (*prompt.template_vars, *(prompt.template_var_mappings or ()))
    text = prompt.template if shows_evidence or prompt.function_mappings else f"{prompt.template}\n\n{{{variable}}}"
    question = (prompt.template_var_mappings or {}).get("query_str", "query_str")
    return ChatPromptTemplate(
        [ChatMessage(text, role=MessageRole.SYSTEM), ChatMessage(f"{{{question}}}", role=MessageRole.USER)],
        template_var_mappings=prompt.template_var_mappings,
        function_mappings=prompt.function_mappings,
        **prompt.kwargs,  # type: ignore[arg-type]
    )
