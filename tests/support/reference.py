"""Losses and gradients the plain way: transformers, whole logits, and none of rlctl."""

import torch
import transformers

from tests.support.models import EOS, load_plain


def logprobs_and_entropy(model, sequences, temperature=1.0):
    """For (prompt, response) pairs: two [sequences, longest response] tensors, and their mask."""
    width = max(len(prompt) + len(response) for prompt, response in sequences)
    tokens = torch.tensor([(prompt + response + [EOS] * width)[:width] for prompt, response in sequences])
    attended = torch.tensor([[at < len(p) + len(r) for at in range(width)] for p, r in sequences])
    everything = torch.log_softmax(model(tokens, attention_mask=attended.long()).logits / temperature, -1)
    chosen, entropy = [], []
    for row, (prompt, response) in enumerate(sequences):
        predicting = everything[row, len(prompt) - 1 : len(prompt) + len(response) - 1]
        chosen.append(predicting[range(len(response)), response])
        entropy.append(-(predicting.exp() * predicting).sum(-1))

    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    return pad(chosen), pad(entropy), pad([torch.ones(len(response)) for _, response in sequences])


def aggregate(values, mask, aggregation, limit):
    sums = (values * mask).sum(1)
    return {
        "token_mean": sums.sum() / mask.sum(),
        "sequence_mean": (sums / mask.sum(1)).mean(),
        "sequence_sum": sums.mean(),
        "constant": sums.mean() / limit,
    }[aggregation]


def first_step(
    folder, sequences, rewards, group_size, aggregation="token_mean", temperature=1.0, entropy_coef=0.0
):
    """The loss and gradients of an on-policy GRPO step."""
    model, groups = load_plain(folder), torch.tensor(rewards).view(-1, group_size)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    logprobs, entropy, mask = logprobs_and_entropy(model, sequences, temperature)
    losses = -advantages.view(-1, 1) * (logprobs - logprobs.detach()).exp() - entropy_coef * entropy
    loss = aggregate(losses, mask, aggregation, limit=12)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def adapter_step(model, samples):
    """The gradients of a peft model's on-policy GRPO step with a KL term of 0.5, and the KL divergence."""
    logprobs, _, mask = logprobs_and_entropy(model, pairs_of(samples))
    with model.disable_adapter(), torch.no_grad():
        start, _, _ = logprobs_and_entropy(model, pairs_of(samples))
    kl = (start - logprobs).exp() - (start - logprobs) - 1
    losses = -torch.tensor([sample.advantage for sample in samples])[:, None] * logprobs + 0.5 * kl
    aggregate(losses, mask, "token_mean", 1).backward()
    parameters = model.base_model.model.named_parameters()
    trained = {name: tensor.grad for name, tensor in parameters if tensor.requires_grad}
    return trained, ((kl * mask).sum() / mask.sum()).item()


def distance(found, expected):
    """The relative error of a set of named tensors."""
    assert found.keys() == expected.keys()
    difference = torch.cat([(found[name] - expected[name]).flatten() for name in expected])
    return (difference.norm() / torch.cat([tensor.flatten() for tensor in expected.values()]).norm()).item()


# With these settings, Adam's first moment after one step is the gradient itself.
GRADIENT_IN_CHECKPOINT = {"betas": [0.0, 0.999], "max_grad_norm": 1e9}


def pairs_of(samples):
    return [[segment.tokens for segment in sample.segments] for sample in samples]


def distributions(model, pairs, temperature=1.0, width=None):
    """Log-probabilities over the vocabulary at each token of each response, all in one tensor."""
    logits = [
        model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1] for prompt, response in pairs
    ]
    return torch.log_softmax(torch.cat(logits)[:, :width] / temperature, 1)


def truncated(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Log-probabilities after transformers' logits processors, in the order in which `generate` has them."""
    processors = [transformers.TemperatureLogitsWarper(temperature)]
    processors += [transformers.TopKLogitsWarper(top_k)] if top_k > 0 else []
    processors += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    processors += [transformers.MinPLogitsWarper(min_p)] if min_p else []
    return transformers.LogitsProcessorList(processors)(None, logits).log_softmax(1)


def chosen(logprobs, pairs):
    return logprobs[range(len(logprobs)), [token for _, response in pairs for token in response]]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def with_weights(folder, weights):
    model = load_plain(folder)
    for name, parameter in model.named_parameters():
        parameter.data = weights[name].detach().clone()
    return model


def array(samples, name):
    return torch.cat(
        [torch.frombuffer(bytearray(sample.arrays[name]), dtype=torch.float32) for sample in samples]
    )
