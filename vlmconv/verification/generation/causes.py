"""Finds why two answers diverge: llama.cpp gets the original's tokens, and then its embeddings too, or none."""

from dataclasses import replace

from vlmconv.core.tensor import Floats
from vlmconv.runtime.libmtmd.chat import Chat, Prompt
from vlmconv.verification.generation import prompts
from vlmconv.verification.generation.divergence import mean_kl
from vlmconv.verification.generation.original import Original, Reply
from vlmconv.verification.metrics import relative_error
from vlmconv.verification.results import AnswerCause

_WEIGHTS = (
    "Given the same input, the text model computes differently from the original. If that is a fine-tune, name its "
    "--text-lora, or a text model with it merged in; `vlmconv export` writes either."
)
_ATTENTION = (
    "The text models agree on text alone, but not on the same embeddings: llama.cpp probably gives those other "
    "positions, or another attention mask. Try a newer build with --llama-cpp."
)
#: Weights that make less than this share of a divergence on text alone are not its cause.
_NEGLIGIBLE = 0.01


def find_causes(
    chat: Chat, original: Original, reply: Reply, prompt: Prompt, logits: Floats, rows: Floats
) -> list[AnswerCause]:
    """The largest first. `logits` are llama.cpp's for `prompt` and the original's answer; `rows` are its embeddings."""
    causes, ours = [], prompts.flattened(prompt.parts)
    retold = replace(prompt, parts=prompts.with_tokens_of(reply.prompt, prompt.parts))
    if (theirs := prompts.flattened(retold.parts)) != ours:
        before, logits = logits, chat.logits(retold, reply.tokens)
        message = prompts.first_difference(ours, theirs, chat.spell, original.spell)
        causes.append(AnswerCause("prompt", mean_kl(logits, before), message))

    head, _, tail = prompts.split_at_embeddings(reply.prompt)
    text_only = chat.logits(Prompt([head + tail], rows[:0]), reply.tokens)
    of_weights = mean_kl(original.logits(head + tail, reply.tokens), text_only)
    if theirs == reply.prompt and rows.shape == prompt.rows.shape:
        exact = chat.logits(replace(retold, rows=rows), reply.tokens)
        of_embeddings, left = mean_kl(exact, logits), mean_kl(reply.logits, exact)
        message = f"The embeddings are off by a relative error of {relative_error(prompt.rows, rows):.2g}."
        if of_weights < _NEGLIGIBLE * left:
            causes.append(AnswerCause("attention", left, _ATTENTION))
        else:
            of_weights = left
    else:  # The original's embeddings have no place in this prompt.
        of_embeddings = max(0.0, mean_kl(reply.logits, logits) - of_weights)
        counts = f"{len(prompt.rows)} tokens, against {reply.prompt.count(prompts.EMBEDDING)} in transformers"
        message = f"llama.cpp tiles or pads this input differently: {counts}."
    causes += [AnswerCause("rows", of_embeddings, message), AnswerCause("weights", of_weights, _WEIGHTS)]
    return sorted(causes, key=lambda cause: -cause.mean_kl)
