"""RAG prompts of shuffled passages from a file in SQuAD's format, and SQuAD's F1 score of an answer."""

import random
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import msgspec

from kvloom.cli.tokenizing import Tokenizer
from kvloom.core.parsing import read_text_file

MAX_FILE_BYTES = 256 << 20
_CONTENT_PLACEHOLDER = "\x00"


class _SquadAnswer(msgspec.Struct):
    text: str


class _SquadQuestion(msgspec.Struct):
    question: str
    answers: list[_SquadAnswer] = []


class Paragraph(msgspec.Struct):
    """A passage, with the questions about it."""

    context: str
    qas: list[_SquadQuestion] = []


class _SquadArticle(msgspec.Struct):
    paragraphs: list[Paragraph]


class _SquadFile(msgspec.Struct):
    data: list[_SquadArticle]


@dataclass(frozen=True, slots=True)
class RagPrompt:
    """A chat prompt in parts. Each is tokenised alone, so that a passage has the same tokens wherever it stands."""

    preamble: list[int]  # what the chat template puts before the user's message
    passages: list[list[int]]
    question: list[int]  # with the rest of the chat template
    gold_answers: Sequence[str]

    @property
    def tokens(self) -> list[int]:
        """Return the token ids of the whole prompt."""
        return list(chain(self.preamble, *self.passages, self.question))


def read_paragraphs(path: Path) -> list[Paragraph]:
    """Return the paragraphs of a file that are not blank. At least one has a question with an answer."""
    try:
        articles = msgspec.json.decode(read_text_file(path, MAX_FILE_BYTES), type=_SquadFile).data
    except OSError as error:
        raise ValueError(f"cannot read {path} as SQuAD's JSON: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ValueError(f"cannot read {path} as SQuAD's JSON: {error}") from None
    paragraphs = [paragraph for article in articles for paragraph in article.paragraphs if paragraph.context.strip()]
    if not any(question.answers for paragraph in paragraphs for question in paragraph.qas):
        raise ValueError(f"{path} has no question with an answer")
    return paragraphs


def make_prompt(
    tokenizer: Tokenizer, passages: list[str], question: str, gold_answers: Sequence[str] = ()
) -> RagPrompt:
    """Return a chat prompt with the passages, in this order, and then the question."""
    if not tokenizer.chat_template:
        raise ValueError(f"{tokenizer.name_or_path} has no chat template; choose a chat model")

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    chat = [{"role": "user", "content": _CONTENT_PLACEHOLDER}]
    template = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    before_content, after_content = template.split(_CONTENT_PLACEHOLDER)
    return RagPrompt(
        preamble=encode(before_content),
        passages=[encode(f"{passage.strip()}\n\n") for passage in passages],
        question=encode(f"Answer briefly from the text above. {question}{after_content}"),
        gold_answers=gold_answers,
    )


def sample_prompts(
    tokenizer: Tokenizer, paragraphs: list[Paragraph], *, num_prompts: int, num_passages: int, seed: int
) -> list[RagPrompt]:
    """Return random prompts, each with the answer in one of its passages. Every other prompt has one more passage."""
    if len(paragraphs) <= num_passages:
        raise ValueError(
            f"prompts of {num_passages} or {num_passages + 1} passages need more than the file's {len(paragraphs)}"
        )
    rng = random.Random(seed)
    answerable = [(paragraph, question) for paragraph in paragraphs for question in paragraph.qas if question.answers]
    if num_prompts <= len(answerable):
        sampled = rng.sample(answerable, num_prompts)
    else:
        sampled = rng.choices(answerable, k=num_prompts)

    prompts = []
    for index, (gold_paragraph, question) in enumerate(sampled):
        others = [paragraph for paragraph in paragraphs if paragraph is not gold_paragraph]
        distractors = rng.sample(others, num_passages - 1 + index % 2)
        passages = [paragraph.context for paragraph in (gold_paragraph, *distractors)]
        rng.shuffle(passages)
        gold_answers = [answer.text for answer in question.answers]
        prompts.append(make_prompt(tokenizer, passages, question.question.strip(), gold_answers))
    return prompts


def f1_score(answer: str, gold_answers: Sequence[str]) -> float:
    """Return the F1 of the answer's words against those of the closest gold answer."""
    words = _count_words(answer)
    scores = []
    for gold_answer in gold_answers:
        gold_words = _count_words(gold_answer)
        num_shared = (words & gold_words).total()
        scores.append(2 * num_shared / max(words.total() + gold_words.total(), 1))
    return max(scores)


def _count_words(text: str) -> Counter[str]:
    """Count the words, ignoring case, punctuation and articles."""
    normalised = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", normalised).split())
