"""`tracin` on the checkpoint folders of a Trainer."""

import copy
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import fgrad
from fgrad.influence import from_trainer, traced, tracin
from tests.influence import language
from tests.influence.language import products, trainer_for
from tests.truth import assert_close

transformers = pytest.importorskip("transformers")


class Trained:
    """Four steps, with what the live model and optimizer had after the second and the fourth."""

    def __init__(self, task, folder, extras=None, **options):
        options = {"save_strategy": "epoch", "weight_decay": 0.1, "learning_rate": 0.04} | options
        self.trainer = trainer = trainer_for(task, folder, extras=extras, **options)
        self.folder, self.queries, self.rates, self.states = folder, trainer.eval_dataset, [], []
        outer = self

        class Notes(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, optimizer, **__):
                outer.rates.append(optimizer.param_groups[0]["lr"])

            def on_save(self, *_, model, optimizer, **__):
                moments = {name: optimizer.state.get(p) for name, p in model.named_parameters()}
                outer.states.append(copy.deepcopy((model.state_dict(), moments)))

        trainer.add_callback(Notes())
        trainer.train()

    def truth(self, adam=True, factor=lambda name: 1):
        def scale(name, state):
            if not adam:
                return factor(name)
            squares = state["exp_avg_sq"] / (1 - 0.999 ** float(state["step"]))
            return factor(name) * (squares != 0) / (squares.sqrt() + 1e-8)

        total = 0
        for number, (weights, moments) in enumerate(self.states):
            self.trainer.model.load_state_dict(weights)
            scales = {name: scale(name, state) for name, state in moments.items() if state or not adam}
            rate = sum(self.rates[2 * number : 2 * number + 2]) / 2
            total = total + rate * products(self.trainer, self.queries, scales)
        return total

    def traced(self, checkpoints=None, trainable=None, **options):
        loss, _, data = from_trainer(self.trainer, trainable)
        return tracin(loss, checkpoints or self.folder, data, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Trained("causal", tmp_path_factory.mktemp("run"))


def test_rates_and_moments_come_from_the_folders(run):
    found = run.traced()
    assert run.trainer.optimizer.param_groups[0]["lr"] == 0
    assert_close(found.scores(run.queries), run.truth())
    assert "checkpoint-4  0.015" in repr(found)
    assert_close(run.traced(adam=False).scores(run.queries), run.truth(adam=False))


def test_an_adapter_with_a_warm_up_and_a_trainer_that_never_trained(tmp_path):
    run = Trained("lora", tmp_path, warmup_steps=2, logging_steps=1, lr_scheduler_type="cosine")
    expected, run.trainer = run.truth(), trainer_for("lora", tmp_path)
    found = run.traced(sorted(tmp_path.glob("checkpoint-*")))
    assert_close(found.scores(run.queries), expected)

    state = tmp_path / "checkpoint-4" / "trainer_state.json"
    state.write_text(state.read_text().replace('"loss": ', '"loss": 1'))
    with pytest.raises(ValueError, match="different runs"):
        run.traced()


def test_a_warm_up_that_no_log_shows(tmp_path):
    schedule = {"warmup_steps": 2, "lr_scheduler_type": "cosine"}
    run = Trained("lora", tmp_path, **schedule)
    expected = run.truth()
    assert_close(run.traced().scores(run.queries), expected)
    run.trainer = trainer_for("lora", tmp_path, **schedule)
    assert_close(run.traced().scores(run.queries), expected)
    assert run.trainer.lr_scheduler is run.trainer.optimizer is None


def test_all_checkpoints_have_the_autocast_of_the_call(run):
    with torch.autocast("cpu"):
        found = run.traced()
    assert all(member.scored._autocast for member in found.members)


def test_a_tuned_prompt(tmp_path):
    from peft import PromptTuningConfig, get_peft_model

    config = PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    run = Trained("classes", tmp_path, {"model": get_peft_model(language.bert(), config).double()})
    assert_close(run.traced().scores(run.queries), run.truth())


def test_tensors_that_are_stored_under_other_names(tmp_path):
    model = language.bert()
    model.config.save_pretrained(tmp_path)
    old = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): t for name, t in model.state_dict().items()}
    save_file(old, tmp_path / "model.safetensors", {"format": "pt"})
    run = Trained("classes", tmp_path, {"model": type(model).from_pretrained(tmp_path).double()})
    assert "bert.embeddings.LayerNorm.gamma" in load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    assert_close(run.traced(adam=False).scores(run.queries), run.truth(adam=False))


def test_groups_with_their_own_rates_under_sgd(tmp_path):
    model = language.causal()
    groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.SGD([{"params": groups[0]}, {"params": groups[1], "lr": 0.3}], 0.1)
    run = Trained("causal", tmp_path, {"model": model, "optimizers": (optimizer, None)})
    expected = run.truth(False, lambda name: 3 if model.get_parameter(name).ndim == 1 else 1)
    assert_close(run.traced().scores(run.queries), expected)
    with pytest.raises(ValueError, match="not trained by Adam"):
        run.traced(adam=True)


def test_a_part_of_the_model_has_the_rest_of_each_checkpoint_from_its_shards(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "copy")
    model = language.causal()
    model.load_state_dict(run.states[0][0])
    (folder / "checkpoint-2" / "model.safetensors").unlink()
    model.save_pretrained(folder / "checkpoint-2", max_shard_size=2000)
    expected = run.truth(factor=lambda name: ".mlp." in name)
    assert_close(run.traced(str(folder), "**.mlp").scores(run.queries), expected)


def test_large_checkpoints_are_held_one_at_a_time(run, monkeypatch):
    monkeypatch.setattr(traced, "KEPT_BYTES", 0)
    found, expected = run.traced(), run.truth()
    first = weakref.ref(found._first.params.marked[0])
    top = found.top_k(run.queries, 2)
    assert first() is None
    assert_close(top.values, expected.topk(2).values)
    tokens = found.scores_by_token(run.queries, top, language.tokenizer())
    assert_close(tokens.scores - tokens.rest, top.values)
    alike = found.likeness()
    assert_close(alike.scores(run.queries), fgrad.influence.ensemble([found]).likeness().scores(run.queries))
    assert len(alike._held) == 1


def test_it_answers_all_that_a_fit_does(run, tmp_path):
    found, rows = run.traced(within={"transformer.wte.weight": slice(6)}), run.trainer.train_dataset
    scores = found.scores(rows)
    assert_close(found.self_influence(), scores.diagonal())
    assert_close(sum(found.scores_by(rows[:1]).values()), scores[:1])
    assert_close(found.on(rows[2:4]).scores(rows[:1]), scores[:1, 2:4])
    assert_close(found.token_scores(rows[:1], rows[2:4]).sum(2), scores[:1, 2:4])
    assert_close(fgrad.influence.ensemble([found]).scores(rows[:1]), scores[:1])


class Payload:
    pass


def test_folders_that_do_not_fit_are_refused(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "copy")
    first, last = (folder / f"checkpoint-{step}" for step in (2, 4))
    stored, found = torch.load(first / "optimizer.pt"), run.traced(folder)
    numbers = stored["param_groups"][0]["params"]
    numbers[:2] = numbers[1::-1]
    torch.save(stored, first / "optimizer.pt")
    with pytest.raises(ValueError, match=r"does not fit.*wte\.weight"):
        run.traced(first)
    torch.save(Payload(), first / "optimizer.pt")
    with pytest.raises(fgrad.io.StorageError, match="runs no code"):
        run.traced(first)
    (last / "optimizer.pt").unlink()
    with pytest.raises(fgrad.ChangedError, match="checkpoint-4"):
        found.scores(run.queries)
    with pytest.raises(ValueError, match=r'no optimizer\.pt in "checkpoint-4"'):
        run.traced(folder)
    (last / "scheduler.pt").unlink()
    with pytest.raises(ValueError, match="Pass learning_rates"):
        run.traced(last)
    assert run.traced(last, learning_rates=1.0).method == "dot"
    (last / "model.safetensors").unlink()
    with pytest.raises(fgrad.io.StorageError, match="no weights"):
        run.traced(last, learning_rates=1.0)
    with pytest.raises(fgrad.io.StorageError, match="holds none"):
        run.traced(tmp_path)
    with pytest.raises(TypeError, match="from_trainer"):
        tracin(lambda w, x: w * x, folder, torch.ones(3))
