"""NeMo-Run 0.6 to 0.11."""

import dataclasses

import nemo_run as run

from optim_factories.core.errors import refusal


def ssh_tunnel(host: str, port: int | None, **options: str | None) -> run.SSHTunnel:
    if any(field.name == "port" for field in dataclasses.fields(run.SSHTunnel)):
        return run.SSHTunnel(host=host, port=port or 22, **options)
    if port and ":" in host:
        raise refusal("port", port, "this NeMo-Run cannot give an IPv6 address a port; set it in ~/.ssh/config")
    # Older tunnels have no port, and hand the host to Fabric, which reads one from it.
    return run.SSHTunnel(host=f"{host}:{port}" if port else host, **options)
