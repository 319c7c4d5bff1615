"""A stand-in for the parts of open-instruct that its actor touches, with the fields that its source gives them."""

import re
import sys
from dataclasses import field, make_dataclass
from types import ModuleType, SimpleNamespace


def record(name, required, **optional):
    defaults = [(key, object, field(default_factory=make)) for key, make in optional.items()]
    return make_dataclass(name, [*required.split(), *defaults], namespace={"__module__": __name__})


def nothing():
    return None


TokenStatistics = record("TokenStatistics", "num_prompt_tokens num_response_tokens generation_time")
ToolCallStats = record("ToolCallStats", "tool_name success runtime")
RequestInfo = record(
    "RequestInfo",
    "num_calls timeouts tool_errors tool_outputs tool_runtimes tool_calleds tool_call_stats rollout_states",
)
GenerationResult = record(
    "GenerationResult",
    "responses finish_reasons masks request_info index prompt_id token_statistics start_time logprobs",
    reward_scores=nothing,
    reward_metrics=nothing,
    model_step=int,
)
EnvConfigEntry = record("EnvConfigEntry", "env_name is_text_env", kwargs=dict)
EnvConfig = record("EnvConfig", "", max_steps=lambda: 100, env_configs=dict)
PromptRequest = record(
    "PromptRequest",
    "prompt generation_config index prompt_id",
    is_eval=bool,
    active_tools=nothing,
    env_config=EnvConfig,
    ground_truth=nothing,
)
EnvCall = record("EnvCall", "id name args")
RolloutState = record(
    "RolloutState",
    "",
    rewards=list,
    step_count=int,
    done=bool,
    info=dict,
    tool_output=str,
    tool_error=str,
    tool_runtime=float,
    timeout=bool,
    tool_call_stats=list,
)


class Parser:
    def get_tool_calls(self, text):
        return [EnvCall("", name, {"text": body}) for name, body in re.findall(r"<(\w+)>(.*?)</\1>", text)]

    def format_tool_outputs(self, outputs, role):
        return f"[{role}:{outputs[0]}]"


def create_tool_parser(parser_type, tokenizer, tool_definitions=None, stop_sequences=None):
    return Parser()


def install(modules=sys.modules):
    modules |= {
        name: ModuleType(name)
        for name in ("open_instruct", "open_instruct.environments", "open_instruct.environments.tools")
    }
    for name in ("data_types", "environments.base", "environments.tools.parsers"):
        modules[f"open_instruct.{name}"] = sys.modules[__name__]


def request(index, prompt, n=2, max_tokens=64, **rest):
    config = SimpleNamespace(temperature=1.0, top_p=1.0, max_tokens=max_tokens, min_tokens=0, n=n, stop=None, seed=None)
    return PromptRequest(prompt, config, index, f"0_{index}", **rest)
