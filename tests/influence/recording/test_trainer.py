"""`record_trainer` against Trainers that really lack an example's labels."""

import pytest
import torch
import torch.nn.functional as F

import fgrad
from tests.influence.recording.loops import assert_same_model
from tests.influence.recording.trainers import TEXTS, collate, gpt, rows, trainer_of

transformers = pytest.importorskip("transformers")
QUERIES = rows(3, 1)


def trained(trainer, **options):
    trainer.train(**options)
    return trainer.model


def recorded(trainer, path=None, **options):
    run = fgrad.influence.record_trainer(trainer, path, **options)
    trainer.train()
    return run


def assert_same_function(first, second, tolerance=1e-4):
    """Adam turns the rounding noise of a gradient that is zero, as of the keys' bias, into steps."""
    ids = collate(QUERIES)["input_ids"]
    logits = (model.eval()(input_ids=ids).logits.float() for model in (first, second))
    torch.testing.assert_close(*logits, rtol=0, atol=tolerance)


def assert_is_slope(run, tolerance=0.03):
    direction = torch.randn(TEXTS, generator=torch.Generator().manual_seed(0))
    up, down = (run.measurements(QUERIES, model=run.rerun(weights=1 + s * direction)) for s in (0.01, -0.01))
    predicted = run.scores(QUERIES) @ direction
    assert (predicted - (down - up) / 0.02).norm() < tolerance * predicted.norm()


def own_loss(outputs, labels, num_items_in_batch):
    total = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
    return total / num_items_in_batch


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(gpt(), config)


SETUPS = {
    "default": {},
    "accumulation and evaluation": {
        "gradient_accumulation_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 1,
    },
    "label smoothing": {"label_smoothing_factor": 0.1, "warmup_steps": 2, "weight_decay": 0.1},
    "own loss": {"extras": {"compute_loss_func": own_loss}, "optim": "sgd", "learning_rate": 0.1},
    "one row": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_train_epochs": 1},
    "checkpoints and noise": {"gradient_checkpointing": True, "neftune_noise_alpha": 1.0},
    "lora": {"model": lora},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n > 1)) for n, name in enumerate(SETUPS)]
)
def test_a_trainer_is_unchanged_and_explained(name, tmp_path):
    def make(**options):
        setup = SETUPS[name]
        # Differences in float32 cannot resolve the spike of a smaller epsilon.
        return trainer_of(
            tmp_path, adam_epsilon=0.01, **setup | {"model": setup.get("model", gpt)()}, **options
        )

    run = recorded(trainer := make(), smoothing=0)
    assert_same_model(trainer.model, trained(make()))
    assert_same_model(run.rerun(), trainer.model)
    assert_same_function(run.rerun(without=[3, 7]), trained(make(without=[3, 7])))
    assert_is_slope(run)
    assert "interact" not in repr(run)


@pytest.mark.slow
def test_mixed_precision_opens_again(tmp_path):
    scores = recorded(trainer := trainer_of(tmp_path, bf16=True), tmp_path / "run").scores(QUERIES)
    again = fgrad.influence.record_trainer(trainer_of(tmp_path, bf16=True), tmp_path / "run")
    assert_same_model(again.rerun(), trainer.model)
    transformers.trainer.AcceleratorState._reset_state(True)
    full = recorded(trainer_of(tmp_path)).scores(QUERIES)
    assert torch.corrcoef(torch.stack([scores.flatten(), full.flatten()]))[0, 1] > 0.95


def test_adafactor_is_rerun(tmp_path):
    """Its derivative is tested in float64, in `test_record`. In float32, differences of it are noise."""
    options = {"optim": "adafactor", "warmup_steps": 3}
    run = recorded(trainer := trainer_of(tmp_path, **options))
    assert_same_model(run.rerun(), trainer.model)
    assert_same_function(run.rerun(without=[3, 7]), trained(trainer_of(tmp_path, without=[3, 7], **options)))


def test_a_query_whose_labels_the_collator_would_replace_is_refused(tmp_path):
    def from_tokens(rows):
        return collate([row | {"labels": row["input_ids"]} for row in rows])

    run = recorded(trainer_of(tmp_path, extras={"data_collator": from_tokens}, max_steps=1))
    answer = [{"input_ids": [3, 4, 5], "labels": [-100, -100, 5]}]
    with pytest.raises(ValueError, match=r"Query 0 has labels of its own.*DataLoader"):
        run.scores(answer)
    kept = run.measurements(torch.utils.data.DataLoader(answer, collate_fn=collate))
    assert kept != run.measurements([{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}])


def test_tokens_add_up_and_point_at_labels(tmp_path):
    run = recorded(trainer := trainer_of(tmp_path, gradient_accumulation_steps=2))
    tokens = run.token_scores(QUERIES, [5, 2])
    torch.testing.assert_close(tokens.sum(2), run.scores(QUERIES)[:, [5, 2]])
    for row, number in enumerate([5, 2]):
        assert tokens[0, row].count_nonzero() == len(trainer.train_dataset[number]["labels"]) - 1


@pytest.mark.parametrize("step", [3, 4], ids=["inside an epoch", "between epochs"])
def test_resuming_goes_on_with_the_recording(step, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": step}
    whole = recorded(trainer_of(tmp_path / "out", **saving), tmp_path / "run")
    scores, by_epoch = whole.scores(QUERIES), whole.scores_by_epoch(QUERIES)
    trainer = trainer_of(tmp_path / "out", **saving)
    run = fgrad.influence.record_trainer(trainer, tmp_path / "run")
    for file in (tmp_path / "run").glob("scores-*"):
        file.unlink()
    trainer.train(resume_from_checkpoint=str(tmp_path / "out" / f"checkpoint-{step}"))
    assert run.steps == 8
    assert torch.equal(run.scores(QUERIES), scores)
    assert torch.equal(run.scores_by_epoch(QUERIES), by_epoch)


def test_resuming_without_the_earlier_recording_says_so(tmp_path):
    trained(trainer_of(tmp_path, save_strategy="epoch"))
    run = fgrad.influence.record_trainer(trainer := trainer_of(tmp_path))
    with pytest.warns(fgrad.FgradWarning, match="resumes at step 4"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert run.steps == 4
    assert_same_model(run.rerun(), trainer.model)


def test_the_best_model_is_the_one_explained(tmp_path):
    best = {"load_best_model_at_end": True, "save_strategy": "epoch", "eval_strategy": "epoch"}
    for is_greater in (False, True):
        trainer = trainer_of(tmp_path, **best, greater_is_better=is_greater)
        run = recorded(trainer)
        assert run.steps == trainer.state.best_global_step
        assert_same_model(run.rerun(), trainer.model)


def test_a_subclass_whose_loss_reads_the_step_and_logs(tmp_path):
    class Annealing(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs)
            self.seen.append(self.state.global_step)
            return output.loss + 0.01 * self.state.global_step * output.logits.square().mean()

    trainer = trainer_of(tmp_path, kind=Annealing, adam_epsilon=0.01)
    trainer.seen = []
    run = recorded(trainer, smoothing=0)
    assert_is_slope(run)
    assert trainer.seen == list(range(8))


def test_a_model_from_model_init_and_a_second_call(tmp_path):
    trainer = trainer_of(tmp_path, extras={"model": None, "model_init": lambda: gpt()})
    fgrad.influence.record_trainer(trainer)
    run = recorded(trainer)
    assert_same_model(run.rerun(), trainer.model)


def test_training_further_and_merging_adapters(tmp_path):
    run = recorded(trainer := trainer_of(tmp_path, lora(), num_train_epochs=1))
    trainer.train()
    merged = trainer.model.merge_and_unload()
    assert run.scores_by_epoch(QUERIES[:1]).shape == (1, 2, TEXTS)
    assert_same_function(run.rerun(), merged)


def test_what_cannot_be_recorded_is_refused(tmp_path):
    with pytest.raises(TypeError, match="For any other loop, use record"):
        fgrad.influence.record_trainer(gpt())
    for flag in ("is_deepspeed_enabled", "is_fsdp_enabled"):
        setattr(trainer := trainer_of(tmp_path), flag, True)
        with pytest.raises(ValueError, match="FSDP, DeepSpeed"):
            fgrad.influence.record_trainer(trainer)
    with pytest.raises(ValueError, match="No step has been recorded"):
        fgrad.influence.record_trainer(trainer_of(tmp_path)).scores(QUERIES)
