"""An administrator's commands: each posts a wish to the supervisors, and waits for what comes of it."""

import asyncio

from llamad.daemon.models.holds import Holds
from llamad.daemon.models.registry import Models
from llamad.policy import events
from llamad.policy.states import Draining, Model, Running, Starter, Stopped, Stopping, Why
from llamad.problems import Invalid

_CANCELLED = "another command cancelled it"


async def start(models: Models, name: str, by: Starter = Starter.ADMINISTRATOR) -> Model:
    """Start and pin a model, and return it once it answers. Raises Invalid with the cause if it does not."""
    return await _until_up(models, name, events.StartWanted(by))


async def restart(models: Models, name: str) -> Model:
    """Restart a model, which keeps its kind. One that is not running is started and pinned."""
    return await _until_up(models, name, events.RestartWanted())


async def _until_up(models: Models, name: str, wish: events.Event) -> Model:
    if hold := models[name].hold:
        raise Invalid(hold.message)
    models.post(name, wish)
    model = await models.until(name, _has_come_up_or_failed)
    if isinstance(wish, events.RestartWanted) and model.setback:
        raise Invalid(model.setback.message)
    if not isinstance(model.state, Running):
        fault = (model.failure and model.failure.fault) or model.hold
        raise Invalid(fault.message if fault else _CANCELLED)
    return model


def _has_come_up_or_failed(model: Model) -> bool:
    """A failure counts even if a rollback follows it."""
    has_failed = model.failure and model.failure.fault and not (model.unit.is_alive or model.expects_start)
    return bool(isinstance(model.state, Running) or model.is_at_rest or has_failed)


async def stop(models: Models, name: str, *, at_once: bool = False) -> Model:
    """Return once its requests have finished and its process is gone. Raises Invalid."""
    models.post(name, events.StopWanted(Why.COMMAND, at_once=at_once))
    model = await models.until(name, lambda model: not isinstance(model.state, Stopping))
    if not isinstance(model.state, Stopped):
        raise Invalid(model.setback.message if model.setback else _CANCELLED)
    return model


async def pause(models: Models, holds: Holds, hold: str) -> list[str]:
    """Return once every model has stopped, with the names of those that will start again afterwards."""
    holds.take(hold)
    for model in models:
        await models.until(model.name, lambda model: model.is_at_rest or not model.hold)
    return _resuming(models)


async def resume(models: Models, holds: Holds, hold: str) -> dict[str, bool]:
    """Return once the pinned models answer again, with whether each does."""
    names = _resuming(models)
    holds.release(hold)
    names = [name for name in names if not models[name].hold]
    found = await asyncio.gather(*(models.until(name, _has_come_up_or_failed) for name in names))
    return {model.name: isinstance(model.state, Running) for model in found}


def _resuming(models: Models) -> list[str]:
    def will_resume(model: Model) -> bool:
        if isinstance(model.state, Draining):
            return model.state.why is Why.HELD and not model.on_demand
        return model.resumes

    return [model.name for model in models.listed() if will_resume(model)]
