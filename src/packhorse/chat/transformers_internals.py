"""Transformers' private function that compiles a chat template in its sandbox.

``apply_chat_template`` copies each message twice to make plain data of it, which takes longer than
the template does. Messages that are plain already can do without. The compiled template is called as
Jinja itself calls it, but with one context for many chats. If a release renames either, or comes to
render otherwise, all chats go through ``apply_chat_template``, which is only slower.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from packhorse.chat.contents import Message

Renderer: TypeAlias = Callable[[list[list[Message]], bool], Iterator[str]]
"""Renders chats whose messages hold only text, with the generation prompt or without."""

_OF_A_MESSAGE = frozenset({"role", "content"})
_OF_A_LOOP = frozenset({"first", "last", "index", "index0", "revindex", "revindex0", "length"})


def direct_renderer(model: Any, source: Any, variables: Mapping[str, Any]) -> Renderer | None:
    """Return a function that runs a template as a tokenizer's ``apply_chat_template`` would, if any."""
    try:
        from jinja2.runtime import LoopContext
        from transformers import PreTrainedTokenizerBase
        from transformers.utils.chat_template_utils import _compile_jinja_template

        if model.apply_chat_template.__func__ is not PreTrainedTokenizerBase.apply_chat_template:
            return None
        template = _compile_jinja_template(source)
        sandbox, quicker = template.environment, copy.copy(template.environment)
        given = {"tools": None, "documents": None, **model.special_tokens_map, **variables}
    except Exception:  # Whatever has changed, the public method still works.
        return None
    # The sandbox is safe only with plain data.
    if not set(map(type, given.values())) <= {str, int, float, bool, type(None)}:
        return None
    shared = {**template.globals, **given}

    def attribute(value: Any, name: str) -> Any:
        """Give at once the few attributes that templates ask for most, which the sandbox allows."""
        if type(value) is dict and name in _OF_A_MESSAGE and name in value:
            return value[name]
        if type(value) is LoopContext and name in _OF_A_LOOP:
            return getattr(value, name)
        return sandbox.getattr(value, name)

    quicker.getattr = attribute

    def render(chats: list[list[Message]], prompt: bool) -> Iterator[str]:
        names = shared | {"add_generation_prompt": prompt}
        context = template.new_context(names, shared=True)
        for names["messages"] in chats:
            context.vars.clear()
            yield "".join(template.root_render_func(context, environment=quicker))

    return render
