"""A model's chat template, run by Transformers as it is, and what probing it has shown."""

import contextlib
import inspect
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from packhorse.chat.contents import Message, UnlearnableFault, is_text_message
from packhorse.chat.records import parse_json
from packhorse.chat.transformers_internals import direct_renderer
from packhorse.errors import Fault, TokenizerError, require
from packhorse.messages import described, listing, printable, show
from packhorse.text.hub import TokenizerFiles

_PROBE = [("user", "Qq1"), ("assistant", "Aa1"), ("user", "Qq2"), ("assistant", "Aa2")]
_ARGUMENTS = {"Kk1": "Vv1"}
_PLAIN_SOURCE = (
    "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
)


def load_processor(model: Any) -> Any:
    """Load the processor or the tokenizer of a Hub name or a folder. Such an object stays as it is."""
    if not isinstance(model, str | os.PathLike):
        if not callable(getattr(model, "apply_chat_template", None)):
            raise TokenizerError(
                f"chat takes a model's name or folder, or a tokenizer or processor of Transformers, "
                f"found {show(model)}."
            )
        return model
    transformers, name = require("transformers", ".chat()"), os.path.expanduser(os.fsdecode(model))
    files = TokenizerFiles(name)
    if not any(map(files, ("tokenizer_config.json", "tokenizer.json"))):
        raise TokenizerError(
            f"There is no tokenizer {show(name)} in a folder or on the Hub, or the Hub can't be "
            "reached. A gated model needs `hf auth login`."
        )
    files.require("tokenizer_config.json")  # Without it, Transformers would guess the end token.
    has_processor = any(map(files, ("preprocessor_config.json", "processor_config.json")))
    kind = transformers.AutoProcessor if has_processor else transformers.AutoTokenizer
    try:
        return kind.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Its errors have no common base but this.
        raise TokenizerError(
            f"{show(name)} can't be loaded ({described(error)}). Load it yourself, and pass that."
        ) from error


class ChatTemplate:
    """Renders conversations with a model's chat template, whose habits it learns by probing.

    ``ends`` finds a token that ends the assistant's turn. ``inline`` spells images as that text.

    Some templates, such as GLM's, close no turn: the model stops at the token that opens the next
    one. ``opener`` is then that of the user's turn, and is otherwise empty.

    The source "plain" stands for a base model's form: the prompt, the completion and the end token.
    """

    def __init__(
        self,
        model: Any,
        source: str | None,
        options: Mapping[str, Any],
        specials: re.Pattern[str],
        inline: str | None,
    ) -> None:
        tokenizer = getattr(model, "tokenizer", model)
        self.name = str(getattr(tokenizer, "name_or_path", "") or type(model).__name__)
        self.plain, self.eos = source == "plain", tokenizer.eos_token
        if self.plain and not self.eos:
            raise TokenizerError(
                f"{show(self.name)} has no end token to put after a completion. Load the tokenizer "
                "with an eos_token=, and pass that."
            )
        source = _PLAIN_SOURCE if self.plain else source
        self.source = source or model.chat_template or tokenizer.chat_template
        if not self.source:
            raise TokenizerError(
                f"{show(self.name)} has no chat template, as base models often don't. To learn a "
                'completion straight after its prompt, pass template="plain". For chats, use its '
                "instruction-tuned version, or pass a template's text as template=."
            )
        if source is not None and "{" not in source:
            raise TokenizerError(
                f'template must be "plain" or the Jinja text itself, found {show(source)}.'
            )
        self._model, self._inline, self.specials = model, inline, specials
        self._options = dict(options)
        if isinstance(self.source, str):
            self._options["chat_template"] = self.source
        self._takes_parts = not self.plain and self._shows(parts=True)
        prefers_parts = model is not tokenizer and self._takes_parts
        self._takes_texts = self._shows(parts=False) and not prefers_parts
        if not (self._takes_parts or self._takes_texts):
            raise TokenizerError(
                f"The chat template of {show(self.name)} does not show a plain conversation"
                f"{self._failure}. Pass another as template=."
            )
        usual = self._takes_texts and not options.keys() & self._parameters
        self._direct = direct_renderer(model, self.source, options) if usual else None
        probe = [{"role": role, "content": text} for role, text in _PROBE]
        whole = self.render(probe, None)
        self.prompts = self.render(probe[:1], None, True) != self.render(probe[:1], None)
        """Whether it can say how the assistant's turn begins."""
        middle, last = whole.partition("Aa1")[2].partition("Qq2")[0], whole.partition("Aa2")[2]
        ends = [end[0] for end in (specials.match(middle.lstrip()), specials.search(last)) if end]
        # Other tags may close the answer before the tokenizer's end token closes the turn.
        eos = str(tokenizer.eos_token)
        if eos in middle and eos in last and not specials.sub("", middle.partition(eos)[0]):
            ends = [eos]
        self.ends = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        opener = specials.match(middle.lstrip())
        self.opener = opener[0] if opener and not specials.search(last) else ""

    def fit_plain(self, messages: list[Message]) -> None:
        """Refuse all but a prompt and its completion, and take off an end token that this spells."""
        roles = [message["role"] for message in messages]
        if roles not in (["user"], ["user", "assistant"]):
            raise UnlearnableFault(
                'template="plain" takes one prompt and one completion, and would run the turns of '
                f"{listing(roles)} together. Join them into a prompt with .map(), or pass the text "
                "of a template= that sets them apart."
            )
        for message in messages:
            message["content"] = self._fit_content(message).get("content", "")
        if roles[1:]:
            messages[1]["content"] = messages[1]["content"].removesuffix(self.eos)

    def used_variables(self, variables: dict[str, Any], images: bool) -> dict[str, Any]:
        """Return a record's variables that the template reads, and that no argument has set."""
        for name, value in variables.items():
            sizes = images and str(name).endswith(("_pixels", "_edge"))
            if sizes or (value and name in self._parameters):
                raise UnlearnableFault(
                    f"its chat_template_kwargs set {show(name)}, which is no variable of a template, "
                    "and can't differ between rows. Remove it with .map(), or do without them all, "
                    'with fields={"template_options": None}.'
                )
        names = self._words - self._parameters - self._options.keys()
        return {name: value for name, value in variables.items() if name in names}

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", str(self.source)))

    @cached_property
    def _parameters(self) -> set[str]:
        """The arguments of ``apply_chat_template`` that are not the record's to give."""
        parameters = inspect.signature(self._model.apply_chat_template).parameters
        return {"messages", *parameters} - {"documents"}

    @cached_property
    def argument_types(self) -> tuple[type, ...]:
        """The forms in which it shows a tool call's arguments rightly: JSON text, a dict, or both."""
        text = json.dumps(_ARGUMENTS)
        as_text, as_dict = self._with_call(text), self._with_call(_ARGUMENTS)
        return (str,) * (text in as_text) + (dict,) * ("Vv1" in as_dict and "{'Kk1'" not in as_dict)

    def _with_call(self, arguments: Any) -> str:
        """Render a probe with one tool call, or return "" if the template can't."""
        function = {"name": "Ff1", "arguments": arguments}
        call = {"id": "a1b2c3d4e", "type": "function", "function": function}
        messages: list[Message] = [
            {"role": "user", "content": "Qq1"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return self.render(messages, None)
        except Fault:
            return ""

    def fit_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Return a tool call with its arguments in a form that the template takes."""
        function = call.get("function", call)
        given, types = function.get("arguments"), self.argument_types
        if isinstance(given, str) and types == (dict,):
            function = function | {"arguments": parse_json(given or "{}", "arguments")}
        elif isinstance(given, dict) and types == (str,):
            function = function | {"arguments": json.dumps(given, ensure_ascii=False, default=str)}
        return call | {"function": function} if "function" in call else function

    def _shows(self, *, parts: bool) -> bool:
        """Return whether the template shows contents that are given as ``parts``, or as strings."""
        self._failure = ""
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if parts else text}
            for role, text in _PROBE
        ]
        try:
            text = str(self._model.apply_chat_template(messages, tokenize=False, **self._options))
        except Exception as error:  # A template may raise anything.
            self._failure = f" ({described(error)})"
            return False
        return all(each in text for _, each in _PROBE) and not re.search("['\"]Qq1['\"]}", text)

    def _fit_content(self, message: Message) -> Message:
        """Return a message with its content in a form that the template takes."""
        content = message.get("content")
        if content is None or (self._takes_texts and type(content) is str):
            return message
        if not isinstance(content, str) and (self._inline is not None or not self._takes_parts):
            content = "".join(part.get("text", self._inline or "") for part in content)
        if isinstance(content, str) and not self._takes_texts:
            content = [{"type": "text", "text": content}]
        return message | {"content": content}

    def render_many(
        self, chats: list[list[Message]], tools: Any, prompt: bool = False, /, **variables: Any
    ) -> list[str]:
        """Render some conversations in one call."""
        if len(chats) > 1 and self._direct and tools is None and not variables:
            quick = [at for at, chat in enumerate(chats) if all(map(is_text_message, chat))]
            return self._render_directly(chats, quick, prompt)
        return self._apply(chats, tools, prompt, variables)

    def render_texts(self, chats: list[list[Message]]) -> list[str]:
        """Render some conversations in which each message is known to be just a role and a text."""
        if len(chats) > 1 and self._direct:
            return self._render_directly(chats, range(len(chats)), False)
        return self._apply(chats, None, False, {})

    def _render_directly(
        self, chats: list[list[Message]], quick: Sequence[int], prompt: bool
    ) -> list[str]:
        """Render the ``quick`` chats, which are only texts, directly, and check the first of them."""
        texts: list[Any] = [None] * len(chats)
        assert self._direct is not None
        with contextlib.suppress(Exception):  # The usual way will raise that too, as a Fault.
            for at, text in zip(
                quick, self._direct([chats[at] for at in quick], prompt), strict=True
            ):
                texts[at] = text
        rest = [at for at, text in enumerate(texts) if text is None or at == quick[0]]
        found = self._apply([chats[at] for at in rest], None, prompt, {})
        for at, text in zip(rest, found, strict=True):
            if texts[at] not in (None, text):
                self._direct = None
                return self._apply(chats, None, prompt, {})
            texts[at] = text
        return texts

    def _apply(
        self, chats: list[list[Message]], tools: Any, prompt: bool, variables: dict[str, Any]
    ) -> list[str]:
        fitted = [list(map(self._fit_content, messages)) for messages in chats]
        try:
            texts: list[str] = self._model.apply_chat_template(
                fitted,
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                **variables,
                **self._options,
            )
        except Exception as error:  # A template may raise anything.
            calls = any("tool_calls" in message for messages in chats for message in messages)
            what = "its tool calls" if calls and "tool_calls" not in str(self.source) else "it"
            raise Fault(
                f"the template of {show(self.name)} can't express {what}: "
                f"{printable(error)[:200].rstrip('.')}. Change the record, or pass another template=."
            ) from None
        return texts

    def render(
        self, messages: list[Message], tools: Any, prompt: bool = False, /, **variables: Any
    ) -> str:
        """Render one conversation, with the beginning of the assistant's turn if ``prompt``."""
        return self.render_many([messages], tools, prompt, **variables)[0]
