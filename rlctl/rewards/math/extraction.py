"""Finds the final answer in a completion, without knowing the label.

math-verify's own search takes any number that it can find, which rewards a completion that lists many.
"""

import re
from typing import NamedTuple

from rlctl.rewards.math.units import NUMBER_WORDS, TEXT, leading_unit

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
# `####` is also a Markdown heading, so with words after it, it counts on the last line only.
_MARKER = re.compile(r"(?im)####(?=[^a-z\n]*$|.*\s*\Z)|<answer>|\banswer\b\**\s*(?:is\b:?|[:=])")
_FORMULA = re.compile(r"(?s)\$\$(.+?)\$\$|\$(?!\s)([^$\n]+?)(?<!\s)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_WORD = re.compile(
    r"((?<![\\\w])(?:[a-zA-Z]{2,}|[aAI](?= (?![=<>+*/-])))|['\N{RIGHT SINGLE QUOTATION MARK}]s\b)"
)
_TWO_LETTERS = re.compile(r"(?<=\d) ([a-z]{2})(?=[.,]?$|[.,] | [-+=])")
_SHORT_WORDS = re.findall(r"\w+", "as at be by do go in is it of on or so to up")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bSt\.)(?<!\bMrs\.)\s+")
_MAX_LIST_LENGTH = 2000
_MAX_CANDIDATES = 100
_NEARBY = 200  # characters on each side of a box that can qualify it

_HEDGE = r"(?:maybe|perhaps|possibly|probably|else|even|also|alternatively)"
_OR = rf"\bor\b(?:[\s,]+(?:{_HEDGE}|it(?:'s| is)|(?:it )?(?:could|might|may)(?: also)? be)\b)*"
_SPACING = r"[\s$]|\\[()\[\],; ]|\\q?quad\b"
_NAMING = r"\b[a-zA-Z](?:_\{?\d\}?)?\s*="
_BULLET = r"\n[ \t]*(?:[-*]|\d+[.)])(?= )"
_SEPARATOR = re.compile(rf"(?i){_BULLET}|{_SPACING}|[,;/]|\band\b|{_OR}|\b{_HEDGE}\b|{_NAMING}")
_ALTERNATIVE = re.compile(
    rf"(?i)\bor\b|\b{_HEDGE}\b(?<!also)(?<!even)|\botherwise\b|\b(?:could|might) also\b"
)
_PLAIN_VALUE = r"-?(?:\d+(?:[.,/]\d+)*(?:\\?%)?|\\[dt]?frac\{\d+\}\{\d+\})"
_OR_BEFORE = re.compile(rf"(?i)(?<![\w^_.])({_PLAIN_VALUE})(?:{_SPACING}|,)*{_OR}(?:{_SPACING}|{_NAMING})*$")
_OPERATOR_AT_END = re.compile(r"[\w)}] ?(?:[-+*/]|\\(?:cdot|times|div)) *$|\d x $")
_OR_AFTER = re.compile(
    rf"(?i)(?:{_SPACING}|[,(])*{_OR}(?:{_SPACING}|{_NAMING})*({_PLAIN_VALUE})(?! ?[a-z\d])"
)
_CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|mistake|error|miss(?:es|ed)|forg[eo]ts?|overlook(?:s|ed))\b"
)

_AFTERTHOUGHT = re.compile(r"[.?!\n]\s{0,9}(?:Or|(?<=\n)or|It (?:could|might|may) also be)\b")
_BREAK = re.compile(r"(?m)(\n\s*|(?<=[\d$]\.)(?<!^\d\.)(?<!^\d\d\.) (?=[a-zA-Z$]))")  # but not after a bullet
# A line or sentence that gives a value and nothing else, such as "- x = 2," or "The answer is 2".
_BARE_VALUE = re.compile(
    r"(?:(?:[-*]|\d+[.)]) )?(?P<lead>(?i:(?:the )?(?:final )?answer(?: is:?|:)|####) )?"
    r"(?:[ $]|\\[(\[])*(?:(?P<name>x(?=_)|[a-zA-Z](?!_))(?:_\{?\d\}?)? ?= ?)?"
    rf"(?P<value>{_PLAIN_VALUE})(?:[ $,;.]|\\[)\]])*(?:and|or)?"
)

_RETRACTION = r"\b(?:is|was|would be) (?:wrong|incorrect|false|not (?:the answer|right|correct))"
_OPEN_END = rf"\bor (?:{_HEDGE} )?(?:more|less|fewer|so|higher|lower|greater|above|below|{NUMBER_WORDS})\b"
_DENIAL = (
    r"(?:(?<!\bor )(?<!than )\bnot|n't|\bcannot|\bnever|\bnor|\bexcept|\banything but|\bother than)"
    r"(?: be| equal(?: to)?)?"
)
_DENIED_BOX = re.compile(rf"(?i)(?:{_DENIAL}|\\neq?|\bis (?:more|less|greater) than)(?:{_SPACING})*$")
_NAMED_OPTION = re.compile(rf"(?i)\b(?:statement|option|choice)(?:{_SPACING})*$")
_RETRACTED_BOX = re.compile(rf"(?i)(?:{_SPACING}|,)*(?:(?:which )?{_RETRACTION}|{_OPEN_END})")
_DOUBTED_MARKER = re.compile(
    r"(?i)(?:\bnot|n't) (?:think|believe|say|mean|know|sure|true|the case) (?:that |if |whether )?the \w* ?$"
)
_NEGATED = re.compile(rf"(?i)\bnot\b|n't\b|\bcannot be\b|{_RETRACTION}")
# Beside a number, these words make it a bound, or a part of some other number.
_QUALIFIED_BEFORE = re.compile(
    rf"(?i)(?:{_DENIAL}|\bthan(?: or equal to)?|\bat (?:least|most)|\bexceeds|"
    r"(?:^|\bis )\s*(?:over|under|above|below|up to|between)|"
    r"\b(?:root|half|square|cube|reciprocal|multiple) of|\b(?:twice|sin|cos|tan|log|ln)|"
    rf"\b(?:{NUMBER_WORDS}),? (?:or|to))\s*$"
)
# "She needs at least 12 boxes" answers a question for a minimum, and "x must be at least 12" is a bound.
_EXTREME = re.compile(
    r"(?i)\b(?:needs?|requires?|takes?|must|should|can|ha(?:s|ve) to)\b(?: \w+){0,3}"
    r"(?<! be) at (?:least|most)\s*$"
)
_QUALIFIED_AFTER = re.compile(
    r"(?i)\s*(?:squared|cubed|factorial|halves|thirds|fourths|fifths|tenths|and (?:a half|up|above)|"
    rf"at (?:least|most)\W*$|(?:to|plus|minus) (?:{NUMBER_WORDS}))\b|.*{_OPEN_END}"
)
_COMMENT = re.compile(
    r"(?i)(?:indeed |therefore |thus )?(?:correct|right|valid|verified|confirmed|reasonable|consistent|"
    r"helpful|useful|clear|accurate|plausible|rounded|expressed|(?:given )?in [a-z]+|"
    r"unique|unchanged|the same|an? (?:positive |whole )?(?:integer|number))\b"
)
_REASON = re.compile(r",?\s+\(?(?:because|since)\b")
_CONCLUSION = re.compile(
    r"(?i)\b(?:so|thus|therefore|hence|then|giving|gives|yields|means|we (?:get|find|obtain))\b"
)
_PREMISE = re.compile(
    r"(?i)\s*(?:so,? )?(?:when|if|since|because|for|at|with|given|"
    r"using|setting|substituting|plugging)\b[^,]*,\s"
)


class Answer(NamedTuple):
    candidates: list[str]
    """The answers that the completion gives: none, one, or the items of a list."""
    unit: str = ""
    """The unit in the words that follow the answer."""


def final_answer(response: str, finished: bool = True) -> Answer:
    """Extract the final answer: the last box, or else what follows `####` or "the answer is", or else the
    last sentence's only expression.

    Where a truncated completion happens to stop is no answer. Only a box or a whole marked sentence counts.
    """
    response = _AFTERTHOUGHT.sub(" or", response)
    if _BOX.search(response):
        return _boxed_answer(response)
    response = _FORMULA.sub(lambda formula: " ".join(formula.group().split()), response)
    response = re.sub(rf"(?i)({_OR}) (?:the )?(?:final )?answer ?(?:is\b|[:=])", r"\1", response)
    if not finished:
        ends = [end.start() for end in re.finditer(r"\n|(?<=[.!?])\s", response)]
        response = response[: max(ends, default=0)]
    response = _with_lists_joined(response)
    before, *marked = _MARKER.split(response)
    if not finished and not (marked and _statement(marked[-1])):
        return Answer([])
    if not marked:
        last = "".join(_sentences(response)[-1:])
        return _expression_in(last) if _is_mathematical(last) else Answer([response.strip().rstrip(".")])
    statements = [_statement(rest) for rest in marked]
    answers = [index for index, text in enumerate(statements) if text and not _is_comment(text)]
    index = answers[-1] if answers else len(marked) - 1
    if _DOUBTED_MARKER.search([before, *marked][index][-_NEARBY:]):
        return Answer([])
    if statements[index]:
        return _stated_answer(statements[index])
    return _expression_in("".join(_sentences(before)[-1:]))


def _with_lists_joined(response: str) -> str:
    """Join neighboring lines or sentences that each give a bare value for the same thing into one list."""
    parts = _BREAK.split(re.sub(r"\bor[ \t]*\n\s*", "or ", response))
    joined: list[str] = []
    run: list[re.Match[str]] = []
    for gap, text in zip(["", *parts[1::2]], parts[::2], strict=True):
        bare = _BARE_VALUE.fullmatch(text.strip())
        if bare and run and bare["name"] == run[0]["name"] and (run[0]["lead"] or not bare["lead"]):
            run = [*run[:_MAX_CANDIDATES], bare]
            name = f"{bare['name']} = " if bare["name"] else ""
            joined[-1] = (run[0]["lead"] or "") + " or ".join(name + item["value"] for item in run) + "."
        else:
            run = [bare] if bare else []
            joined += [gap, text]
    return "".join(joined)


def boxed_label(label: str) -> str:
    """Return what a worked solution boxes. Any other label is returned as it is."""
    return ", ".join(_last_boxes(label)[0]) if _BOX.search(label) else label


def _last_boxes(text: str) -> tuple[list[str], int, int]:
    """Return the contents of the last box and of the boxes listed with it, and their start and end."""
    contents: list[str] = []
    start = end = 0
    while box := _BOX.search(text, end):
        if not contents or not _continues_a_list(text[end : box.start()]):
            contents, start = [], box.start()
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace.group(), 0)
            if depth == 0:
                contents.append(text[box.end() : brace.start()].strip())
                end = brace.end()
                break
        else:
            return [], 0, 0  # cut off inside the box
    return list(dict.fromkeys(filter(None, contents))), start, end


def _only_separates(gap: str) -> bool:
    return not _SEPARATOR.sub("", gap)


def _continues_a_list(gap: str) -> bool:
    """Whether the text between two boxes offers the second beside the first, and not in its place."""
    gap = TEXT.sub(r" \1 ", gap)
    if _only_separates(gap) or re.fullmatch(rf"(?:{_SPACING}|\.)*", gap):
        return True
    if _CORRECTION.search(gap):
        return False
    sentences = _sentences(gap.lstrip("$\\)] ."))
    return len(sentences) == 1 and bool(_ALTERNATIVE.search(gap)) and not _CONCLUSION.search(gap)


def _boxed_answer(response: str) -> Answer:
    contents, start, end = _last_boxes(response)
    before = TEXT.sub(r" \1 ", response[max(0, start - _NEARBY) : start])
    after = TEXT.sub(r" \1 ", response[end : end + _NEARBY])
    # "Statement B is false" answers a question for the false statement.
    is_retracted = _RETRACTED_BOX.match(after) and not _NAMED_OPTION.search(before)
    if not contents or _DENIED_BOX.search(before) or is_retracted:
        return Answer([])
    if re.search(r"(?:^|[=$]|\\[(\[]|\bis) ?-$", before):  # a sign, and not a dash or a subtraction
        contents[0] = f"-({contents[0]})"
    earlier = _OR_BEFORE.search(before)
    if earlier and _OPERATOR_AT_END.search(before, 0, earlier.start()):  # "12 + 6, or" offers no 6
        earlier = None
    others = [match[1] for match in (earlier, _OR_AFTER.match(after)) if match]
    return Answer([*contents, *others], leading_unit(re.sub(r"^(?:[ $]|\\[),; ])+", "", after)))


def _sentences(text: str) -> list[str]:
    lines = (line.strip() for line in text.split("\n"))
    return [sentence.rstrip(".") for line in lines if line for sentence in _SENTENCE_END.split(line)]


def _statement(rest: str) -> str:
    """Return the first sentence after a marker, other than a lead-in such as "as follows:"."""
    if items := re.match(rf"\s*((?:{_BULLET}[^\n]*){{2,}})", rest[:_MAX_LIST_LENGTH]):
        return re.sub(_BULLET, ",", items[1]).lstrip(", ")
    sentences = (sentence for sentence in _sentences(rest.replace(",\n", ", ")) if re.search(r"\w", sentence))
    return next((text for text in sentences if _is_mathematical(text) or not text.endswith(":")), "")


def _is_comment(statement: str) -> bool:
    """Detect a comment, as in "the answer is correct", which leaves an earlier answer standing."""
    return bool(_COMMENT.match(statement)) and not _is_mathematical(statement)


def _stated_answer(statement: str) -> Answer:
    claim, *reasons = _REASON.split(statement, maxsplit=1)
    if any(_ALTERNATIVE.search(reason) or re.search(_RETRACTION, reason) for reason in reasons):
        claim = statement
    return _expression_in(claim) if _is_mathematical(claim) else Answer([claim])


def _is_mathematical(text: str) -> bool:
    return bool(re.search(r"\d|\\[a-z]", text) or _FORMULA.search(text))


class _Expression(NamedTuple):
    text: str
    before: str
    """The words since the last expression."""
    after: str


def _as_word_or_product(letters: re.Match[str]) -> str:
    """Join the variables of "2 ab" to their number, so that they are not dropped as a word."""
    return letters[0] if letters[1] in _SHORT_WORDS or leading_unit(letters[1]) else letters[1]


def _expressions(sentence: str) -> list[_Expression]:
    """Return each formula, and each stretch of mathematics between a sentence's words."""
    texts: list[str] = []
    gaps = [""]
    end = 0
    for formula in [*_FORMULA.finditer(sentence), None]:
        prose = sentence[end : formula.start() if formula else None]
        for piece in _WORD.split(TEXT.sub(r" \1 ", _TWO_LETTERS.sub(_as_word_or_product, prose))):
            if _is_mathematical(piece):
                texts.append(piece.strip(" ,;:$\"'").rstrip(" .!?-/(").lstrip(") ,"))
                gaps.append("")
            else:
                gaps[-1] += piece
        if formula:
            texts.append("".join(formula.groups("")).strip())
            gaps.append("")
            end = formula.end()
    return [_Expression(text, gaps[index], gaps[index + 1]) for index, text in enumerate(texts)]


def _expression_in(sentence: str) -> Answer:
    """Return a sentence's only expression or list. The steps before its last equation are left out."""
    if _NEGATED.search(sentence):
        return Answer([])
    premise = _PREMISE.match(sentence)
    if premise and "=" in sentence[premise.end() :] and not _ALTERNATIVE.search(sentence):
        sentence = sentence[premise.end() :]
    expressions = _expressions(sentence)
    equations = [index for index, expression in enumerate(expressions) if "=" in expression.text]
    first = equations[-1] if equations else 0
    while first and _is_offered_beside(expressions[first - 1], expressions[first]):
        first -= 1
    final = expressions[first:]
    if not final or any(map(_is_qualified, final)):
        return Answer([])
    results = (_without_working(expression.text) for expression in final)
    candidates = list(dict.fromkeys(filter(None, results)))
    unit = leading_unit(final[-1].after)
    if all(_only_separates(expression.before) for expression in final[1:]):
        return Answer(candidates, unit)
    values = {re.sub(rf"^{_NAMING}\s*", "", candidate) for candidate in candidates}
    return Answer(candidates[:1], unit) if len(values) == 1 else Answer([])


def _is_qualified(expression: _Expression) -> bool:
    """Whether the words around an expression make it a bound, or a part of some other number."""
    if _QUALIFIED_AFTER.match(expression.after):
        return True
    return bool(
        _QUALIFIED_BEFORE.search(expression.before)
        and "=" not in expression.text
        and not _EXTREME.search(expression.before)
    )


def _is_offered_beside(previous: _Expression, last: _Expression) -> bool:
    """Whether two neighbors are both candidates, as opposed to a step and its result."""
    if _CONCLUSION.search(last.before):
        return False
    both_are_named = all(re.match(_NAMING, expression.text) for expression in (previous, last))
    words = last.before
    if "=" not in previous.text and not re.match(_NAMING, last.text):
        words = re.sub(r", or\b", "", words)  # "twice as far, or 2 * 9 = 18 miles" offers no choice
    return bool(both_are_named or _ALTERNATIVE.search(words))


def _without_working(text: str) -> str:
    """Return a calculation's result. A list, an inequality and an equation in variables stay whole."""
    working, _, result = text.rpartition("=")
    last_item = re.split(r"[,;] ", working)[-1]
    has_variables = re.match(r"-?\d*[a-zA-Z](?! \$?\d)", last_item)
    is_inequality = re.search(r"\\[lgn]eq?\b|[<>]|!$|\\not\b", last_item)
    return text if has_variables or is_inequality else result.strip(" $")
