"""The diagnoses that every accelerator's probe has in common, each worded once."""

import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.contract import Host, Probe, Status
from engine.sdk._host_info import container


@dataclass(frozen=True, kw_only=True)
class Accelerator:
    """A kind of device. The methods stand in the order in which a probe should check."""

    name: str
    """As in "no AMD GPU was found"."""
    driver_remedy: str
    node_remedy: str
    """Makes the device nodes, outside a container and with the driver loaded."""
    docker_flags: str
    apptainer_flags: str
    kubernetes_resource: str
    scheduler_resource: str = "gpu"

    def absent(self, host: Host, evidence: str) -> Probe:
        """`evidence` names the paths that were looked for."""
        then = self._container_remedy(host) or "check it with: engine doctor"
        reason = f"no {self.name} was found: {evidence}"
        probe = self.unreachable(reason, f"use a machine that has one, and {then}")
        return replace(probe, status=Status.ABSENT)

    def unreachable(self, reason: str, remedy: str) -> Probe:
        """The hardware is there, but this process cannot get at it."""
        return Probe(
            status=Status.UNUSABLE,
            reason=reason,
            remedy=remedy,
            scheduler_resource=self.scheduler_resource,
        )

    def without_driver(self, host: Host, device: str, missing: str) -> Probe:
        """`device` is the path that shows the hardware, and `missing` one that its driver makes."""
        remedy = self.driver_remedy
        if in_container := self._container_remedy(host):
            remedy = f"on the host: {remedy}; then {in_container}"
        return self.unreachable(
            f"the {self.name} at {device} was found, but its driver is not loaded: "
            f"there is no {missing}",
            remedy,
        )

    def check_nodes(self, host: Host, all_of: Sequence[str], any_of: Sequence[str]) -> Probe | None:
        """What keeps the user from opening every control node and at least one device's node."""
        present = [node for node in any_of if host.exists(node)]
        missing = [node for node in all_of if not host.exists(node)]
        if missing := missing + list(() if present else any_of[:1]):
            where = f" in this {kind} container" if (kind := container(host)) else ""
            return self.unreachable(
                f"the {self.name} driver is there, but there is no {' or '.join(missing)}{where}",
                self._container_remedy(host) or self.node_remedy,
            )
        denied = [node for node in all_of if not host.can_open(node)]
        denied += [] if any(map(host.can_open, present)) else present
        return self._denied(host, denied[0]) if denied else None

    def hidden(self, host: Host, variables: Sequence[str], problem: str, remedy: str = "") -> Probe:
        """Shows each of `variables` that is set. The usual remedy is to unset them."""
        names = [name for name in variables if name in host.environ]
        shown = ", ".join(
            f"{name}={host.environ[name]}"
            if host.environ[name].strip()
            else f"{name}='' (empty, which is not the same as unset)"
            for name in names
        )
        return self.unreachable(f"{shown}: {problem}", remedy or f"unset {' '.join(names)}")

    def unfit(self, reason: str, remedy: str) -> Probe:
        """The devices can be opened, but the SDK, torch or the chip itself will not do."""
        return replace(self.unreachable(reason, remedy), reachable=True)

    def check_torch_release(self, host: Host, sdk: str, pip_flags: str = "") -> Probe | None:
        """For a distribution whose version starts with that of the torch it was built against."""
        release = ".".join(re.findall(r"\d+", host.packages[sdk])[:2])
        torch = host.packages.get("torch", "")
        if torch.startswith(f"{release}."):
            return None
        return self.unfit(
            f"{sdk} {host.packages[sdk]} needs torch {release}, "
            f"but {f'torch {torch}' if torch else 'none'} is installed",
            f"pip install 'torch=={release}.*' {pip_flags}".strip(),
        )

    def _denied(self, host: Host, path: str) -> Probe:
        node = host.stat(path)
        assert node is not None, "check_nodes saw it"
        group, kind = node.st_gid, container(host)
        reason = (
            f"permission to open {path} is denied: it has mode {stat.S_IMODE(node.st_mode):04o} "
            f"and group {group}, and user {host.uid} is in groups "
            f"{', '.join(map(str, sorted(host.gids))) or '(none)'}"
        )
        group_may = node.st_mode & 0o060 == 0o060
        if host.uid == 0 or node.st_mode & 0o006 == 0o006 or (group_may and group in host.gids):
            reason += "; that would do, so a control group withholds the device"
            remedy = self._container_remedy(host) or (
                f"srun --gres={self.scheduler_resource}:1 engine doctor on a cluster; "
                f"DeviceAllow={path} in a systemd unit"
            )
        elif not group_may:
            remedy = f"sudo chgrp $(id -g) {path} && sudo chmod g+rw {path}"
        elif kind == "Docker":
            remedy = f"docker run --group-add {group} {self.docker_flags} IMAGE"
        elif kind == "Kubernetes":
            remedy = f"in the pod's spec, set securityContext: {{supplementalGroups: [{group}]}}"
        else:
            remedy = f"sudo usermod -aG {group} $USER, then log in again"
        return self.unreachable(reason, remedy)

    def _container_remedy(self, host: Host) -> str | None:
        settings = {
            "Apptainer": f"apptainer exec {self.apptainer_flags} IMAGE COMMAND",
            "Docker": f"docker run {self.docker_flags} IMAGE",
            "Kubernetes": f"resources: {{limits: {{{self.kubernetes_resource}: 1}}}}",
        }
        kind = container(host)
        return f"give the container the devices: {settings[kind]}" if kind else None
