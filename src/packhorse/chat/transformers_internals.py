"""Transformers' private function that compiles a chat template in its sandbox.

``apply_chat_template`` copies each message twice to make plain data of it, which takes longer than
the template does. Messages that are plain already can do without. If a release renames the function,
or comes to render otherwise, all chats go through ``apply_chat_template``, which is only slower.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from packhorse.chat.contents import Message

Renderer: TypeAlias = Callable[[list[Message], bool], str]
"""Renders messages that hold only text, with the generation prompt or without."""


def direct_renderer(model: Any, source: Any, variables: Mapping[str, Any]) -> Renderer | None:
    """Return a function that runs a template as a tokenizer's ``apply_chat_template`` would, if any."""
    try:
        from transformers import PreTrainedTokenizerBase
        from transformers.utils.chat_template_utils import _compile_jinja_template

        if model.apply_chat_template.__func__ is not PreTrainedTokenizerBase.apply_chat_template:
            return None
        template = _compile_jinja_template(source)
        given = {"tools": None, "documents": None, **model.special_tokens_map, **variables}
    except Exception:  # Whatever has changed, the public method still works.
        return None
    # The sandbox is safe only with plain data.
    if not set(map(type, given.values())) <= {str, int, float, bool, type(None)}:
        return None
    shared = {**template.globals, **given}

    def render(messages: list[Message], prompt: bool) -> str:
        names = shared | {"messages": messages, "add_generation_prompt": prompt}
        return "".join(template.root_render_func(template.new_context(names, shared=True)))

    return render
