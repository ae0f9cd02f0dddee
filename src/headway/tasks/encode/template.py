"""Puts an encoder's input through its chat template, as sentence-transformers does."""

from itertools import takewhile

from headway.checkpoints.preprocessing import ROLES, MessageTemplate
from headway.errors import Cause, RequestError
from headway.tasks.encode.tokenizer import Ids, ModelTokenizer
from headway.tasks.templates import compile_template

FILLERS = ("0", "1 2 3 4")  # they end differently, so what follows both is the template's


class InputTemplate:
    """A prompt is a system message, a lone text a user's, and a pair a query and a document."""

    def __init__(self, settings: MessageTemplate, tokenizer: ModelTokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self._template = compile_template(settings.source)
        self._suffixes: dict[tuple[int, str, str | None], Ids] = {}

    def render(self, texts: list[str], prompt: str, task: str | None = None) -> str:
        def message(role: str, text: str) -> dict[str, object]:
            parts = [{"type": "text", "text": text}]
            return {"role": role, "content": parts if self._settings.has_parts else text}

        # The prompt is the checkpoint's or the operator's, so it may hold control tokens.
        messages = [message("system", prompt)] if prompt else []
        roles = ROLES if len(texts) == 2 else ["user"]
        messages += map(message, roles, self._tokenizer.control.escape(texts))
        values = ({"task": task} if task else {}) | self._settings.variables
        try:
            return self._template.render(values | {"messages": messages})
        except Exception as error:  # a template is a program, and may fail in any way
            problem = f"The model's chat template refused the input: {str(error)[:300]}"
            raise RequestError(Cause.INVALID, problem, param="input") from None

    def check(self, count: int, prompt: str) -> None:
        """A template that leaves a text out would give an output that looks valid."""
        usual = self.render(["alpha"] * count, prompt)
        for at in range(count):
            texts = ["bravo" if each == at else "alpha" for each in range(count)]
            if self.render(texts, prompt) == usual:
                role = ROLES[at] if count == 2 else "user"
                problem = f"The model's chat template leaves out a message with the role {role}."
                raise RequestError(Cause.INVALID, problem, param="input")

    def gaps(self, rendered: str) -> list[Ids]:
        """The special tokens that go before and after it."""
        opening = self._settings.variables.get("bos_token")
        if self._settings.adds_special_tokens and not (opening and rendered.startswith(opening)):
            return self._tokenizer.single.gaps
        return [[], []]

    def suffix(self, count: int, prompt: str, task: str | None) -> Ids:
        """The tokens after the texts. A model that reads its last token needs them to be kept."""
        if not self._settings.restores_suffix:
            return []
        if (key := (count, prompt, task)) not in self._suffixes:
            renders = [self.render([filler] * count, prompt, task) for filler in FILLERS]
            whole = [self._tokenizer.control.encode(r) + self.gaps(r)[1] for r in renders]
            ends = zip(*map(reversed, whole), strict=False)
            common = [id_ for id_, _ in takewhile(lambda ids: ids[0] == ids[1], ends)][::-1]
            self._suffixes[key] = common if len(common) < min(map(len, whole)) else []
        return self._suffixes[key]
