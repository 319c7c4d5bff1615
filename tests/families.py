"""Chat templates of our own, each with the habits of one family of models, and tokenizers for them."""

import json
from dataclasses import dataclass

QWEN_TOOLS = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% set at = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set at.asked = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}"
    "{{ '\n<tool_response>\n' + m.content + '\n</tool_response>' }}"
    "{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}"
    "{% else %}<|im_start|>{{ m.role }}\n"
    "{% set said = m.content.split('</think>')[-1].lstrip() if m.role == 'assistant' and DROPS else m.content %}"
    "{{ said }}{% for c in m.tool_calls or [] %}{{ '\n' if said or not loop.first else '' }}CALL{% endfor %}"
    "<|im_end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HERMES = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
XML = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
LLAMA = (
    "<|begin_of_text|>{% if tools %}<|start_header_id|>system<|end_header_id|>\n\n{{ tools | tojson }}<|eot_id|>"
    "{% endif %}{% for m in messages %}"
    "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
    "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}<|python_tag|>{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    "<|eom_id|>{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot_id|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
MISTRAL = (
    "<s>{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('an id has 9') }}{% endif %}"
    "[TOOL_RESULTS] {{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.tool_calls %}[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
GEMMA = (
    "<bos>{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
GLM = (
    "[gMASK]{% if tools %}<|system|>\n{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|observation|>{% endif %}{{ '\n' + m.content }}"
    "{% else %}<|{{ m.role }}|>\n{{ m.content }}{% for c in m.tool_calls or [] %}" + HERMES + "{% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def hermes(calls):
    return "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)


def xml(calls):
    parameters = ["".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in a.items()) for _, a in calls]
    pairs = zip(calls, parameters, strict=True)
    return "\n".join(f"<tool_call>\n<function={n}>\n{body}</function>\n</tool_call>" for (n, _), body in pairs)


def llama(calls):
    return "<|python_tag|>" + json.dumps({"name": calls[0][0], "parameters": calls[0][1]})


def mistral(calls):
    return "[TOOL_CALLS] " + json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])


@dataclass(frozen=True)
class Family:
    template: str
    special: str
    write: object  # calls, as its models write them
    after_calls: str
    after_text: str
    plain: str = ""  # added tokens that are not special
    most_calls: int = 3
    spaces: bool = False  # whether its tokenizer is SentencePiece's kind
    lead: str = ""  # what its models write before text


def _qwen(call, write, drops):
    template = QWEN_TOOLS.replace("CALL", call).replace("DROPS", drops)
    marks = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
    return Family(template, "<|im_start|> <|im_end|>", write, "<|im_end|>", "<|im_end|>", marks)


FAMILIES = {
    "qwen3": _qwen(HERMES, hermes, "loop.index0 < at.asked"),
    "qwen3-coder": _qwen(XML, xml, "false"),
    "r1": _qwen(HERMES, hermes, "true"),
    "llama": Family(
        LLAMA,
        "<|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>",
        llama,
        "<|eom_id|>",
        "<|eot_id|>",
        most_calls=1,
    ),
    "mistral": Family(
        MISTRAL,
        "<s> </s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]",
        mistral,
        "</s>",
        "</s>",
        spaces=True,
        lead=" ",
    ),
    "gemma": Family(GEMMA, "<bos> <start_of_turn> <end_of_turn>", hermes, "<end_of_turn>", "<end_of_turn>"),
    "glm": Family(
        GLM,
        "[gMASK] <|system|> <|user|> <|assistant|> <|observation|>",
        lambda calls: "".join(hermes([call]) for call in calls),
        "<|observation|>",
        "<|user|>",
    ),
}


def save_tokenizer(folder, family):
    """One token for each character, and one for "ab", so that a text can be spelled in two ways."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = ["\u2581", "\n", *map(chr, range(33, 127))] if family.spaces else pre_tokenizers.ByteLevel.alphabet()
    core = Tokenizer(models.BPE({name: index for index, name in enumerate([*sorted(letters), "ab"])}, [("a", "b")]))
    if family.spaces:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(family.special.split())
    core.add_tokens(family.plain.split())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=family.template)
    tokenizer.save_pretrained(folder)
    return tokenizer
