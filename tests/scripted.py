"""An engine in this process that says what a test has written for it."""

import asyncio
from dataclasses import dataclass

from fake import logprob
from rollyard import Sampling, Yard
from rollyard.engines import Engine, Info


@dataclass
class Exchange:
    request: object
    context: list
    tokens: list


class Scripted(Engine):
    """`script(request, turn)` gives the tokens of that turn of a sample, which a seed tells from the others."""

    def __init__(self, script=None, keeps=True):
        super().__init__("scripted")
        self.script, self.keeps, self.exchanges, self.turns = script, keeps, [], {}

    async def start(self):
        return Info(kind="scripted", takes_images=True)

    async def generate(self, request, out):
        await asyncio.sleep(0)
        turn = self.turns[request.sample_seed] = self.turns.get(request.sample_seed, -1) + 1
        whole = self.script(request, turn)
        tokens, last = whole[: request.max_tokens], (request.response if len(request.response) else request.prompt)[-1]
        out.add(tokens, [logprob(*pair) for pair in zip([int(last), *tokens], tokens, strict=False)])
        out.finish = "stop" if tokens == whole else "length"
        if self.keeps:
            self.exchanges.append(Exchange(request, request.token_ids, tokens))

    async def abort(self, request_id):
        pass


class ScriptedModel:
    """Generates fixed turns of text, the same in each sample, on a yard with this tokenizer."""

    def __init__(self, folder, tokenizer, end="<|im_end|>"):
        self.folder, self.tokenizer, self.end = str(folder), tokenizer, end

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def yard(self, turns, kind=Yard, **settings):
        self.engine = Scripted(lambda request, turn: self.encode(turns[min(turn, len(turns) - 1)] + self.end))
        return kind([self.engine], model=self.folder, probe=False, **settings)

    def __call__(self, turns, prompts=({"question": "Hi?"},), max_tokens=4000, sandbox="local", **settings):
        with self.yard(turns, sandbox=sandbox) as yard:
            self.batch = yard.generate(prompts, sampling=Sampling(max_tokens=max_tokens), **settings)
        return self.batch.samples

    def text(self, ids):
        return self.tokenizer.decode(list(ids))
