"""The bundled job, in this process."""

import codecs
import os
import signal

import pytest
import torch
from support.nets import PYTORCH_OPTIMIZERS
from support.programs import contents, metrics
from support.ranks import on_ranks

import optim_factories as of
from optim_factories.training.text import read_texts

SMALL = {"batch_size": 4, "seq_length": 16, "val_every": 4, "checkpoint_every": 4}


def train(out_dir, optim=None, **options):
    of.train(optim, out_dir=str(out_dir), **{"max_steps": 12} | SMALL | options)
    return metrics(out_dir)


@pytest.mark.parametrize("name", PYTORCH_OPTIMIZERS)
def test_every_optimizer_lowers_the_loss(name, tmp_path):
    rate = {"sgd": 3e-2, "lamb": 2e-2, "novograd": 3e-2, "adafactor": 5e-2}.get(name, 2e-3)
    config = PYTORCH_OPTIMIZERS[name](lr=rate, lr_scheduler=of.wsd(warmup_steps=2))
    rows = train(tmp_path, config)
    assert list(rows[0]) == ["step", "lr", "train_loss", "val_loss"]
    assert metrics(tmp_path, "lr") == pytest.approx(of.learning_rates(config, 12))
    validation = metrics(tmp_path, "val_loss")
    assert len(validation) == 3 and validation[-1] < validation[0] < float(rows[0]["train_loss"])


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed", "16-true"])
def test_low_precision_follows_fp32(precision, tmp_path):
    scaling = {"initial_loss_scale": 1024} if precision.startswith("16") else {}
    config = of.adamw(master_weights=True, clip_grad=1.0)
    train(tmp_path / "low", config, max_steps=4, precision=precision, **scaling)
    train(tmp_path / "full", config, max_steps=4)
    low, full = (metrics(tmp_path / name, "train_loss") for name in ("low", "full"))
    assert low == pytest.approx(full, abs=0.02) and low != full


def test_two_ranks_match_one(tmp_path):
    on_ranks(lambda _: of.train(out_dir=str(tmp_path / "two"), max_steps=12, **SMALL), join_group=False)
    train(tmp_path / "one")
    assert metrics(tmp_path / "two", "train_loss") == pytest.approx(metrics(tmp_path / "one", "train_loss"), abs=1e-4)


def test_resumes_after_a_kill_in_the_middle_of_a_save(tmp_path, logged):
    def killed_while_saving(_):
        from optim_factories.training import records

        def finish(unfinished, path, real=records._finish):
            if path.name == "step-00000008.ckpt":
                os.truncate(unfinished, 1000)
                os.kill(os.getpid(), signal.SIGKILL)
            real(unfinished, path)

        records._finish = finish
        train(tmp_path / "killed")

    with pytest.raises(pytest.fail.Exception, match=r"exit codes \[-9\]"):
        on_ranks(killed_while_saving, 1, join_group=False)
    assert len(metrics(tmp_path / "killed")) == 8
    train(tmp_path / "killed")
    train(tmp_path / "whole")
    assert len(logged("step-00000004.ckpt")) == 1
    for column in ("step", "lr", "train_loss", "val_loss"):  # the killed run had one thread
        assert metrics(tmp_path / "killed", column) == pytest.approx(metrics(tmp_path / "whole", column), abs=1e-4)
    assert sorted(os.listdir(tmp_path / "killed/checkpoints")) == ["step-00000008.ckpt", "step-00000012.ckpt"]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, logged):
    whole = train(tmp_path)
    os.truncate(tmp_path / "checkpoints/step-00000012.ckpt", 1000)
    assert train(tmp_path) == whole
    assert len(logged("cut short")) == 1
    assert torch.load(tmp_path / "checkpoints/step-00000012.ckpt", weights_only=True)["global_step"] == 12


@pytest.mark.parametrize(
    ("changes", "message"), [({"optim": of.lion()}, "state of adamw"), ({"seq_length": 8}, "seq_length=16")]
)
def test_a_refused_resume_leaves_out_dir_alone(changes, message, tmp_path):
    train(tmp_path, max_steps=4)
    before = contents(tmp_path)
    with pytest.raises(of.OptimConfigError, match=message):
        train(tmp_path, **changes)
    assert contents(tmp_path) == before


def test_the_saved_model_is_a_start_for_another_run(tmp_path):
    first = train(tmp_path / "first")
    second = train(tmp_path / "second", model=str(tmp_path / "first/model"), max_steps=1)
    assert float(second[0]["train_loss"]) < float(first[0]["train_loss"]) - 1


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(FloatingPointError, match="lower the rate"):
        train(tmp_path, of.sgd(lr=1e30))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optim": of.distributed_fused_adam()}, "nemo llm"),
        ({"data": "no/such/file"}, "no such file"),
        ({"max_steps": 0}, "max_steps=0"),
        ({"precision": "bf17"}, "did you mean bf16"),
        ({"hysteresis": 3}, "for fp16"),
    ],
)
def test_bad_input(options, message, tmp_path):
    with pytest.raises(of.OptimConfigError, match=message):
        train(tmp_path, **options)


TEXT = "Grüße, naïve café.\nA second line of plain words.\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
    ],
    ids=["UTF-8", "BOM and CRLF", "UTF-16", "Windows-1252"],
)
def test_text_as_people_save_it(content, tmp_path):
    (tmp_path / "a.txt").write_bytes(content)
    assert read_texts(str(tmp_path / "a.txt")) == [TEXT]


def test_a_folder_skips_hidden_and_binary_files(tmp_path, logged):
    data = tmp_path / "my data"
    (data / "sub").mkdir(parents=True)
    for name, content in {"sub/a.md": b"ab" * 200, ".DS_Store": b"x", "image.png": b"\x89PNG\0"}.items():
        (data / name).write_bytes(content)
    assert float(train(tmp_path / "out", data=str(data), max_steps=30)[-1]["val_loss"]) < 1.5
    assert len(logged("Skipping 1 files")) == len(logged("on 401 tokens")) == 1
    with pytest.raises(of.OptimConfigError, match="add text, or lower seq_length"):
        train(tmp_path / "long", data=str(data), seq_length=512)
