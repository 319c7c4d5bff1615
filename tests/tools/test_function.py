"""Python functions as tools: their schemas, arguments and results."""

import dataclasses
import functools
from typing import Literal

import pytest

import families
from rollyard import InputError
from rollyard.tools import Function


@dataclasses.dataclass
class Point:
    x: float
    title: str = ""


def plot(points: "list[Point]", schema: Literal["dots", "line"], episode: "Unknown", title: str | None = None):  # noqa: F821
    """Draw a chart.

    Args:
        points: Where.
        title: What it is
            called.
    """
    return {"sum": sum(point.x for point in points), "kind": schema, "row": episode.row, "title": title}


def test_the_schema_comes_from_the_signature_and_the_docstring():
    (schema,) = Function(plot).schemas
    function = schema["function"]
    properties = function["parameters"]["properties"]
    assert (schema["type"], function["name"], function["description"]) == ("function", "plot", "Draw a chart.")
    assert list(properties) == ["points", "schema", "title"]
    assert function["parameters"]["required"] == ["points", "schema"]
    assert properties["schema"] == {"type": "string", "enum": ["dots", "line"]}
    assert properties["points"]["description"] == "Where." and "called" in properties["title"]["description"]
    assert list(function["parameters"]["$defs"]["Point"]["properties"]) == ["x", "title"]


def test_a_plain_schema_is_what_transformers_makes():
    from transformers.utils import get_json_schema

    def add(a: int, b: float):
        """Add.

        Args:
            a: One.
            b: Another.
        """

    assert Function(add).schemas == [get_json_schema(add)]


def test_arguments_become_their_types_and_results_become_text(scripted_model):
    class Counter:
        async def __call__(self, by: int = 1, secret: str = ""):
            return [by, secret]

    bound = Function(functools.partial(Counter(), secret="s"), name="count")
    turn = families.hermes(
        [("plot", {"points": [{"x": "1.5"}], "schema": "dots"}), ("count", {}), ("count", {"secret": "t"})]
    )
    (sample,) = scripted_model([turn, "ok"], tools=[plot, bound])
    drawn, counted, refused = (use.result for use in sample.tool_calls)
    assert drawn == '{"sum": 1.5, "kind": "dots", "row": 0, "title": null}' and counted == '[1, "s"]'
    assert "secret: Extra inputs" in refused


def test_what_cannot_be_a_tool_is_refused(scripted_model):
    def odd(thing: Function):
        pass

    for tools, message in (([lambda: 1], "lambda"), ([odd], "no schema .* odd"), ([plot, Function(plot)], "two tools")):
        with pytest.raises(InputError, match=message):
            scripted_model(["x"], tools=tools)
