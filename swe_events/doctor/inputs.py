"""Check what the user supplies: tasks, a reward function, an agent harness and a model.

A harness is the external agent program in `agent.command`. The device map is the `devices` config section.
"""

from functools import partial

from swe_events.config import Config
from swe_events.doctor.blocking import in_thread
from swe_events.doctor.findings import Findings
from swe_events.launcher.devices import check_devices
from swe_events.launcher.preparation import needs_tasks
from swe_events.models.auto_classes import check_trust
from swe_events.models.experts import expert_shape
from swe_events.models.hub import check_model, read_config
from swe_events.rollout.agents.harness import Program
from swe_events.rollout.grading.own_reward import import_reward
from swe_events.tasks.cheating import load_rules
from swe_events.tasks.splits import load_tasks

_SLOW_CHECK_FACTOR = 6
"""Multiplies the timeout of a check that reads a large file or imports torch."""


async def check_tasks(config: Config, findings: Findings) -> None:
    """Check that the tasks load, and that any reward function and harness can be found."""
    with findings.check("load", "check tasks.file and tasks.rules", _SLOW_CHECK_FACTOR) as check:
        load_rules(config.tasks.rules)
        if needs_tasks(config):
            check.ok(f"none yet; `run` will make them from {len(config.make.projects)} projects")
        else:
            tasks = await in_thread(lambda: load_tasks(config.tasks))
            check.ok(f"{len(tasks.train):,} to train on, {len(tasks.held_out):,} held out")
    for with_reward in {each.reward: each for each in config.tasks.each_set() if each.reward}.values():
        with findings.check("reward", "check tasks.reward and tasks.import_path", _SLOW_CHECK_FACTOR) as check:
            await in_thread(partial(import_reward, with_reward))
            check.ok(f"{with_reward.reward} can be imported")
    for harness in config.programs():
        with findings.check("harness", "check agent.command") as check:
            program = Program.of(harness, config.tasks.import_path)
            if not program.is_installed:
                check.warn(f"there is no {program.arguments[0]} here", "install it, unless the tasks' images have it")
            check.ok(f"{program.arguments[0]} is installed")


async def check_model_choice(config: Config, findings: Findings) -> None:
    """Check that the model can be found, and fits in the memory of any devices that the config lists."""
    with findings.check("find", "check model.name, and the way to the Hugging Face hub", 2) as check:
        folder = await in_thread(lambda: check_model(config.model.name))
        await in_thread(lambda: check_trust(folder, trust_remote_code=config.model.trust_remote_code))
        model = read_config(folder)
        kind = "a mixture of experts" if expert_shape(model) else "dense"
        check.ok(f"{config.model.name} ({model.get('model_type')}, {kind})")
    if not config.devices.engines and not config.devices.trainer:
        return
    if check.has_failed:
        findings.skip("the model was not found", "devices")
        return
    with findings.check("devices", "check the device map", _SLOW_CHECK_FACTOR) as check:
        estimates: list[str] = []
        await in_thread(lambda: check_devices(config, folder, estimates.append))
        check.ok("; ".join(estimates))
