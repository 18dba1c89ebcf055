"""Verifies replies against a reference decoder, which uses transformers wherever it can."""

import json
import math
import re
from collections import Counter
from functools import cache

import jsonschema
import numpy as np
import torch
import transformers as hf
from pytest import approx
from tokenizers import Tokenizer

from support import oracle
from support.checkpoints import EOS_ID

LOGPROB_TOLERANCE = 2e-3


def make_random_prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(256, size=length).tolist()


def get_token_ids(reply):
    return [list(output.token_ids) for output in reply.outputs]


def verify_reply(model_directory, prompt, sampling, reply):
    """Check the tokens, finish reasons, text, logprobs and usage of `reply` against `sampling`."""
    reference = ReferenceDecoder(model_directory, prompt, sampling)
    assert [output.index for output in reply.outputs] == [*range(sampling.num_return_sequences)]
    if sampling.searches_beams and sampling.max_tokens:
        assert get_token_ids(reply) == reference.search_beams()
    for output in reply.outputs:
        reference.verify_tokens(output)
        reference.verify_text_and_finish_reason(output)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == sum(map(len, get_token_ids(reply)))
    if sampling.prompt_logprobs is None:
        assert reply.prompt_logprobs is None
    else:
        expected = oracle.compute_logprobs(model_directory, prompt)[:-1]
        _verify_logprobs(reply.prompt_logprobs, prompt[1:], expected, sampling.prompt_logprobs)


class ReferenceDecoder:
    """Applies the options in `sampling` to the logits that transformers computes for `prompt`."""

    def __init__(self, model_directory, prompt, sampling):
        self.prompt, self.sampling = list(prompt), sampling
        self.model = oracle.load_reference_model(model_directory)
        self.tokenizer = _load_tokenizer(model_directory)
        self.stop_token_ids = list(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            self.stop_token_ids.append(EOS_ID)
        self.has_grammar = bool(
            sampling.json_schema or sampling.json_object or sampling.regex or sampling.choice
        )
        self.logit_bias = Counter(dict(enumerate(sampling.embedding_bias)))
        self.logit_bias.update(sampling.logit_bias)
        variants = [prefix + word for word in sampling.bad_words for prefix in ("", " ")]
        self.bad_word_ids = [self.tokenizer.encode(variant).ids for variant in variants]

    def generate_greedy(self):
        """Generate `max_tokens` tokens, ignoring all stop conditions."""
        output = []
        for _ in range(self.sampling.max_tokens):
            logits = self._compute_logits(output)[-1]
            output.append(int(self._process_logits(output, logits).argmax()))
        return output

    def compute_sampling_logprobs(self, output, logits=None):
        """Return the distribution that the token after `output` is sampled from."""
        sampling = self.sampling
        if logits is None:
            logits = self._compute_logits(output)[-1]
        logits = self._process_logits(output, logits)
        top_p = sampling.top_p
        for token in output:
            decayed_top_p = max(top_p * sampling.top_p_decay, sampling.top_p_min)
            top_p = sampling.top_p if token == sampling.top_p_reset_ids else decayed_top_p
        warpers = [
            hf.TemperatureLogitsWarper(sampling.temperature),
            hf.TopKLogitsWarper(sampling.top_k or len(logits)),
            hf.TopPLogitsWarper(top_p),
            hf.MinPLogitsWarper(sampling.min_p),
        ]
        return hf.LogitsProcessorList(warpers)(None, logits[None])[0].log_softmax(-1)

    def search_beams(self):
        sampling = self.sampling
        if sampling.beam_width_array or sampling.beam_search_diversity_rate:
            return self._search_fixed_length_beams()
        sequences = self.model.generate(
            torch.tensor([self.prompt]),
            attention_mask=torch.ones(1, len(self.prompt), dtype=torch.long),
            do_sample=False,
            num_beams=sampling.beam_width,
            num_return_sequences=sampling.num_return_sequences,
            length_penalty=sampling.length_penalty,
            early_stopping=(False, True, "never")[sampling.early_stopping],
            max_new_tokens=sampling.max_tokens,
            eos_token_id=self.stop_token_ids or None,
            pad_token_id=0,
            logits_processor=self._build_logits_processors(),
        )
        outputs = sequences[:, len(self.prompt) :].tolist()
        return [self._truncate_after_stop_token(output) for output in outputs]

    def verify_tokens(self, output):
        sampling, tokens = self.sampling, list(output.token_ids)
        logits = self._compute_logits(tokens)[:-1]
        steps = [(tokens[:index], step_logits) for index, step_logits in enumerate(logits)]
        expected_logprobs = logits.log_softmax(-1)
        if self.has_grammar:
            self._verify_structured_output(output)
        elif sampling.searches_beams:
            pass
        elif sampling.temperature == 0:
            assert tokens == [int(self._process_logits(*step).argmax()) for step in steps]
        else:
            distributions = [self.compute_sampling_logprobs(*step) for step in steps]
            for distribution, token in zip(distributions, tokens, strict=True):
                assert distribution[token] > -math.inf
            if sampling.logprobs_mode == "processed":
                expected_logprobs = distributions
        if sampling.logprobs is None:
            assert (list(output.logprobs), output.cumulative_logprob) == ([], None)
        else:
            _verify_logprobs(output.logprobs, tokens, expected_logprobs, sampling.logprobs)
            total = sum(entry.logprob for entry in output.logprobs)
            assert output.cumulative_logprob == approx(total, abs=LOGPROB_TOLERANCE)

    def verify_text_and_finish_reason(self, output):
        sampling, tokens = self.sampling, list(output.token_ids)
        assert tokens == self._truncate_after_stop_token(tokens)
        has_stop_token = bool(tokens) and tokens[-1] in self.stop_token_ids
        text = self.tokenizer.decode(tokens[:-1] if has_stop_token else tokens)
        stop_offsets = [text.index(stop) for stop in sampling.stop if stop in text]
        assert not any(stop in self.tokenizer.decode(tokens[:-1]) for stop in sampling.stop)
        assert output.text == text[: min(stop_offsets, default=None)]
        if has_stop_token or stop_offsets:
            assert output.finish_reason == "stop"
        elif not self.has_grammar:
            assert (output.finish_reason, len(tokens)) == ("length", sampling.max_tokens)

    @torch.no_grad()
    def _compute_logits(self, output):
        """Return the logits that predict each token of `output`, and the token after it."""
        return self.model(torch.tensor([self.prompt + output])).logits[0, len(self.prompt) - 1 :]

    def _build_logits_processors(self):
        sampling, processors = self.sampling, hf.LogitsProcessorList()
        if self.logit_bias:
            bias = {(token,): float(value) for token, value in self.logit_bias.items()}
            processors.append(hf.SequenceBiasLogitsProcessor(bias))
        processors.append(hf.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
        if sampling.no_repeat_ngram_size:
            processors.append(hf.NoRepeatNGramLogitsProcessor(sampling.no_repeat_ngram_size))
        if self.bad_word_ids:
            processors.append(hf.NoBadWordsLogitsProcessor(self.bad_word_ids))
        if sampling.min_tokens:
            processors.append(
                hf.MinNewTokensLengthLogitsProcessor(
                    len(self.prompt), sampling.min_tokens, self.stop_token_ids
                )
            )
        return processors

    def _process_logits(self, output, logits):
        sampling, input_ids = self.sampling, torch.tensor([self.prompt + output])
        logits = self._build_logits_processors()(input_ids, logits[None].clone())[0]
        ignore_length = sampling.prompt_ignore_length
        penalized = output if ignore_length is None else self.prompt[ignore_length:] + output
        for token, count in Counter(penalized).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
        return logits

    def _search_fixed_length_beams(self):
        """Beam search with the options that transformers lacks. It supports no stop tokens."""
        sampling, beams = self.sampling, [(0.0, [])]
        assert not self.stop_token_ids
        widths = sampling.beam_width_array or [sampling.beam_width]
        for step in range(sampling.max_tokens):
            candidates = []
            for beam_index, (score, output) in enumerate(beams):
                logprobs = self._compute_logits(output)[-1].log_softmax(-1)
                diversity_bonus = beam_index * sampling.beam_search_diversity_rate
                for token, logprob in enumerate(self._process_logits(output, logprobs).tolist()):
                    new_score = score + logprob
                    candidates.append((-(new_score + diversity_bonus), new_score, output, token))
            width = widths[min(step, len(widths) - 1)]
            best_candidates = sorted(candidates)[:width]
            beams = [(score, [*output, token]) for _, score, output, token in best_candidates]
        best_beams = sorted(beams, reverse=True)[: sampling.num_return_sequences]
        return [output for _, output in best_beams]

    def _truncate_after_stop_token(self, tokens):
        for index, token in enumerate(tokens):
            if token in self.stop_token_ids:
                return tokens[: index + 1]
        return tokens

    def _verify_structured_output(self, output):
        sampling = self.sampling
        assert output.finish_reason == "stop"
        if sampling.regex:
            assert re.fullmatch(sampling.regex, output.text)
        elif sampling.choice:
            assert output.text in sampling.choice
        else:
            schema = json.loads(sampling.json_schema or '{"type": "object"}')
            jsonschema.validate(json.loads(output.text), schema)


@cache
def _load_tokenizer(model_directory):
    return Tokenizer.from_file(str(model_directory / "tokenizer.json"))


def _verify_logprobs(entries, tokens, expected_logprobs, num_top_logprobs):
    assert len(entries) == len(tokens)
    for entry, token, expected in zip(entries, tokens, expected_logprobs, strict=True):
        assert entry.logprob == approx(float(expected[token]), abs=LOGPROB_TOLERANCE)
        top_values = expected.topk(num_top_logprobs).values.tolist()
        expected_top = approx(
            [value for value in top_values if value > -math.inf], abs=LOGPROB_TOLERANCE
        )
        assert [value for _, value in entry.top] == expected_top
        assert [float(expected[top_token]) for top_token, _ in entry.top] == expected_top
