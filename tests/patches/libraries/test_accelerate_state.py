"""The races of accelerate_state, its checks for harm and its known limits."""

import multiprocessing
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn

from fxtl_autopatch._patches.libraries.peft_requests.race import stop_at_own_gate
from fxtl_autopatch._races.harness import (
    TIMEOUT,
    Worker,
    crossed,
    expect,
)
from fxtl_autopatch._races.libraries import library
from fxtl_autopatch._races.work import X
from patches.scenarios import Scenarios
from patches.shared.threads import at_own_gate, idle_thread

scenarios = Scenarios("accelerate_state")


DATA = [{"x": torch.full((4,), row / 8), "labels": torch.tensor([row % 3.0])} for row in range(8)]


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 1), 0
        nn.init.constant_(self.layer.weight, 0.3), nn.init.zeros_(self.layer.bias)

    def forward(self, x, labels):
        self.calls += 1
        if self.calls == 2:  # a trainer that accumulates two batches is about to step
            stop_at_own_gate()
        return {"loss": (self.layer(x).float() - labels).square().mean()}


def arguments(**options):
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    options = {"per_device_train_batch_size": 1, "max_steps": 3, "learning_rate": 0.1} | options
    return library("transformers").TrainingArguments(
        tempfile.gettempdir(), use_cpu=True, **quiet | options
    )


def trainer(made):
    return library("transformers").Trainer(Regression(), made, train_dataset=DATA)


def train(made):
    made.train()
    return made.model.layer.weight.tolist()


@scenarios.race("differs|has no attribute")
def trainers_built_in_their_threads():
    trials = [lambda n=n: train(trainer(arguments(gradient_accumulation_steps=n))) for n in (2, 3)]
    wanted = tuple(trial() for trial in trials)
    expect(crossed(*map(at_own_gate, trials)) == wanted, "a trial differs from its run alone")


@scenarios.race("differs|has no attribute")
def trainers_built_on_the_main_thread():
    options = [{"gradient_accumulation_steps": steps} for steps in (2, 3)]
    wanted = tuple(train(trainer(arguments(**each))) for each in options)
    trials = [lambda made=trainer(arguments(**each)): train(made) for each in options]  # noqa: B008
    expect(crossed(*map(at_own_gate, trials)) == wanted, "a trial differs from its run alone")


@scenarios.race("precision|has no attribute")
def arguments_keep_their_precision():
    def trial(**options):
        made = arguments(**options)
        stop_at_own_gate()
        return trainer(made).accelerator.mixed_precision

    found = crossed(at_own_gate(trial), at_own_gate(lambda: trial(bf16=True)))
    expect(found == ("no", "bf16"), "a trial has the other's precision")


@scenarios.race("another's count")
def accelerators_built_on_the_main_thread():
    def job(steps):
        accelerator = library("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=steps)
        model = nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))

        def run():
            for _ in range(6):
                with accelerator.accumulate(model):
                    accelerator.backward(model(X).sum())
                    stop_at_own_gate()
                    optimizer.step()
            return int(optimizer.state[model.weight]["step"])

        return at_own_gate(run)

    expect(crossed(job(2), job(3)) == (3, 2), "a trainer made another's count of steps")


@scenarios.as_on_stock()
def accelerators_on_one_thread_share_their_state():
    accelerate = library("accelerate")
    idle_thread()
    first = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    second = accelerate.Accelerator(gradient_accumulation_steps=3)
    first.prepare(nn.Linear(2, 2))
    in_worker = Worker(lambda: accelerate.state.AcceleratorState().mixed_precision).result()
    found = first.gradient_accumulation_steps, second.mixed_precision, in_worker
    accelerate.state.AcceleratorState._reset_state(True)
    return found, vars(first.state), accelerate.Accelerator(cpu=True).mixed_precision


@scenarios.as_on_stock()
def worker_trains_with_the_first_of_two_accelerators():
    make = partial(library("accelerate").Accelerator, cpu=True, gradient_accumulation_steps=2)
    accelerator, model = make(mixed_precision="bf16"), nn.Linear(1, 1)
    batches = torch.utils.data.DataLoader(torch.ones(5, 1))
    model, batches = accelerator.prepare(model, batches)
    second = make()

    def train():
        stepped = []
        for _ in batches:
            with accelerator.accumulate(model):
                stepped.append(accelerator.sync_gradients)
        return stepped

    helpers_precision = Worker(lambda: make().mixed_precision).result()
    return Worker(train).result(), helpers_precision, second.mixed_precision


@scenarios.as_on_stock()
def lone_trainer_saves_and_resumes():
    multiprocessing.set_start_method("fork", force=True)  # no worker imports torch anew
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}
        made = arguments(dataloader_num_workers=2, gradient_accumulation_steps=2, **options)
        made.output_dir = folder
        whole, resumed = train(trainer(made)), trainer(made)
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-3")
    return whole, resumed.model.layer.weight.tolist(), torch.rand(2).tolist()


@scenarios.harmless()
def libraries_beside_a_finished_task():
    from random import random

    accelerate, seed = library("accelerate"), library("lightning").pytorch.utilities.seed
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(accelerate.Accelerator, mixed_precision="bf16", cpu=True).result(
            TIMEOUT
        )
        expect(accelerate.Accelerator(cpu=True).mixed_precision == "bf16", "it has a second state")
        second = Worker(lambda: accelerate.Accelerator(cpu=True)).result()
        expect(vars(second.state) is vars(first.state), "a helper has a second state")
        with seed.isolate_rng():
            inside = random()
        expect(random() == inside, "Python's generator was not put back")


@scenarios.as_on_stock()
def step_hands_its_backward_to_a_helper_beside_a_second_accelerator():
    accelerate, synced = library("accelerate"), []
    other = accelerate.Accelerator(cpu=True)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = accelerator.prepare(nn.Linear(2, 1))
    for _ in range(4):
        with accelerator.accumulate(model):
            Worker(partial(accelerator.backward, model(torch.ones(2)).sum())).result()
            synced.append((accelerator.sync_gradients, other.sync_gradients))
    return synced
