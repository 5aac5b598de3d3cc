"""The syntax of CNTK's config files.

The grammar knows only statements and balanced brackets, so that blocks in another language pass through it.
A statement is read as an assignment when its block is opened, and a value is worked out when it is used.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.cntk.options import OptionBlock, OptionError, closest

if TYPE_CHECKING:
    from lark import Lark

MOST_CHARACTERS = 1 << 20  # In a file, and in all that `$Name$` adds to one value.
MOST_DEPTH = 64  # Of brackets, and of `$Name$` within `$Name$`.
MOST_SUBSTITUTIONS = 10_000  # In one value.

_GRAMMAR = r"""
start: _item*
group: OPEN_SQUARE _item* CLOSE_SQUARE | OPEN_CURLY _item* CLOSE_CURLY | OPEN_ROUND _item* CLOSE_ROUND
_item: WORD | STRING | EQUALS | COLON | END | group

OPEN_SQUARE: "["
CLOSE_SQUARE: "]"
OPEN_CURLY: "{"
CLOSE_CURLY: "}"
OPEN_ROUND: "("
CLOSE_ROUND: ")"
EQUALS: "="
COLON: ":"
END: /[\n;]/
STRING.2: /"[^"\n]*"|'[^'\n]*'/
WORD: /[^\s\[\]{}()"=:;]+/
COMMENT.3: /(?<!\S)#[^\n]*/

%ignore COMMENT
%ignore /[^\S\n]+/
"""
_VARIABLE = re.compile(r"\$([\w.-]+)\$")


class _Node(NamedTuple):
    kind: str  # The name of a terminal, or an opening bracket.
    start: int
    end: int
    line: int
    items: Sequence["_Node"] = ()
    depth: int = 0


class _Text(NamedTuple):
    """A file, or the value of one variable."""

    text: str
    file: str | None
    variables: frozenset[str]  # All that it refers to.

    def of(self, nodes: Sequence[_Node]) -> str:
        return self.text[nodes[0].start : nodes[-1].end] if nodes else ""


class _Nodes:
    """What Lark makes of each rule."""

    def start(self, children: list[Any]) -> list[_Node]:
        return [
            c if isinstance(c, _Node) else _Node(c.type, c.start_pos, c.end_pos, c.line) for c in children
        ]

    def group(self, children: list[Any]) -> _Node:
        first, *items, last = children
        nodes = self.start(items)
        depth = 1 + max((node.depth for node in nodes), default=0)
        if depth > MOST_DEPTH:
            raise OptionError(f"brackets are nested more than {MOST_DEPTH} deep", line=first.line)
        return _Node(str(first), first.start_pos, last.end_pos, first.line, nodes, depth)


@functools.cache
def _parser() -> "Lark":
    from lark import Lark

    return Lark(_GRAMMAR, parser="lalr", lexer="basic", transformer=_Nodes())


def _parse(text: str, file: str | None) -> tuple[_Text, list[_Node]]:
    from lark import Token, UnexpectedCharacters, UnexpectedToken

    if len(text) > MOST_CHARACTERS:
        raise OptionError(f"a config may have at most {MOST_CHARACTERS:,} characters", file=file)
    try:
        nodes: Any = _parser().parse(text)
    except UnexpectedCharacters as error:
        raise OptionError("a quotation mark is not closed on its line", file=file, line=error.line) from None
    except UnexpectedToken as error:
        stack = error.state.value_stack
        opened = [token for token in stack if isinstance(token, Token) and token.type.startswith("OPEN")]
        if error.token.type == "$END":
            problem, line = f"this {opened[-1].value!r} is never closed", opened[-1].line
        else:
            partner = f"the {opened[-1].value!r} of line {opened[-1].line}" if opened else "any open bracket"
            problem, line = f"{error.token.value!r} does not match {partner}", error.line
        raise OptionError(problem, file=file, line=line) from None
    except OptionError as error:
        error.file = file
        raise
    return _Text(text, file, frozenset(_VARIABLE.findall(text))), nodes


def _split(nodes: Sequence[_Node], kind: str) -> list[list[_Node]]:
    groups: list[list[_Node]] = [[]]
    for node in nodes:
        if node.kind == kind:
            groups.append([])
        else:
            groups[-1].append(node)
    return groups


def _statements(nodes: Sequence[_Node]) -> list[list[_Node]]:
    statements: list[list[_Node]] = []
    for statement in filter(None, _split(nodes, "END")):
        before = [node.kind for node in statements[-1][:3]] if statements else []
        awaits_value = before in (["WORD"], ["WORD", "EQUALS"])
        if awaits_value and statement[0].kind in "[{(":  # The bracket is on the line after its name.
            statements[-1] += statement
        else:
            statements.append(statement)
    return statements


class ParsedBlock(dict[str, Any]):
    """The assignments of a block, by the first spelling of their names."""

    def __init__(self, line: int | None = None) -> None:
        super().__init__()
        self.line = line
        self.strays: list[tuple[int, str]] = []  # Statements that are no assignments, with their lines.
        self.variables: frozenset[str] = frozenset()
        self._names: dict[str, str] = {}

    def assign(self, name: str, value: Any) -> None:
        """Set a name. The last assignment wins, but a `[ ]` block adds to an earlier block."""
        name = self._names.setdefault(name.lower(), name)
        earlier = self.get(name)
        if (
            isinstance(value, Expression)
            and isinstance(earlier, Expression)
            and value.is_("[")
            and earlier.is_("[{")
        ):
            value.earlier = earlier.earlier  # Only the last of them is ever used, so they share one list.
            value.earlier.append(earlier)
        self[name] = value

    def read(self, text: _Text, nodes: Sequence[_Node]) -> None:
        self.variables = self.variables or text.variables
        for statement in _statements(nodes):
            name, rest = statement[0], statement[1:]
            assigns = bool(rest) and rest[0].kind == "EQUALS"
            if name.kind == "WORD" and (assigns or (len(rest) == 1 and rest[0].kind in "[{(")):
                self.assign(text.of([name]), Expression(text, rest[assigns:], name.line))
            elif not _is_other_language(text, statement):
                self.strays.append((name.line, text.of(statement)))


def _is_other_language(text: _Text, statement: Sequence[_Node]) -> bool:
    """Tell whether a statement is a comment, an include or a function in the networks' language."""
    word, kinds = text.of(statement[:1]), [node.kind for node in statement[:3]]
    is_function = kinds in (["WORD", "(", "EQUALS"], ["WORD", "{", "EQUALS"])
    return is_function or word == "include" or word.startswith("//")


@dataclass
class _Expansion:
    """What working out one value has cost so far."""

    within: list["Expression"] = field(default_factory=list)
    substitutions: int = 0
    characters: int = 0


@dataclass(eq=False)
class Expression:
    """The right side of an assignment."""

    text: _Text
    nodes: Sequence[_Node]
    line: int | None
    earlier: list["Expression"] = field(default_factory=list)  # The blocks that this one adds to.

    def is_(self, brackets: str) -> bool:
        return len(self.nodes) == 1 and self.nodes[0].kind in brackets

    def is_block(self, scope: OptionBlock) -> bool:
        value = self
        for _ in range(MOST_DEPTH):
            match = _VARIABLE.fullmatch(value.text.of(value.nodes).strip('"'))
            entry = scope.find(match[1]) if match else None
            if entry is None or not isinstance(entry.value, Expression):
                break
            value, scope = entry.value, entry.owner
        return value.is_("[{")

    def resolve(self, scope: OptionBlock, spent: _Expansion | None = None) -> Any:
        """Return text, a `ParsedBlock`, or a list of those."""
        spent = spent or _Expansion()
        spent.within.append(self)
        result = self._array(self.nodes, scope, spent)
        spent.within.pop()
        return result

    def _error(self, problem: str) -> OptionError:
        return OptionError(problem, file=self.text.file, line=self.line)

    def _array(
        self, nodes: Sequence[_Node], scope: OptionBlock, spent: _Expansion, *, listed: bool = False
    ) -> Any:
        items = [self._item(item, scope, spent) for item in _split(nodes, "COLON")]
        plain = all(node.kind in ("WORD", "COLON", "EQUALS") for node in nodes)
        if not listed and (len(items) == 1 or (plain and all(isinstance(item, str) for item in items))):
            return items[0] if len(items) == 1 else ":".join(items)  # A path may have a colon too.
        return [inner for item in items for inner in (item if isinstance(item, list) else [item])]

    def _item(self, nodes: Sequence[_Node], scope: OptionBlock, spent: _Expansion) -> Any:
        kinds = [node.kind for node in nodes]
        if kinds == ["("]:
            inner = [node for node in nodes[0].items if node.kind != "END"]
            spent.within.append(self)  # Parentheses count as a level too.
            items = self._array(inner, scope, spent, listed=True) if inner else []
            spent.within.pop()
            return items
        if kinds in (["["], ["{"]):
            return self._block(nodes[0])
        if len(nodes) > 1 and (kinds[0] in ("[", "{") or nodes[0].line != nodes[-1].line):
            problem = f"expected a ':' or the end of the value before {self.text.of(nodes[1:2])!r:.40}"
            raise OptionError(problem, file=self.text.file, line=nodes[1].line)
        text = self.text.of(nodes)
        if "STRING" in kinds:
            text = text[1:-1] if len(nodes) == 1 else text.replace('"', "")
        if match := _VARIABLE.fullmatch(text):
            return self._variable(match[1], scope, spent)
        return _VARIABLE.sub(lambda match: self._as_text(match[1], scope, spent), text)

    def _block(self, node: _Node) -> ParsedBlock:
        bodies = [*((value.text, value.nodes[0]) for value in self.earlier), (self.text, node)]
        block = ParsedBlock(bodies[0][1].line)
        for text, body in bodies:
            block.read(text, body.items)
        return block

    def _variable(self, name: str, scope: OptionBlock, spent: _Expansion) -> Any:
        entry = scope.find(name)
        if entry is not None and entry.value is self and scope.parent is not None:
            entry = scope.parent.find(name) or entry  # As in `dir = $dir$/train`.
        if entry is None:
            like = closest(name, scope.visible())
            hint = f"Did you mean ${like}$?" if like else f"Define it, or pass {name}=... to from_config."
            raise self._error(f"${name}$ is not defined. {hint}")
        value = entry.value
        if any(value is outer for outer in spent.within):
            raise self._error(f"${name}$ is defined in terms of itself")
        spent.substitutions += 1
        if len(spent.within) > MOST_DEPTH or spent.substitutions > MOST_SUBSTITUTIONS:
            limits = f"{MOST_DEPTH} levels or {MOST_SUBSTITUTIONS:,} substitutions"
            raise self._error(f"${name}$ takes a value over the limit of {limits}")
        if isinstance(value, Expression):
            spent.characters += sum(len(each.text.of(each.nodes)) for each in (*value.earlier, value))
            value = value.resolve(entry.owner, spent)
        else:
            spent.characters += len(str(value))
        if spent.characters > MOST_CHARACTERS:
            raise self._error(f"${name}$ makes a value of more than {MOST_CHARACTERS:,} characters")
        return value

    def _as_text(self, name: str, scope: OptionBlock, spent: _Expansion) -> str:
        value = self._variable(name, scope, spent)
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, Mapping) for item in items):
            raise self._error(f"${name}$ is a block, so it cannot be part of a text")
        return ":".join(map(str, items))


def parse(
    text: str, file: str | None, variables: Mapping[str, Any], types: Mapping[str, Any] | None = None
) -> OptionBlock:
    """Return the top level of a config. `variables` are assigned after all that the text has."""
    top = ParsedBlock()
    top.read(*_parse(text, file))
    for name, value in variables.items():
        if isinstance(value, str) and value.lstrip()[:1] in ("[", "{", "(", '"'):
            value = Expression(*_parse(value.strip(), f"the variable {name}"), None)
        elif isinstance(value, str):  # Only `$Name$` has a meaning in it, so that any path will do.
            word = _Node("WORD", 0, len(value), 1)
            value = Expression(_Text(value, f"the variable {name}", frozenset()), [word], None)
        top.assign(name, value)
    return OptionBlock(top, "the top level", file=file, types=types)
