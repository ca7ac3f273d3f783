"""Prompts of shuffled passages from a file in SQuAD's format, and its measure of an answer."""

import random
import re
import string
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kvloom.core.parsing import read_text_file

MAX_FILE_BYTES = 256 << 20
_SLOT = "\x00"


class _Answer(msgspec.Struct):
    text: str


class _Question(msgspec.Struct):
    question: str
    answers: list[_Answer] = []


class Paragraph(msgspec.Struct):
    context: str
    qas: list[_Question] = []


class _Article(msgspec.Struct):
    paragraphs: list[Paragraph]


class _File(msgspec.Struct):
    data: list[_Article]


@dataclass(frozen=True, slots=True)
class Case:
    """Each part is tokenised on its own, so a passage has the same tokens wherever it stands."""

    head: list[int]
    passages: list[list[int]]
    question: list[int]
    answers: list[str]

    @property
    def tokens(self) -> list[int]:
        return [token for part in (self.head, *self.passages, self.question) for token in part]


def read_paragraphs(path: Path) -> list[Paragraph]:
    try:
        articles = msgspec.json.decode(read_text_file(path, MAX_FILE_BYTES), type=_File).data
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ValueError(f"cannot read {path} as SQuAD's JSON: {getattr(error, 'strerror', error)}") from None
    paragraphs = [one for article in articles for one in article.paragraphs if one.context.strip()]
    if not any(question.answers for one in paragraphs for question in one.qas):
        raise ValueError(f"{path} has no question with an answer")
    return paragraphs


def make_case(tokenizer: Any, texts: list[str], question: str, answers: list[str]) -> Case:
    if not tokenizer.chat_template:
        raise ValueError(f"{tokenizer.name_or_path} has no chat template; choose a chat model")
    chat = [{"role": "user", "content": _SLOT}]
    head, end = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False).split(_SLOT)
    parts = [head, *(f"{text.strip()}\n\n" for text in texts), f"Answer briefly from the text above. {question}{end}"]
    first, *passages, last = (tokenizer.encode(part, add_special_tokens=False) for part in parts)
    return Case(first, passages, last, answers)


def make_cases(tokenizer: Any, paragraphs: list[Paragraph], count: int, passages: int, seed: int) -> list[Case]:
    """Each has one passage with the answer, among others; `passages` in all, or one more."""
    if len(paragraphs) <= passages:
        raise ValueError(
            f"prompts of {passages} or {passages + 1} passages need more than the file's {len(paragraphs)}"
        )
    dice, cases = random.Random(seed), []
    asked = [(one, question) for one in paragraphs for question in one.qas if question.answers]
    for number, (gold, question) in enumerate(
        dice.sample(asked, count) if count <= len(asked) else dice.choices(asked, k=count)
    ):
        chosen = [gold, *dice.sample([one for one in paragraphs if one is not gold], passages - 1 + number % 2)]
        dice.shuffle(chosen)
        answers = [answer.text for answer in question.answers]
        cases.append(make_case(tokenizer, [one.context for one in chosen], question.question.strip(), answers))
    return cases


def f1(said: str, answers: list[str]) -> float:
    """The best overlap of words, less case, punctuation and articles."""

    def words(text: str) -> Counter[str]:
        plain = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", plain).split())

    got = words(said)
    return max(2 * (got & words(one)).total() / max(got.total() + words(one).total(), 1) for one in answers)
