"""A tool is a typed function: rollyard run examples/calculator/rows.jsonl --tools examples/calculator/tools.yaml ..."""

import ast
import operator

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / and brackets.
    """
    return f"{value(ast.parse(expression.strip(), mode='eval').body):.12g}"


def value(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -value(operand)
        case ast.BinOp(left, operation, right) if type(operation) in OPERATIONS:
            return OPERATIONS[type(operation)](value(left), value(right))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic")
