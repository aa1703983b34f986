"""A shell script as words and operators.

shlex undoes the quoting. It does not say what was quoted, so what has a meaning only outside quotes is marked first.
"""

import re
import shlex

from llamad.problems import Invalid

# From Unicode's private range: a $ outside quotes, one inside double quotes, a leading ~ and the start of an operator.
BARE, QUOTED, TILDE, OPERATOR = "\ue000\ue001\ue002\ue003"
PARENTHESES = r"\((?:[^()\n]|\((?:[^()\n]|\([^()\n]{0,500}+\)){0,500}+\)){0,500}+\)"
_PIECE = re.compile(
    rf"""(?P<joined>(?:[ \t]\\[ \t]++\#.*|[ \t]?\\[ \t]*+)\n(?:[ \t]*+\#.*\n)*+)
    | (?P<heredoc>(?<!<)<<-?[ ]?(?P<q>['"]?)(?P<end>[A-Za-z_]\w*+)(?P=q)(?P<rest>.*)\n(?s:.*?)(?:^\t*+(?P=end)$|\Z))
    | (?P<kept>\\.|'[^']*+')
    | (?P<double>"(?:\${PARENTHESES}|\\(?s:.)|[^"\\])*+"?)
    | (?P<comment>(?:^|(?<=\s))\#.*)
    | (?P<dollar>\${PARENTHESES}|\$\{{[^}}]{{0,500}}+\}}|`[^`]*+`|\$)
    | (?P<tilde>(?:^|(?<=[\s=]))~(?=[/\s]))
    | (?P<redirect>(?:(?<=\s)\d|&)?(?:>>?|<)&?)
    | (?P<operator>&&|\|\||[;&|()\n])""",
    re.VERBOSE | re.MULTILINE,
)
_IN_DOUBLE_QUOTES = {"$": QUOTED, "\\$": "$", "\\`": "`", "\\\n": ""}


def _marked(piece: re.Match[str]) -> str:
    text = piece[0]
    if piece["joined"]:  # guides put comments between the lines, which a real shell would not take
        return "" if text[0] == "\\" else " "
    if piece["heredoc"]:
        return f"{piece['rest']} {OPERATOR}; "
    if piece["double"]:
        inner = re.sub(rf"(?<!\\)\${PARENTHESES}", lambda command: command[0].replace('"', ""), text)
        return re.sub(r"\\(?s:.)|\$", lambda part: _IN_DOUBLE_QUOTES.get(part[0], part[0]), inner)
    if piece["dollar"]:
        return shlex.quote(BARE + (f"({text[1:-1]})" if text[0] == "`" else text[1:]))
    if piece["redirect"] or piece["operator"]:
        return f" '{OPERATOR}{'>' if piece['redirect'] else text}' "
    return TILDE if piece["tilde"] else "" if piece["comment"] else text


def split(text: str) -> list[str]:
    # PowerShell's way to set a variable, its and cmd's ways to continue a line, and their paths.
    text = re.sub(r"(?m)^[ \t]*+\$env:(\w+) *= *", r"export \1=", re.sub(r" [`^]\n", " \\\\\n", text))
    text = re.sub(r"(?<![^\s=])([A-Za-z]:|\.)\\\w[^\s'\"]*", lambda path: shlex.quote(path[0]), text)
    try:
        return shlex.split(_PIECE.sub(_marked, f"{text}\n"))
    except ValueError as error:
        raise Invalid(f"the shell syntax is broken: {str(error).lower()}", "check its quotes") from None


def unmarked(text: str) -> str:
    return re.sub(f"[{BARE}{QUOTED}]", "$", text)
