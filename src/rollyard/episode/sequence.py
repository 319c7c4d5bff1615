"""A sample's segments and its budget. Ids only ever get appended, so each token's context is the one the engine had."""

from collections.abc import Sequence

from rollyard.chat import Chat
from rollyard.chat.chat import Encoded
from rollyard.episode.context import EpisodeContext
from rollyard.episode.transcript import Transcript
from rollyard.errors import InputError, RollyardError
from rollyard.process.usercode import in_thread
from rollyard.types import Message, Prompt, Tokens, ToolCall

CUT = "\n[... cut ...]\n"
CHARS_PER_TOKEN = 64  # more than any run of tokens has, so a huge text need not be tokenized to be cut


class TokenSequence:
    def __init__(self, stage: EpisodeContext, prompt: Prompt, digest: int) -> None:
        self._stage, self._prompt = stage, prompt
        opening = prompt.messages or ([] if prompt.text is None else [{"role": "user", "content": prompt.text}])
        self.now = Transcript(prompt.token_ids, prompt.images, list(opening), digest)
        self.transcripts = [self.now]
        self.left = prompt.sampling.max_tokens
        self.overflowed = False
        self._unsent: list[Message] = []
        self._calls: Sequence[ToolCall] = ()
        self._thought = self._thought_earlier = False  # in this segment's last turn, and in any before that

    @property
    def room(self) -> int:
        limit = self._stage.fleet.context_tokens
        return max(min(self.left, limit - len(self.now.prompt) - len(self.now)), 0) if limit else self.left

    def chat(self, method: str) -> Chat:
        if self._stage.chat is None:
            raise InputError(f"episode.{method} needs a tokenizer: pass --model")
        return self._stage.chat

    def said(self, message: Message, calls: Sequence[ToolCall]) -> None:
        self.now.messages.append(message)
        self._thought_earlier |= self._thought
        self._calls, self._thought = calls, "</think>" in (message["content"] or "")

    def append(self, given: Encoded) -> None:
        self.flush(going_on=False)
        tokens, images = given
        if len(tokens) > (room := self.room):
            room = min([room, *(image.start for image in images if image.end > room)])  # half an image is none
            tokens, images, self.overflowed = tokens[:room], tuple(i for i in images if i.end <= room), True
        if images and not self.now.images:
            self.check_strays(self.now.prompt, self.now.response)
        self.now.add_given(tokens, images)
        self.left = 0 if self.overflowed else self.left - len(tokens)

    def check_strays(self, *texts: Tokens) -> None:
        if self.chat("generate").vision.has_stray(*texts):
            raise RollyardError("the model sampled an image's token, with which no forward pass would take the sample")

    def append_messages(self, messages: list[Message]) -> None:
        if len(self.now):
            self._unsent += messages  # they go through the template together, as it may join them
            self.now.messages += messages
        else:
            self.restart(self.now.messages + messages)

    def append_inline(self, tag: str, message: Message) -> None:
        """A tool's answer inside the model's own turn, unless the model has closed that."""
        chat, last = self.chat("call_tools"), int(self.now.response[-1])
        if last in chat.special or not isinstance(message["content"], str):
            return self.append_messages([message])
        text = chat.tool_guard(message["content"])
        self.append(Encoded(chat.encode_seamed(f"\n\n<{tag}>{text}</{tag}>\n\n", last)))
        return self.now.messages.append(message)

    def flush(self, going_on: bool) -> None:
        """Turn the appended messages into tokens. If a turn follows, that may begin a segment."""
        if not self._unsent:
            return
        chat, tools = self.chat("append_messages"), self._prompt.tools
        messages, self._unsent = self._unsent, []
        given = chat.after_turn(int(self.now.response[-1]), self._calls, messages, tools)
        thoughts = self._thought, self._thought_earlier
        follows = going_on and self._stage.rules.thinking == "template" and len(given.tokens) < self.left
        if follows and any(thoughts) and any(map(min, thoughts, chat.template.drops_thinking(messages, tools))):
            whole = self.now.messages
            self.now.messages = whole[: -len(messages)]
            self.restart(whole)
            self.left -= len(given.tokens)
            self._thought = thoughts[0]  # the template may have kept it for one more turn
        else:
            self.append(given)

    def restart(self, messages: list[Message]) -> None:
        chat, prompt = self.chat("reset"), self._prompt
        if not messages:
            raise InputError("a context needs at least one message")
        own = prompt.messages or ()  # the row's messages are encoded as they were at first
        guarded = [message if message in own else chat.guarded(message) for message in messages]
        text = chat.template.render(guarded, prompt.tools, announce=bool(prompt.offered))
        self.begin_segment(chat.with_images(chat.encode_seamed(text), messages), messages)

    def begin_segment(self, opening: Encoded, messages: list[Message]) -> None:
        earlier, self.now = self.now, Transcript(*opening, messages)
        if not len(earlier):
            self.transcripts.pop()
            self.now.events, self.now.tool_calls = earlier.events, earlier.tool_calls
        self.transcripts.append(self.now)
        self._unsent, self._calls, self._thought, self._thought_earlier = [], (), False, False

    async def measure(self, pngs: list[bytes]) -> None:
        """Finding an image's tokens takes long enough to hold up other episodes, and is then remembered."""
        chat = self.chat("call_tools")
        try:
            await in_thread(lambda: [chat.vision.tokens(png) for png in pngs])
        except InputError as error:
            raise InputError(f"a tool's result cannot be used: {error}") from error

    def shortened(self, text: str) -> str:
        """A tool's output within its limit: its start and its end, where an error would be."""
        chat, limit = self.chat("call_tools"), self._stage.rules.max_tool_tokens
        if limit is None or limit > self.left:
            return text[: CHARS_PER_TOKEN * (self.left + 1)]  # the budget cuts it, and ends the sample
        if len(text.encode()) < limit:
            return text

        def fits(chars: int) -> bool:
            return len(chat.encode_seamed(chat.tool_guard(kept(chars)))) <= limit

        def kept(chars: int) -> str:
            return text if chars >= len(text) else f"{text[: (chars + 1) // 2]}{mark}{text[len(text) - chars // 2 :]}"

        mark = CUT if limit >= 2 * len(CUT) else "~"
        low, high = 0, min(len(text), CHARS_PER_TOKEN * limit)
        if fits(high):
            return kept(high)
        while high - low > 1 + low // 32:
            middle = min((low + high) // 2, 2 * low + 4 * limit)
            low, high = (middle, high) if fits(middle) else (low, middle)
        return kept(low)
