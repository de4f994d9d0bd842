"""The class that Harbor loads: `harbor run --env aenv.harbor.environment:AenvEnvironment`. See docs/harbor.md."""

import math
import os
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode

from aenv.client import credentials
from aenv.client.api import Api
from aenv.errors import CommandError
from aenv.harbor.trials import Allowed, Trial
from aenv.rollouts.failures import SetupError
from aenv.rollouts.steps import Step
from aenv.rollouts.tasksets.harbor.environments import COMPOSE_FILE, Definition, is_stack


class AenvOptions(EnvironmentOptions):
    # As the metadata key `aenv.mounts`. Harbor has its own use for the name `mounts`.
    layers: str = ""


class AenvEnvironment(BaseEnvironment):
    """Harbor's base class refuses whatever the capabilities leave out, such as GPUs, Windows and IPv6."""

    options_model = AenvOptions
    options: AenvOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trial = Trial(self.session_id, self.environment_name)

    @staticmethod
    def type() -> str:
        return "aenv"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            api = Api(credentials.find())
            with api.http:
                api.get("/v2/templates", limit=1)
        except CommandError as error:
            raise SystemExit(str(error)) from None

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @property
    def _uses_compose(self) -> bool:
        return is_stack(self.environment_dir)

    def _validate_definition(self) -> None:
        if self.extra_docker_compose_paths:
            raise ValueError(f"aenv does not support --extra-docker-compose. Merge that file into {COMPOSE_FILE}.")
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)
        if self._host_mounts:
            raise ValueError(
                f"aenv cannot apply `mounts` ({self._host_mounts[0]['target']}): a sandbox sees none of this host. "
                "Make a layer of it with `aenv layer create`, and pass --ek layers=PATH=NAME."
            )
        if self._cpu_resource_mode == ResourceMode.LIMIT and (self._effective_cpus or 0) % 1:
            raise ValueError(f"aenv cannot limit a sandbox to cpus = {self._effective_cpus}. Give a whole number.")

    async def start(self, force_build: bool) -> None:
        if self.context_id:
            self._trial.record_from(self.trial_paths.trial_dir, str(self.context_id))
        try:
            await self._trial.start(
                self._definition(force_build),
                force_build=force_build,
                allowed=_allowed(self.network_policy),
                mounts=self.options.layers,
            )
            self.logger.debug(f"Started the aenv sandbox {self._trial.episode.sandbox.sandbox_id}")
            await self._upload_environment_dir_after_start()
            await self.ensure_dirs(self._mount_targets(writable_only=True))
        except BaseException as error:
            await self._trial.stop()
            if isinstance(error, SetupError):
                raise SandboxBuildFailedError(str(error)) from error
            raise

    async def stop(self, delete: bool) -> None:
        if snapshot := await self._trial.stop(keep=not delete):
            self.logger.info(f"The sandbox was kept as a snapshot. `aenv start {snapshot}` opens it.")

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env, user = cwd or self.task_env_config.workdir, self._merge_env(env), self._resolve_user(user)
        return await self._result(await self._trial.run(command, cwd=cwd, env=env, timeout_s=timeout_sec, user=user))

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        step = await self._trial.run(command, service=service, cwd=cwd, env=env, timeout_s=timeout_sec, user=user)
        return await self._result(step)

    async def stop_service(self, service: str) -> None:
        await self._trial.episode.witness.stop_service(service)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._trial.upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._trial.upload(source_dir, target_dir, contents=True)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._trial.download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._trial.download(source_dir, target_dir, contents=True)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._trial.download(source_path, target_path, service=self._sidecar(service))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._trial.download(source_dir, target_dir, contents=True, service=self._sidecar(service))

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._trial.allow(_allowed(network_policy))

    def _definition(self, force_build: bool) -> Definition:
        config, env = self.task_env_config, self._startup_env()
        is_prebuilt = should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=config.docker_image, force_build=force_build
        )
        # As under Docker, a Compose file can read this process's variables. The key to the server is not among them.
        host = {name: value for name, value in os.environ.items() if name != "E2B_API_KEY"}
        return Definition(
            self.environment_dir,
            image=config.docker_image if is_prebuilt else None,
            variables=host,
            env=env,
            workdir=config.workdir,
            cpu_count=math.ceil(self._effective_cpus or 0) or None,
            memory_mib=self._effective_memory_mb,
            disk_mib=self._effective_storage_mb,
        )

    def _sidecar(self, service: str | None) -> str | None:
        return None if self.is_main_service(service) else service

    async def _result(self, step: Step) -> ExecResult:
        if callback := self._output_callback():
            for text, stream in ((step.stdout, "stdout"), (step.stderr, "stderr")):
                if text:
                    await callback(text, stream)
        return ExecResult(stdout=step.stdout, stderr=step.stderr, return_code=step.exit_code)


def _allowed(policy: NetworkPolicy) -> Allowed:
    if policy.network_mode == NetworkMode.PUBLIC:
        return None
    return policy.allowed_hosts if policy.network_mode == NetworkMode.ALLOWLIST else []
