"""Tells whether a cluster's scheduler is why a process has no device. The same for all vendors."""

import os
import re
import shutil
from dataclasses import dataclass, replace

from engine.contract import Host, Probe, Status
from engine.sdk._host_info import container


@dataclass(frozen=True)
class _Scheduler:
    name: str
    tools: tuple[str, ...]
    job_variables: tuple[str, ...]
    submit: str
    """With `{0}` for the name of the resource."""


_SLURM = _Scheduler(
    name="Slurm",
    tools=("sbatch", "srun"),
    job_variables=("SLURM_JOB_ID", "SLURM_JOBID"),
    submit="sbatch --gres={0}:1 job.sh (or, for a shell: srun --gres={0}:1 --pty bash)",
)
_PBS = _Scheduler(
    name="PBS",
    tools=("qsub",),
    job_variables=("PBS_JOBID",),
    submit="qsub -l select=1:n{0}s=1 job.sh",
)
_SCHEDULERS = (_SLURM, _PBS)
# Each matches NAME=VALUE. The first two of Slurm's variables list devices; the others count them.
_SLURM_GRANT = re.compile(r"SLURM_(JOB|STEP)_GPUS=.+|SLURM_GPUS(_ON_NODE)?=[^0].*")
_DEVICES_NAMED = re.compile(r"\w+_VISIBLE_(DEVICES|CORES)=(\d|[A-Z]+-).*")


def with_allocation_first(host: Host, probe: Probe) -> Probe:
    """An accelerator's probe, with the allocation as the first thing to fix if it is at fault."""
    if probe.status not in (Status.ABSENT, Status.UNUSABLE) or probe.reachable:
        return probe
    if (problem := _allocation_problem(host, probe)) is None:
        return probe
    reason, remedy = problem
    remedy = remedy.format(probe.scheduler_resource)
    if probe.status is Status.UNUSABLE:
        remedy += f"; if that is not enough: {probe.remedy}"
    elif container(host):
        remedy += f"; in short, {probe.remedy}"
    return replace(
        probe, status=Status.UNUSABLE, reason=f"{reason} ({probe.reason})", remedy=remedy
    )


def _allocation_problem(host: Host, probe: Probe) -> tuple[str, str] | None:
    for scheduler in _SCHEDULERS:
        if job := _first_set(host, scheduler.job_variables):
            return _problem_in_job(host, probe, scheduler, job)
    for scheduler in _SCHEDULERS:
        if tool := next((tool for tool in scheduler.tools if _on_path(host, tool)), None):
            reason = f"{tool} is on PATH and {scheduler.job_variables[0]} is not set"
            return f"this looks like a login node: {reason}", f"submit a job: {scheduler.submit}"
    # Inside, the scheduler's tools are not visible. Apptainer is seldom used outside clusters.
    if container(host) == "Apptainer" and probe.status is Status.ABSENT:
        return (
            "this looks like a login node: an Apptainer or Singularity container with no job id",
            f"submit a job from outside the container: {_SLURM.submit}",
        )
    return None


def _problem_in_job(
    host: Host, probe: Probe, scheduler: _Scheduler, job: str
) -> tuple[str, str] | None:
    settings = [f"{name}={value}" for name, value in host.environ.items()]
    grant = next(filter(_SLURM_GRANT.fullmatch, settings), None)
    if probe.status is Status.UNUSABLE and (grant or any(map(_DEVICES_NAMED.fullmatch, settings))):
        return None
    if grant:  # salloc leaves its shell on the login node.
        return (
            f"this Slurm job has devices ({grant}), but none of this kind is visible",
            "start the command on the job's node: srun COMMAND",
        )
    return (
        f"this {scheduler.name} job ({job}) seems to have been granted no device",
        f"ask for one: {scheduler.submit}",
    )


def _first_set(host: Host, names: tuple[str, ...]) -> str | None:
    return next((f"{name}={host.environ[name]}" for name in names if host.environ.get(name)), None)


def _on_path(host: Host, tool: str) -> bool:
    """With another root, PATH is still this process's, so look both here and beneath that root."""
    path = host.environ.get("PATH", "")
    folders = filter(None, path.split(os.pathsep))
    return bool(shutil.which(tool, path=path)) or any(host.exists(f"{f}/{tool}") for f in folders)
