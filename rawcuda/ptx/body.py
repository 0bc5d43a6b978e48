"""Parses the body of a function into a syntax tree."""

from __future__ import annotations

import re

from rawcuda.ptx.locations import LOC_DIRECTIVE, LocationTracker
from rawcuda.ptx.operands import read_operands
from rawcuda.ptx.source import UP_TO_A_SEMICOLON, Source
from rawcuda.ptx.syntax import MAX_NESTING, Block, Directive, Instruction, Label, Location, Name
from rawcuda.ptx.variables import IDENTIFIER, Variable, read_variables

# The last alternative matches the empty string, and leaves declarations to `read_variables`.
_STATEMENT = re.compile(
    rf"""\s*+(?:
        (?P<open>\{{) | (?P<close>\}})
      | (?P<label>{IDENTIFIER})\s*+:(?!:)
      | (?P<instruction>
            (?:@\s*+(?P<negated>!?)\s*+(?P<guard>{IDENTIFIER})\s*+)?
            (?P<opcode>[a-z]\w*+)(?P<modifiers>(?>(?:\s*+\.[a-zA-Z1-5][\w:]*+)*))(?P<operands>[^;]*+);)
      | (?P<location>{LOC_DIRECTIVE})
      | (?P<directive>\.(?P<name>pragma|callprototype|calltargets|branchtargets)\b
            (?P<arguments>{UP_TO_A_SEMICOLON});)
      | (?P<ignored>(?:\.file\b|\#)[^\n]*+|;)
      | (?P<variable>)
    )""",
    re.VERBOSE,
)


def read_body(source: Source, start: int, end: int) -> Block:
    """Parse the text from the opening brace at `start` to the brace that closes it.

    Raises ImageError for a syntax error.
    """
    scopes: list[list[Instruction | Label | Directive | Variable | Block]] = [[]]
    tracker = LocationTracker()
    locations: tuple[Location, ...] = ()
    position = start + 1
    while found := _STATEMENT.match(source.code, position, end):
        position = found.end()
        match found.lastgroup:
            case "instruction":
                scopes[-1].append(_read_instruction(source, found, locations))
            case "label":
                scopes[-1].append(Label(found["label"]))
            case "location":
                locations = tracker.resolve(found)
            case "directive":
                scopes[-1].append(Directive(found["name"], " ".join(found["arguments"].split())))
            case "variable":
                if not source.code.startswith(".", position):
                    raise source.error(position, "expected an instruction that ends in ';'")
                variables, position = read_variables(source, position)
                scopes[-1] += variables
            case "open":
                if len(scopes) > MAX_NESTING:
                    raise source.error(position, f"scopes nest more than {MAX_NESTING} deep")
                scopes.append([])
            case "close":
                block = Block(tuple(scopes.pop()))
                if not scopes:
                    return block
                scopes[-1].append(block)
    raise source.error(start, "this brace is never closed")


def _read_instruction(source: Source, found: re.Match[str], locations: tuple[Location, ...]) -> Instruction:
    return Instruction(
        found["opcode"],
        tuple(found["modifiers"].replace(".", " ").split()),
        read_operands(source, *found.span("operands"), is_call=found["opcode"] == "call"),
        Name(found["guard"], negated=bool(found["negated"])) if found["guard"] else None,
        source.line_at(found.start("instruction")),
        locations[0] if locations else None,
        found.span("instruction"),
        locations[1:],
    )
