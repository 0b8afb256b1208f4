"""In the child: probes a platform, and builds its parts through its own factories."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from engine.contract import (
    AttentionBackend,
    Compiler,
    Config,
    Device,
    EngineError,
    Feature,
    Host,
    LayerSpec,
    ModelSpec,
    Option,
    PlatformInterface,
    Probe,
    Status,
    SupportsSimulation,
    Worker,
    WorkerConfig,
)
from engine_conformance._child import send
from engine_conformance._core import this_host
from engine_conformance._shapes import find_shapes, refusal
from engine_conformance._static._effects import Effects
from engine_conformance._static._session import Session
from engine_conformance._static._stubs import Stub
from engine_conformance._validation import (
    capability_faults,
    mistyped,
    probe_faults,
    unsendable,
)

_LAYER = LayerSpec(heads=4, kv_heads=2, head_size=128, scale=128**-0.5)
_MODEL = ModelSpec(
    architecture="LlamaForCausalLM", vocab_size=512, hidden_size=512, layers=(_LAYER, _LAYER)
)
_LIMITS: dict[str, Any] = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 512}
_FACTORIES = {
    "create_attention": AttentionBackend,
    "create_compiler": Compiler,
    "create_worker": Worker,
}
_VERSION_SUFFIXES = ("rc1", ".dev20260101", "+local.1")


class PlatformChecks:
    def __init__(
        self,
        session: Session,
        effects: Effects,
        platform: PlatformInterface,
        options: Mapping[str, str],
    ) -> None:
        self._session, self._effects = session, effects
        self._platform, self._options = platform, options
        self._configs: list[WorkerConfig] = []

    def describe(self) -> None:
        """`probe` and `capabilities`, which run before torch is loaded."""
        platform = self._platform
        empty, here = Host(root=Path(mkdtemp(dir="."))), this_host()
        on_empty = self._probe(platform.probe, empty, "an empty host")
        if on_empty and on_empty.status is Status.READY and platform.accelerator:
            self._session.report(
                "static.probe",
                self._session.defined_at(platform.probe),
                expected="on an empty host, an accelerator is absent, with a reason and a remedy",
                found="the probe is READY",
                fix="Look for the device through the Host. Without one, set accelerator = False.",
            )
        methods = [platform.probe]
        if isinstance(platform, SupportsSimulation):
            methods.append(platform.probe_simulation)
            self._probe(platform.probe_simulation, empty, "an empty host")
        probes = [self._probe(method, here, "this host") for method in methods]
        for method, plain in zip(methods, probes, strict=True):
            for suffix in _VERSION_SUFFIXES if plain else ():
                packages = {k: v.partition("+")[0] + suffix for k, v in here.packages.items()}
                where = f"a host whose packages' versions end in {suffix}"
                self._probe(method, replace(here, packages=packages), where, "static.version-skew")
        ready = [probe for probe in probes if probe and probe.status is Status.READY]
        self._plan(
            ready[0] if ready else Probe(status=Status.READY, devices=(Device(name="stub"),))
        )

    @property
    def features(self) -> list[frozenset[Feature]]:
        """What `describe` found declared, for each choice of an option."""
        return [config.capabilities.features for config in self._configs]

    def construct(self) -> None:
        """The factories, for the real device: they must not touch it, so they run anywhere."""
        for config in self._configs:
            for name, kind in _FACTORIES.items():
                factory = getattr(self._platform, name)
                with (
                    self._session.catching(
                        "static.factory",
                        self._session.defined_at(factory),
                        expected=f"{name} returns, with no device and the system's modules stubbed",
                        fix="Fix this error. Work that needs the device belongs in Worker.load.",
                    ),
                    self._session.step(name),
                ):
                    part = factory(config)
                    if self._valid(factory, mistyped(part, kind, f"the result of {name}")):
                        self._use(part, config)

    def _probe(
        self, method: Callable[[Host], Probe], host: Host, where: str, check: str = "static.probe"
    ) -> Probe | None:
        session, location = self._session, self._session.defined_at(method)
        fix = "Return a Probe with a status, a reason that names what is missing, and a remedy."
        with (
            session.catching(
                check, location, expected=f"the probe raises nothing on {where}", fix=fix
            ),
            session.step("the probe"),
        ):
            with self._effects.forbidden(
                "the probe", location, host_is_described=host.root != Path("/")
            ):
                probe = method(host)
            if self._valid(method, [*mistyped(probe, Probe, "Probe"), *unsendable(probe, "Probe")]):
                for fault in probe_faults(probe):
                    expected = "devices, or a reason and a remedy"
                    session.report(
                        "static.probe", location, expected=expected, found=fault, fix=fix
                    )
                return probe
        return None

    def _plan(self, probe: Probe) -> None:
        """A configuration with the given options, and one for each other choice of an option."""
        session, method = self._session, self._platform.capabilities
        location, refusals = session.defined_at(method), []
        for options in self._option_sets():
            with (
                session.catching(
                    "static.factory",
                    location,
                    expected="capabilities returns, or raises Unsupported",
                    fix="Fix this error. Without a device, the Probe may hold a name and no more.",
                ),
                session.step("capabilities"),
            ):
                try:
                    self._configure(probe, options)
                except EngineError as error:
                    refusals.append(str(error))
        if self._configs:
            return
        session.skip("capabilities gave no configuration to build from", "static.factory")
        if refusals:
            session.report(
                "static.factory",
                location,
                expected="capabilities accepts a small Llama, so that the factories can be called",
                found=refusals[0],
                fix="Accept it, or give the --platform-option that makes it acceptable.",
            )

    def _option_sets(self) -> list[dict[str, str]]:
        declared, method = self._platform.options, self._platform.capabilities
        if not self._valid(method, mistyped(declared, Mapping[str, Option], "options")):
            return []
        for key, value in self._options.items():
            if key not in declared or value not in (declared[key].choices or [value]):
                known = [f"{name}={'|'.join(o.choices) or '...'}" for name, o in declared.items()]
                offer = ", ".join(known) or "none"
                send(["usage error", f"The platform has no option {key}={value}. It has: {offer}."])
                return []
        odd = [k for k, o in declared.items() if o.choices and o.default not in o.choices]
        self._valid(method, [f"the default of the option {key} is not a choice" for key in odd])
        chosen = {key: option.default for key, option in declared.items()} | dict(self._options)
        return [chosen] + [
            {**chosen, key: choice}
            for key, option in declared.items()
            for choice in option.choices
            if choice != chosen[key] and key not in self._options
        ]

    def _configure(self, probe: Probe, options: Mapping[str, str]) -> None:
        method = self._platform.capabilities

        def ask(model: ModelSpec, limits: Mapping[str, Any]) -> object:
            return method(probe, model, Config(**limits, options=dict(options)))

        with self._effects.forbidden("capabilities", self._session.defined_at(method)):
            model, limits = _MODEL, _LIMITS
            if refusal(ask, model, limits):
                shapes, _ = find_shapes(ask)
                model, limits = shapes.model, shapes.limits
            asked = Config(**limits, options=dict(options))
            untouched = replace(asked, options=dict(options))
            result, again = method(probe, model, asked), method(probe, model, asked)
        if not self._valid(method, capability_faults(result, asked)):
            return
        if asked != untouched or result != again:
            self._valid(method, ["capabilities changes its Config, or its answer between calls"])
        self._configs.append(
            WorkerConfig(
                **{**vars(untouched), "dtype": result.dtypes[0]},
                model=model,
                probe=probe,
                capabilities=result,
                max_logit_rows=256,
                cache_dir=Path(mkdtemp(dir=".")).resolve(),
            )
        )

    def _use(self, part: Any, config: WorkerConfig) -> None:
        if isinstance(part, Worker):
            for _ in range(2):  # The contract allows this before `load`.
                self._valid(part.close, mistyped(part.close(), type(None), "the result of close"))
        elif isinstance(part, Compiler):
            self._getter(part.fingerprint, str)
        else:
            self._getter(part.block_bytes, int, config.model.layers[0])

    def _getter(self, method: Callable[..., Any], kind: type, *args: Any) -> None:
        # A getter may ask the device, so its exceptions are left to the tiers that have one.
        with suppress(Exception):
            value = method(*args)
            if not isinstance(value, Stub):
                path = f"the result of {method.__name__}"
                faults = list(mistyped(value, kind, path))
                self._valid(method, faults or ([] if value else [f"{path} is {value!r}"]))

    def _valid(self, method: Any, faults: Iterable[str]) -> bool:
        found = list(faults)
        for fault in found:
            self._session.report(
                "static.return-value",
                self._session.defined_at(method),
                expected="a value as engine.contract describes it",
                found=fault,
                fix="Return what the contract's annotations and docstrings say.",
            )
        return not found
