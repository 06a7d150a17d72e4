"""Finds the option that a completion chooses, without looking at which option is right.

Each mention of an option is first replaced by one character that stands for the option. So an option's own
words and full stops, as in "None of the above" or "St. Louis", play no part in the rules for sentences.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from rlctl.rewards import final_answer

_FIRST_MENTION = 0xE000  # a private-use character
_MENTION = r"[\ue000-\ue01f]"
_MARKER = "\ue020"
_TAIL = 200  # a search for a pattern at the end of a whole text would take quadratic time
_LATEX = re.compile(r"\\(?:text\w*|math(?:rm|bf|sf|it)|operatorname)\s*\{([^{}]*)\}")
_MARKUP = re.compile(r"\*\*|[$`\"\ue000-\ue020]|\\[()\[\]]")
_ANNOUNCEMENT = r"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice)) ?(?:is\b:?|[:=]))"
_SAYS_ANSWER = re.compile(rf"####(?= *\W?\w\W*$)|{_ANNOUNCEMENT}")
_HEDGE = r"(?:or|and/or|maybe|perhaps|possibly|alternatively|otherwise|(?:it )?(?:could|might|may) also be)\b"
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\s*\n\s*")
_GOES_ON = re.compile(rf"(?i)\W*(?:but )?{_HEDGE}")
_BARE = re.compile(rf"[^\w\ue000-\ue01f]*{_MENTION}\W*")  # `\W` matches further mentions
_REASON = re.compile(r"(?i)\b(?:because|since|as|which|whereas|while|not|rather than|instead of)\b|n't\b")
_DENIED = r"(?:is|was)(?: wrong| incorrect|(?: not|n't) (?:it|right|correct|the (?:\w+ )?(?:answer|option)))"
_RETRACTION = re.compile(rf"(?i){_MENTION}\W*(?:{_DENIED}|can(?:not|'t) be)\b")
# "A" and "I" are also words, unless they stand before what follows a letter.
_NOT_A_WORD = (
    rf"(?! (?!(?:{_HEDGE}|and|is|because|since|as|which)\b)[a-z])(?!['\N{{RIGHT SINGLE QUOTATION MARK}}]\w)"
)
# An option's text is no mention inside a longer word, number or formula.
_BEFORE, _AFTER = r"(?<![\w{^+-])(?<!\d[.,/])", r"(?![\w^+]|[.,/]\d|\\[a-z])"


class Options(NamedTuple):
    labels: list[str]
    """What the prompt calls the options: letters or numbers. Empty if it shows only their texts."""
    texts: list[str]
    """Empty strings if only the labels are known."""
    right: int
    first_number: int = 1
    """The number that stands for the first option, if the prompt does not number them."""


def chosen_option(completion: str, options: Options, *, finished: bool = True) -> int | None:
    """Return the index of the chosen option, or None if the completion chooses none, or several.

    The sentence in which a truncated completion happens to stop is no answer.
    """
    text = completion
    for find in (final_answer.tagged, final_answer.boxed):
        text = _with_choice_tags(text, find(text))
    statements = _statements(_with_mentions(_plain(text), options))
    boxes = [statement for statement in statements if "<choice>" in statement]
    stated = [statement for statement in statements if re.search(_MENTION, statement.partition(_MARKER)[2])]
    if boxes:
        return _only_option(_around_boxes(boxes[-1]))
    if stated:
        before, _, claim = stated[-1].partition(_MARKER)
        return None if re.search(r"(?i)(?:\bnot|n't) (?:\w+ ){0,3}$", before) else _only_option(claim)
    if not statements:
        return None
    if _BARE.fullmatch(statements[0]) or re.match(rf"\W?{_MENTION}\W* (?:because|since)\b", statements[0]):
        return _only_option(statements[0])
    return _only_option(statements[-1]) if finished else None


def _with_choice_tags(text: str, answers: Iterable[final_answer.Marked]) -> str:
    pieces, end = [], 0
    for marked in answers:
        pieces += [text[end : marked.start], f"<choice>{marked.text.strip()}</choice>"]
        end = marked.end
    return "".join([*pieces, text[end:]])


def _plain(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", _LATEX.sub(r"\1", text))).strip()


def _with_mentions(text: str, options: Options) -> str:
    """Replace the mentions of options, and the words that announce an answer.

    An announcement or a tag mentions no option, even if an option is a word such as "is".
    """
    patterns = _patterns(options)
    pattern = "|".join([_ANNOUNCEMENT, "</?choice>", *(f"({pattern})" for pattern, _ in patterns)])

    def replacement(match: re.Match[str]) -> str:
        return chr(_FIRST_MENTION + patterns[match.lastindex - 1][1]) if match.lastindex else match[0]

    text = re.sub(pattern, replacement, text)
    return re.sub(rf"{_MARKER}\s*", _MARKER, _SAYS_ANSWER.sub(_MARKER, text))


def _patterns(options: Options) -> list[tuple[str, int]]:
    """Return each way to mention an option, with the option's index. Earlier patterns take precedence."""
    texts = [_plain(text).removesuffix(".") for text in options.texts]
    escaped = [re.escape(text).replace("\\\n", r"\s+") for text in texts]
    labeled = list(enumerate(options.labels))
    both = [(rf"{_BEFORE}\(?(?i:{label}[).:] ?{escaped[i]}){_AFTER}", i) for i, label in labeled if texts[i]]
    by_length = sorted((i for i in range(len(texts)) if texts[i]), key=lambda i: -len(texts[i]))
    by_text = [
        (rf"{_BEFORE}(?{'' if _differ_in_case(texts, i) else 'i'}:{escaped[i]}){_AFTER}", i)
        for i in by_length
        if texts[i].upper() not in options.labels
    ]
    by_label = [(_label_pattern(label), i) for i, label in labeled]
    has_numbers = any(re.match(r"-?\.?\d", text) for text in (*texts, *options.labels))
    numbers = [] if has_numbers else range(len(texts))  # a number would be a result, and no index
    by_number = [(rf"(?i:\b(?:option|choice)) {i + 1}{_AFTER}", i) for i in numbers]
    by_number += [(_alone(str(i + options.first_number)), i) for i in numbers]
    return [*both, *by_text, *by_label, *by_number]


def _differ_in_case(texts: list[str], index: int) -> bool:
    return any(text != texts[index] and text.casefold() == texts[index].casefold() for text in texts)


def _label_pattern(label: str) -> str:
    if label.isdigit():
        return rf"{_BEFORE}{label}{_AFTER}"
    capital = rf"(?<![\w'-]){label}(?!\w|-\w|\.\w){_NOT_A_WORD if label in 'AI' else ''}"
    return rf"{capital}|\({label.lower()}\)|{_alone(label.lower())}"


def _alone(name: str) -> str:
    """Match a small letter or a number, which names an option only where an answer is expected."""
    leads = (
        r"(?<![^\n])(?!\d+[.)] \w)",
        r"(?<=[>(/:])",
        r"(?<=[:,] )",
        r"(?<= is )",
        r"(?<= or )",
        r"(?<= and )",
        r"(?<=ption )",
    )
    return rf"(?:{'|'.join(leads)})(?<!\d/){name}{_AFTER}(?=\s*(?:[^\w\s]|$|\n)| (?:{_HEDGE}|and\b))"


def _statements(text: str) -> list[str]:
    """Split the text into sentences. A further guess or a further option belongs to the sentence before."""
    statements: list[list[str]] = []
    for sentence in filter(None, _SENTENCE_END.split(text)):
        last = statements[-1][-1] if statements else ""
        is_listed = _BARE.fullmatch(sentence.replace("<choice>", "").replace("</choice>", "")) and re.search(
            rf"{_MENTION}(?:\W|choice>)*$", last[-_TAIL:]
        )
        if last and (is_listed or _GOES_ON.match(sentence) or re.search(r"(?:\bor|\band|,)$", last)):
            statements[-1].append(sentence)
        else:
            statements.append([sentence])
    return [" ".join(sentences) for sentences in statements]


def _around_boxes(statement: str) -> str:
    """Return a statement's boxed answers, with the options that it offers beside them."""
    before, _, rest = statement.partition("<choice>")
    if re.search(r"(?i)(?:\bnot|n't)(?: be)? ?$", before):
        return ""
    offered = re.search(rf"(?i){_MENTION}\W*(?:{_HEDGE}\W*)+$", before[-_TAIL:])
    boxes = re.findall(r"<choice>(.*?)(?:</choice>|$)", f"<choice>{rest}")
    after = rest.rpartition("</choice>")[2]
    others = re.match(rf"(?i)(?:[^\w\ue000-\ue01f]*(?:{_HEDGE}|and\b))*\W*?{_MENTION}", after)
    return " ".join([offered[0] if offered else "", *boxes, others[0] if others else ""])


def _only_option(claim: str) -> int | None:
    """Return the one option that a claim names before its reasons, unless the reasons offer another."""
    stated, *reasons = _REASON.split(claim, maxsplit=1)
    offered = re.findall(rf"(?i)\b{_HEDGE}\W*?({_MENTION})", "".join(reasons))
    mentions = re.findall(_MENTION, stated)
    if not mentions or len({*mentions, *offered}) > 1 or _RETRACTION.match(claim, claim.index(mentions[0])):
        return None
    return ord(mentions[0]) - _FIRST_MENTION
