"""What the faked model computes. A digest stands for a token and all before it, and decides the next token."""

import itertools
import zlib

VOCABULARY = range(100, 1000)
NO_DRAFT = -1  # as in vLLM


def extend_digest(digest, item):
    """Return the digest of a context with one more item, which is a token or an image's identifier."""
    return zlib.crc32(repr(item).encode(), digest)


def digests_of(items, digest=0):
    """Return the digest at each position, for items that follow a context with `digest`."""
    return list(itertools.accumulate(items, extend_digest, initial=digest))[1:]


def with_images(tokens, mm_features):
    """Return the tokens, with an image's identifier in place of each of its placeholders."""
    items = list(tokens)
    for feature in mm_features:
        place = feature.mm_position
        items[place.offset : place.offset + place.length] = [feature.identifier] * place.length
    return items


def next_token(digest):
    return VOCABULARY[digest % len(VOCABULARY)]


def continuation(items, count):
    """Return the tokens that the model generates after a prompt."""
    digest = digests_of(items)[-1]
    tokens = []
    for _ in range(count):
        tokens.append(next_token(digest))
        digest = extend_digest(digest, tokens[-1])
    return tokens


def propose_drafts(digest, count):
    """Return a guess at the next tokens. About one in three is wrong."""
    drafts = []
    for _ in range(count):
        is_wrong = (digest >> 16) % 3 == 0
        drafts.append(next_token(digest + is_wrong))
        digest = extend_digest(digest, drafts[-1])
    return drafts


def make_prompt(length, seed=0):
    """Return random tokens. Prompts of one seed are prefixes of each other."""
    return [next_token(digest) for digest in digests_of(range(length), seed)]
