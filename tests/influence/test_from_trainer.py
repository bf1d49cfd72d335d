"""`from_trainer` gives the Trainer's own objective, and leaves the Trainer as it was."""

import pytest
import torch
import torch.nn.functional as F

import fgrad
from fgrad.influence import fit, from_trainer
from tests.influence import language
from tests.influence.language import products, trainer_for
from tests.truth import assert_close

transformers = pytest.importorskip("transformers")


def assert_scores(trainer, tolerance=1e-9):
    queries = trainer.eval_dataset
    found = fit(*from_trainer(trainer), method="dot").scores(queries)
    assert_close(found, products(trainer, queries), tolerance)


@pytest.mark.parametrize("task", ["causal", "lora", "classes", "seq2seq"])
def test_scores_are_those_of_the_loop(task, tmp_path):
    assert_scores(trainer_for(task, tmp_path))


@pytest.mark.parametrize("task", ["causal", "classes"])
def test_label_smoothing(task, tmp_path):
    assert_scores(trainer_for(task, tmp_path, label_smoothing_factor=0.2), 1e-6)  # theirs sums in float32


def test_compute_loss_func(tmp_path):
    def squared(outputs, labels, num_items_in_batch):
        each = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return each.square().sum() / num_items_in_batch

    assert_scores(trainer_for("causal", tmp_path, extras={"compute_loss_func": squared}))


class Penalized(transformers.Trainer):
    asks_for_the_mode = True

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.seen = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        loss = F.cross_entropy(model(**inputs).logits, labels)
        self.seen.append(loss)
        return loss + self.model.classifier.weight.square().sum() if model.training else loss

    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        self.log({"own": loss.item()})
        return loss


def test_a_subclass_has_its_own_loss_in_training_mode(tmp_path):
    trainer = trainer_for("classes", tmp_path, Penalized)
    fit(*from_trainer(trainer), method="dot")
    assert trainer.seen == trainer.state.log_history == []
    assert_scores(trainer)


def test_a_training_step_with_another_objective_is_refused(tmp_path):
    class Reversed(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            return super().training_step(model, inputs | {"labels": inputs["labels"].flip(1)}, *args)

    class Twice(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            model(**inputs).logits.square().mean().backward()
            return super().training_step(model, inputs, *args)

    for kind in (Reversed, Twice):
        with pytest.raises(ValueError, match="training_step does more"):
            from_trainer(trainer_for("causal", tmp_path, kind))


def test_a_finished_run_with_the_defaults(tmp_path):
    options = {"bf16": True, "gradient_checkpointing": True, "neftune_noise_alpha": 5, "max_steps": 1}
    is_recent = hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    options |= {"train_sampling_strategy": "group_by_length"} if is_recent else {"group_by_length": True}
    trainer = trainer_for("lora", tmp_path, **options)
    trainer.model.float()
    trainer.train()
    model, state = trainer.model, torch.get_rng_state()
    before = fgrad.tree.map(torch.clone, dict(model.state_dict()))
    loss, params, data = from_trainer(trainer)
    assert all("lora" in name for name in params)
    name = "base_model.model.transformer.wte.weight"
    assert loss.frozen[name].data_ptr() == model.get_parameter(name).data_ptr()
    queries = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in trainer.eval_dataset]
    assert fit(loss, params, data).top_k(queries, 5).indices.shape == (2, 5)
    found = fit(loss, params, data, method="dot").scores(queries)
    assert all(module.training for module in model.modules())
    assert torch.equal(state, torch.get_rng_state())
    assert_close(dict(model.state_dict()), before, 0)
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).double()
    assert_close(found, products(trainer, queries), 1e-4)


def test_random_masks_belong_to_their_examples(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(language.rows(6, 0)).remove_columns("labels")
    masking = transformers.DataCollatorForLanguageModeling(language.tokenizer(), mlm_probability=0.7)
    extras = {"model": language.bert("BertForMaskedLM"), "train_dataset": rows, "data_collator": masking}
    given = from_trainer(trainer_for("causal", tmp_path, extras=extras), "cls.predictions.transform")
    first, second = (fit(*given, method="dot", batch_size=size).scores(rows[:2]) for size in (2, 5))
    assert_close(first, second)
    assert (first.diagonal() > 0).all()


def test_a_measure_reads_the_outputs(tmp_path):
    trainer = trainer_for("classes", tmp_path)
    loss, params, data = from_trainer(trainer, "classifier.bias")
    fitted = fit(loss, params, data, method="dot")
    found = fitted.scores(trainer.eval_dataset[0], lambda p, x: loss.outputs(p, x).logits[:, 1].sum())
    slopes = [language.gradient(trainer, [row])[0]["classifier.bias"][1] for row in trainer.train_dataset]
    assert_close(found[0], torch.stack(slopes))


def test_what_is_no_finished_run_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer"):
        from_trainer(language.causal())
    with pytest.raises(ValueError, match="no train_dataset"):
        from_trainer(trainer_for("causal", tmp_path, extras={"train_dataset": None}))
    trainer = trainer_for("causal", tmp_path)
    trainer.model.requires_grad_(False)
    with pytest.raises(ValueError, match="trainable="):
        from_trainer(trainer)


def test_queries_may_lack_columns_that_the_collator_fills_in(tmp_path):
    trainer = trainer_for("causal", tmp_path)
    for row in trainer.train_dataset:
        row["attention_mask"] = [1] * len(row["labels"])
    assert_scores(trainer)


def on_texts(folder, side="right", labelled=False, kind=None):
    """With the collators of transformers, which make the mask, and the labels unless the rows have them."""
    tokenizer = language.tokenizer()
    tokenizer.padding_side = side
    names = ["input_ids", "labels"][: 1 + labelled]
    rows = [{name: row[name] for name in names} for row in language.rows(6, 0)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer) if labelled else collator
    extras = {"train_dataset": rows, "eval_dataset": rows[:3], "data_collator": collator}
    return trainer_for("causal", folder, kind, extras)


def test_padding_on_the_left_does_not_change_a_text(tmp_path):
    trainer = on_texts(tmp_path, "left")
    assert_scores(trainer)
    assert trainer.data_collator.tokenizer.padding_side == "left"
    loss, params, data = from_trainer(trainer)
    fitted, queries = fit(loss, params, data, method="dot"), trainer.eval_dataset
    top = fitted.top_k(queries, 2)
    assert_close(fitted.scores_by_token(queries, top, language.tokenizer()).scores, top.values)


def test_a_loss_that_reads_the_last_position_keeps_its_padding_on_the_left(tmp_path):
    class Last(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            return model(**inputs, position_ids=positions).logits[:, -1, 4].mean()

    *_, data = from_trainer(on_texts(tmp_path, "left", kind=Last))
    assert next(iter(data))["attention_mask"][:, -1].all()


def test_columns_of_a_query_are_not_replaced_in_silence(tmp_path):
    fitted, ids = fit(*from_trainer(on_texts(tmp_path)), method="dot"), [1, 2, 3, 4]
    same = {"input_ids": ids, "labels": ids, "attention_mask": [1] * 4}
    assert_close(fitted.scores([same]), fitted.scores({"input_ids": ids}))
    for name, own in {"labels": [-100, -100, 3, 4], "attention_mask": [0, 1, 1, 1]}.items():
        with pytest.raises(ValueError, match=f'its own "{name}"'):
            fitted.scores([same, same | {name: own}])
    with pytest.raises(TypeError, match="plain text"):
        fitted.scores(["the sky is blue"])


@pytest.mark.parametrize(("side", "labelled"), [("right", True), ("right", False), ("left", False)])
def test_the_queries_of_a_measure_get_no_padding_and_need_no_labels(side, labelled, tmp_path):
    loss, params, data = from_trainer(on_texts(tmp_path, side, labelled))
    fitted, texts = fit(loss, params, data, method="dot", batch_size=3), [[1, 2, 3], [5, 3]]

    def last(params, inputs):
        return loss.outputs(params, inputs).logits[:, -1, 4].sum()

    expected = torch.cat([fitted.scores({"input_ids": torch.tensor([ids])}, last) for ids in texts])
    assert_close(fitted.scores([{"input_ids": ids} for ids in texts], last), expected)
    assert_close(fitted.scores({"input_ids": texts}, last), expected)
    assert_close(fitted.scores({"input_ids": texts[0]}, last), expected[:1])
    assert_close(fitted.scores({"input_ids": texts}, last, reduction="mean"), expected.mean(0, True))
    found = fitted.scores_by_token({"input_ids": texts}, [0], language.tokenizer(), last, of="query")
    assert_close(found.scores - found.rest, expected[:, :1])
