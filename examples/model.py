"""Hugging Face models, unchanged: `dispatch` on a classifier and a generator, `patch` on XLNet."""

import argparse

import torch
import transformers as hf

import autolayout

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="tiny random models, with no download")
parser.add_argument("--classifier", default="microsoft/resnet-50", help="or a ViT, for example")
options = parser.parse_args()

if options.small:
    autolayout.configure(effort="quick")
    classifier = hf.ResNetForImageClassification(hf.ResNetConfig(hidden_sizes=[32], depths=[1]))
    writer = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=1, n_head=2))
    xlnet = hf.XLNetModel(hf.XLNetConfig(d_model=32, n_layer=1, n_head=2, d_inner=64))
else:
    classifier = hf.AutoModelForImageClassification.from_pretrained(options.classifier)
    writer = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    xlnet = hf.XLNetModel(hf.XLNetConfig(d_model=768, n_layer=4, n_head=12, d_inner=3072))

torch.set_grad_enabled(False)
images, tokens = torch.randn(2, 3, 224, 224), torch.randint(1, 1000, (2, 32))

fast = autolayout.dispatch(classifier.eval())
print(autolayout.explain(fast, images), end="\n\n")
torch.testing.assert_close(fast(images).logits, classifier(images).logits, rtol=1e-3, atol=1e-3)

# A step with a KV cache must not run twice, so only its operators are tuned.
fast = autolayout.dispatch(writer.eval())
greedy = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
assert torch.equal(fast.generate(tokens, **greedy), writer.generate(tokens, **greedy))
print(autolayout.explain(fast, tokens), end="\n\n")

expected = xlnet.eval()(tokens).last_hidden_state
before = autolayout.stats()
with autolayout.patch():
    torch.testing.assert_close(xlnet(tokens).last_hidden_state, expected, rtol=1e-3, atol=1e-3)
after = autolayout.stats()
print(f"XLNet's einsums: {after.tuned - before.tuned} tuned, {after.loaded - before.loaded} loaded")
