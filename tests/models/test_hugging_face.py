"""Hugging Face models, unmodified and with their own `.loss`, against the loop on the original module."""

import importlib

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from transformers import BatchEncoding, BatchFeature

import fgrad
from tests.truth import assert_close, assert_matches, function_loop, functional, run

VOCABULARY, PAD, IGNORED = 40, 0, -100
LENGTHS = (7, 4, 6, 2)
TOLERANCE = 1e-12

# Wide enough that attention is far from uniform.
SPREAD = {"initializer_range": 0.2}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}


def padded(lengths, side="right"):
    """Token ids, and the mask of those that are not padding."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return torch.randint(3, VOCABULARY, mask.shape).where(mask, PAD), mask.long()


def labels_of(ids, mask):
    return ids.where(mask.bool(), IGNORED)


def causal_batch(side="right"):
    ids, mask = padded(LENGTHS, side)
    return BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": labels_of(ids, mask)})


def gpt2():
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=4, n_positions=8, **TOKENS, **SPREAD)
    return transformers.GPT2LMHeadModel(config), causal_batch()


def bert():
    config = transformers.BertConfig(max_position_embeddings=8, **LAYERS, **TOKENS, **SPREAD)
    ids, mask = padded(LENGTHS)
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    batch = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": (positions > 2) * mask,
        "labels": labels_of(ids, mask * (positions % 2)),
    }
    return transformers.BertForMaskedLM(config), BatchEncoding(batch)


def llama():
    config = transformers.LlamaConfig(num_key_value_heads=2, **LAYERS, **TOKENS, **SPREAD)
    return transformers.LlamaForCausalLM(config), causal_batch()


def t5():
    config = transformers.T5Config(
        d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4, decoder_start_token_id=PAD, **TOKENS
    )
    ids, mask = padded(LENGTHS)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels_of(*padded((3, 5, 2, 5)))}
    return transformers.T5ForConditionalGeneration(config), BatchEncoding(batch)


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=5, **LAYERS, **SPREAD)
    batch = {"pixel_values": torch.randn(4, 3, 8, 8, dtype=torch.float64), "labels": torch.randperm(5)[:4]}
    return transformers.ViTForImageClassification(config), BatchFeature(batch)


def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        d_model=16,
        num_mel_bins=5,
        max_source_positions=6,
        max_target_positions=8,
        decoder_start_token_id=1,
        init_std=0.2,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **TOKENS,
    )
    mask = padded((12, 7, 9, 4))[1]
    batch = {
        "input_features": torch.randn(4, 5, 12, dtype=torch.float64) * mask[:, None],
        "attention_mask": mask,
        "labels": labels_of(*padded(LENGTHS)),
    }
    return transformers.WhisperForConditionalGeneration(config), BatchFeature(batch)


def mixtral(experts="eager", **options):
    """The default experts call a kernel that has no float64 version."""
    config = transformers.MixtralConfig(
        num_key_value_heads=2,
        num_local_experts=4,
        experts_implementation=experts,
        **LAYERS,
        **TOKENS,
        **SPREAD,
        **options,
    )
    return transformers.MixtralForCausalLM(config), causal_batch()


LORA_TARGETS = {
    gpt2: ["c_attn", "c_fc"],
    bert: ["query", "value", "word_embeddings"],
    llama: ["q_proj", "v_proj", "down_proj"],
    t5: ["q", "v"],
    vit: ["q_proj", "v_proj", "projection"],
    whisper: ["q_proj", "v_proj"],
    mixtral: ["q_proj", "v_proj"],
}
each_model = pytest.mark.parametrize("make", LORA_TARGETS)


class WideTorch:
    float = float32 = torch.float64

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.fixture
def no_float32(monkeypatch):
    """Turn the casts to float32 in losses, RMS norms and routers into casts to float64, on both sides."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    for name in ("llama", "t5", "mixtral"):
        module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        monkeypatch.setattr(module, "torch", WideTorch())


def own_loss(forward, batch):
    return forward(**batch).loss


def loop(model, batch, loss=own_loss):
    """By `.backward()`, which reentrant checkpoints need."""
    losses, rows = [], []
    for index in range(len(batch["labels"])):
        model.zero_grad()
        losses.append(loss(model, {name: tensor[index : index + 1] for name, tensor in batch.items()}))
        losses[-1].backward()
        rows.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    model.zero_grad()
    return torch.stack(losses).detach(), {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def assert_right(model, batch, tolerance=TOLERANCE, loss=own_loss, **options):
    each = run(*functional(model, loss), (batch,), **options)
    assert set(each.routes.values()) <= {"factored", "dense"}
    losses, dense = loop(model, batch, loss)
    assert all(gradient.any() for name, gradient in dense.items() if not name.endswith("bias"))
    assert_matches(each, losses, dense, tolerance)
    return each


def with_lora(model, targets):
    """B starts at zero, which would make the gradient of every A zero."""
    is_conv1d = isinstance(model, transformers.GPT2PreTrainedModel)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, fan_in_fan_out=is_conv1d))
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "lora_" in name:
                tensor.normal_(0, 0.1)
    return model


def with_checkpoints(model, reentrant):
    """Checkpoints act in train mode only. Dropout is switched off, so that the module can be the truth."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    for module in model.modules():
        for name in ("p", "dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model.train()


def count_saved_tensors(model, batch):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        own_loss(model, batch)
    return len(saved)


@each_model
def test_all_parameters(make, no_float32):
    model, batch = make()
    assert_right(model.double().eval(), batch)


@pytest.mark.parametrize("make", [gpt2, llama, t5, mixtral])
def test_with_their_casts_to_float32(make):
    """To a few float32 roundings. The test above shows that the casts alone set this limit."""
    model, batch = make()
    assert_right(model.double().eval(), batch, 4 * torch.finfo(torch.float32).eps)


@each_model
def test_lora(make, no_float32):
    model, batch = make()
    each = assert_right(with_lora(model, LORA_TARGETS[make]).double().eval(), batch)
    assert all("lora_" in name for name in each.routes)
    assert set(each.routes.values()) == {"factored"}


@pytest.mark.parametrize("reentrant", [False, True])
@each_model
def test_gradient_checkpointing(make, reentrant, no_float32):
    model, batch = make()
    if model.config.model_type == "whisper":  # an older one draws in train mode, even with no LayerDrop
        pytest.importorskip("transformers", "5.27")
    model = with_checkpoints(model.double(), reentrant)
    assert_right(model, batch)
    assert count_saved_tensors(model, batch) < count_saved_tensors(make()[0].double().eval(), batch) / 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing(reentrant, no_float32):
    model, batch = llama()
    assert_right(with_lora(with_checkpoints(model, reentrant), LORA_TARGETS[llama]).double(), batch)


@pytest.mark.parametrize("make", [gpt2, llama])
def test_left_padding(make, no_float32):
    assert_right(make()[0].double().eval(), causal_batch("left"))


@pytest.mark.parametrize("make", [gpt2, bert, llama])
def test_examples_with_and_without_padding_share_a_pass(make, no_float32):
    model, batch = make()
    assert "passes" not in repr(run(*functional(model.eval(), own_loss), (batch,)))


def test_chunks(no_float32):
    model, batch = gpt2()
    assert_right(model.double().eval(), batch, chunk_size=3)


@pytest.mark.parametrize("make", [gpt2, bert, t5])
def test_dropout_with_a_key_for_each_example(make, no_float32):
    model, batch = make()
    apply, params, frozen = fgrad.nn.make_functional(model.double().train())
    keys = fgrad.random.split(fgrad.random.key(0), len(LENGTHS))

    def loss(params, batch, key):
        return apply.using(key=key)(fgrad.merge(params, frozen), **batch).loss

    each = run(loss, params, (batch, keys))
    assert_matches(each, *function_loop(loss, params, (dict(batch), keys)), TOLERANCE)
    assert (each.loss - loop(model.eval(), batch)[0]).abs().min() > 1e-4


def test_mixtral_with_its_default_experts_in_float32():
    model, batch = mixtral(experts=None)
    assert_right(model.eval(), batch, 1e-5)


def test_mixtral_with_batched_experts(no_float32):
    model, batch = mixtral(experts="batched_mm")
    assert_right(model.double().eval(), batch)


def test_mixtral_with_its_load_balancing_loss(no_float32):
    model, batch = mixtral(output_router_logits=True, router_aux_loss_coef=0.5)
    assert_right(model.double().eval(), batch)


def test_the_batch_gradient_weighs_examples_by_their_tokens(no_float32):
    model, batch = gpt2()
    loss, params = functional(model.double().eval(), own_loss)
    tokens = torch.tensor(LENGTHS, dtype=torch.float64) - 1
    weighted = run(loss, params, (batch,)).sum(tokens / tokens.sum())
    own_loss(model, batch).backward()
    expected = {name: p.grad for name, p in model.named_parameters()}
    assert_close(weighted, expected, TOLERANCE)
    assert_close(fgrad.grad(loss)(params, batch), expected, TOLERANCE)


@pytest.mark.slow
def test_pretrained_distilgpt2(no_float32):
    """The positions and the first and last attention, since comparing takes many copies of each gradient."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["Each example has a gradient of its own.", "Short one.", "The loop is the truth, always."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    batch["labels"] = labels_of(batch["input_ids"], batch["attention_mask"])
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").double()
    body = model.requires_grad_(False).transformer
    for part in (body.wpe, body.h[0].attn, body.h[-1].attn, body.ln_f):
        part.requires_grad_()
    assert_right(model, batch, 1e-10)  # the truth's own norm loses digits over millions of entries


@pytest.mark.slow
def test_pretrained_timm_resnet18():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).double().eval()
    batch = {
        "images": torch.randn(3, 3, 96, 96, dtype=torch.float64),
        "labels": torch.tensor([1, 207, 980]),
    }
    assert_right(
        model, batch, loss=lambda forward, batch: F.cross_entropy(forward(batch["images"]), batch["labels"])
    )
