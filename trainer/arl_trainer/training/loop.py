"""The training loop: clone, then collect → pack → measure → score → update → publish weights."""

from arl_trainer.algorithms.scoring import idle_turns, needs_of, score
from arl_trainer.core.records import trained_turns
from arl_trainer.learner.packing import pack_step, set_aside
from arl_trainer.runs.run import Run
from arl_trainer.training.parts import Parts
from arl_trainer.training.sft import clone


def run_training(run: Run, parts: Parts) -> None:
    step = run.restore(parts)
    if step is None:
        clone(run, parts)
        step = conclude(run, parts, 0)  # step 0 is the policy just before RL
    elif run.lacks_evaluation(step):
        step = conclude(run, parts, step, resumed=True)
    while step < run.config.run.steps:
        with run.saving_on_halt(step, parts):
            improve(run, parts, step + 1)
        step = conclude(run, parts, step + 1)


def improve(run: Run, parts: Parts, step: int) -> None:
    """Nothing halts it once the weights have begun to change."""
    config, learner, temperature = run.config, parts.learner, run.config.rollout.temperature
    with run.phase("rollout"):
        batch = parts.supply.take(step)
    with run.phase("measure"):
        parts.give_learner_the_device()
        minibatches = pack_step(batch.kept, config, learner.layout, step)
        turns = trained_turns(batch.kept)
        minibatches, idle = set_aside(idle_turns(batch.kept, config), turns, minibatches, learner.layout)
        passes = learner.measure(minibatches, needs_of(config.algorithm, len(minibatches)), temperature, idle)
        samples = parts.collector.ranks.agreed(lambda: score(batch.kept, passes, config))
        probe_gap = learner.gap(batch.probe, temperature)
        updates = minibatches * config.algorithm.epochs
        loss = config.loss_at(step)
        noise_clipped = 0.0  # a lone update's ratio is exactly 1
        if len(updates) > 1 and config.algorithm.clips:
            assert passes.old_policy is not None
            tokens = sum(minibatch.distinct_tokens for minibatch in minibatches)
            noise_clipped = learner.noise_clipped(turns, passes.old_policy, loss, temperature, tokens)
        run.record_rounding(noise_clipped)
    with run.phase("update"):
        rate = run.rate(step)
        stats = learner.update(updates, samples, loss, temperature=temperature, lr=rate * config.learner.lr)
        stats = learner.update_critic(updates, samples, loss, stats, lr=rate * config.learner.critic_lr)
    run.record_training(step, batch, passes, samples, stats, probe_gap)


def conclude(run: Run, parts: Parts, step: int, *, resumed: bool = False) -> int:
    """Return the step that the run goes on from, which after a rollback is an earlier one."""
    with run.saving_on_halt(step, parts):
        if step > 0 and not resumed:
            with run.phase("rollout"):
                run.record_background(parts.supply.settle())
        with run.phase("publish"):
            parts.publish(step)
        if run.evaluates(step):
            with run.phase("eval"):
                run.record_evaluation(step, parts.collector.evaluation(), parts.collector.validation())
    run.log_step(step, parts)
    return run.safeguard(step, parts)
