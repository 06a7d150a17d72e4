"""Separates a quantity's unit from its value, and gives each unit one name.

math-verify drops whatever looks like a unit from both sides, which makes `3t` equal to 3, and 5 hours equal
to 5 minutes.
"""

import re
import string
from typing import NamedTuple

# The spellings of each unit. A plural in -s is understood. Case counts only for a single letter.
_UNITS = (
    "mm millimeter millimetre; cm centimeter centimetre; dm decimeter decimetre; m meter metre; "
    "km kilometer kilometre; nm nanometer nanometre; in inch inches; ft foot feet; yd yard; mi mile; "
    "acre; ha hectare; mg milligram; g gm gram; kg kilo kilogram; t ton tonne; oz ounce; lb pound; "
    "ml milliliter millilitre; L l liter litre; gal gallon; qt quart; pt pint; cup; dozen; "
    "ms millisecond; s sec second; min minute; h hr hour; day; week; month; yr year; decade; am; pm; "
    "deg degree; rad radian; C celsius; F fahrenheit; K kelvin; % percent pct; "
    "dollar usd; cent; euro eur; rupee; yen; yuan; N newton; J joule; kj kilojoule; W watt; kw kilowatt; "
    "V volt; A amp ampere; ohm; hz hertz; pa pascal; mol mole; cal calorie; kcal"
)
_NAMES = {spelling: unit.split()[0] for unit in _UNITS.split(";") for spelling in unit.split()}
_NAMES |= {"mph": "mi / h", "kph": "km / h", "kmph": "km / h", "cc": "cm ^3", "per": "/", "/": "/"}
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}
_POWERS_AFTER = {"squared": "^2", "cubed": "^3", "^2": "^2", "^3": "^3"}
_CURRENCIES = ("dollar", "cent", "euro")
_LETTERS_AFTER_A_SPACE = "mgshL"  # outside \text, any other letter is more likely a variable
_PRODUCTS = ("am", "pa", "ha", "pt", "qt", "nm", "ms", "gm")  # and so are these, straight after a number

NUMBER_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)"
    "teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)
# After a number, these words change it or take it back. The last are Chinese for "or" and for powers of ten.
_NO_UNIT = re.compile(
    rf"(?i)\b(?:(?:{NUMBER_WORDS})(?!-[a-z]{{5}})|or|nor|not|least|most|plus|minus|wrong|incorrect|half|halves|"
    r"factorial|and (?:up|above|more)|sin|cos|tan|log|exp)\b|n't\b|^(?:squared|cubed|and)\b|"
    r"^(?:third|fourth|fifth|tenth|hundredth|thousandth|[mb]illionth)s?$|[\u6216\u767e\u5343\u4e07\u4ebf]"
)
TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
_DEGREE = re.compile(r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree")
_SPELLED_LIKE_A_UNIT = re.compile(r"(?:[^\W\d_]|%)(?:[^\W\d_]|[%\s./'-]|\^[23])*")
_MAX_UNIT_LENGTH = 60
_MAX_STARTS = 8  # the places, counted from the end, at which a unit may begin


class Quantity(NamedTuple):
    value: str
    unit: str
    """The unit's name, or "" if the answer gives none."""


def split_unit(latex: str) -> Quantity:
    """Split an answer into its value and its unit. A trailing variable stays in the value."""
    value, currency = re.subn(r"\\\$", "", latex)
    value, euros = re.subn("\N{EURO SIGN}", "", value)
    if in_a_base := re.fullmatch(r"(\d+)_\{?(\d+)\}?", value):
        return Quantity(in_a_base[1], f"base {in_a_base[2]}")
    if ordinal := re.fullmatch(r"(\d*(?:1(?=st)|2(?=nd)|3(?=rd)|\d(?=th)))[a-z]{2}", value):
        return Quantity(ordinal[1], "")
    starts = [match.start() for match in re.finditer(r"(?<=[\d})\]!])|(?<=[a-z])(?=\s*\\)|(?<=\\pi)", value)]
    for start in starts[-_MAX_STARTS:]:
        head, tail = value[:start], value[start:]
        is_whole = head.count("{") == head.count("}") and _has_a_value(head)
        if is_whole and (unit := _unit(tail, after_a_number=bool(re.fullmatch(r".*(?<![_^])\d", head)))):
            return Quantity(head, unit)
    return Quantity(value.strip(), "dollar" if currency else "euro" if euros else "")


def leading_unit(prose: str) -> str:
    """Return the known unit with which the words after an answer begin, if there is one."""
    words = []
    for word in _words(_plain(prose[:_MAX_UNIT_LENGTH].partition("\n")[0])):
        if not (_known(word) or word.lower() in _POWERS or word in _POWERS_AFTER) or word in ("in", "A"):
            break
        words.append(word)
    while words and not (words[-1] in _POWERS_AFTER or _known(words[-1]) not in (None, "/")):
        words.pop()
    return _name(words) if words and _known(words[0]) != "/" else ""


def units_agree(first: str, second: str) -> bool:
    """Compare two units. Either may be left out, as may the scale of a temperature."""
    return not first or not second or first == second or {first, second} in ({"deg", "C"}, {"deg", "F"})


def is_a_word(letters: str) -> bool:
    """Tell a word from a product of variables, such as `xy`, `abc` or `mnp`."""
    lower = letters.lower()
    return len(lower) > 2 and bool(re.search("[aeiouy]", lower)) and lower not in string.ascii_lowercase


def _has_a_value(latex: str) -> bool:
    without_words = TEXT.sub(lambda text: re.sub(r"\D", "", text[1]), latex)
    return bool(re.search(r"\w", without_words))


def _unit(tail: str, *, after_a_number: bool) -> str:
    """Return the name of the unit that all of `tail` spells, or "" if it is no unit."""
    plain = _plain(tail).strip()
    is_marked = re.match(r"\s*[\\^%]", tail)  # as text, or as a sign such as % or degrees
    if is_marked:
        plain = re.sub(r"^\((.*)\)$", r"\1", plain).replace(r"\cdot", " ")
    if not _SPELLED_LIKE_A_UNIT.fullmatch(plain) or _NO_UNIT.search(plain) or r"\mathbf" in tail:
        return ""
    words = _words(plain)
    if is_marked:
        is_symbol = _known(words[0]) and not re.search(r"\S\{t\}", tail)
        is_unit = is_symbol or not re.fullmatch(r"[A-Za-z]|[a-z]{2}(?<!th)", plain)
    elif len(plain) == 1:
        is_unit = after_a_number and tail[0] == " " and plain in _LETTERS_AFTER_A_SPACE
    elif tail[0] == " " and is_a_word(words[0]):
        is_unit = all(len(word) > 1 or word == "a" or _known(word) for word in words)
    else:
        is_unit = all(_known(word) or word in _POWERS or word in _POWERS_AFTER for word in words)
        is_unit = is_unit and (len(words[0]) > 1 or (tail[0] == " " and words[0] in _LETTERS_AFTER_A_SPACE))
        is_unit = is_unit and (tail[0] == " " or plain.lower() not in _PRODUCTS)
    return (leading_unit(plain) or _name(words)) if is_unit else ""


def _plain(latex: str) -> str:
    text = TEXT.sub(r" \1 ", _DEGREE.sub(" deg ", latex)).replace(r"\%", "%")
    text = re.sub(r"(?i)\b([ap])\.m\b\.?", r"\1m", text)
    return re.sub(r"\^\{([23])\}", r"^\1", text)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\^[23]|[^\s-]", re.sub(r"(?i)\b(sq|cu)\.|\.\s*$", r"\1 ", text))


def _known(word: str) -> str | None:
    if len(word) == 1:
        return _NAMES.get(word)
    lower = word.lower()
    return _NAMES.get(lower) or (_NAMES.get(lower.removesuffix("s")) if len(lower) > 2 else None)


def _name(words: list[str]) -> str:
    """Normalize a unit: square feet, sq ft and ft^2 get one name. A price keeps only its currency."""
    names: list[str] = []
    power = ""
    for word in words:
        if word.lower() in _POWERS and len(words) > 1:
            power = _POWERS[word.lower()]
            continue
        name = _POWERS_AFTER.get(word) or _known(word) or re.sub(r"(?:ie|e)?s$|[ey]$", "", word.lower())
        names += [name, power] if power else [name]
        power = ""
    if names[:2] in (["deg", "C"], ["deg", "F"]):
        return names[1]
    return names[0] if names and names[0] in _CURRENCIES else " ".join(names)
