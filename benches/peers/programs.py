"""Builds the C benchmarks against each MPI, and says how each column of the tables is run."""

import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
NEARWIRE = ROOT / "target/release/nearwire"
RUST, C, PLUGIN = "nearwire", "nearwire-c", "nearwire-mpi"
Launchers = dict[str, tuple[str, tuple[str, ...]]]


def linked_to(prefix: Path, library: str = "mpi") -> tuple[str, ...]:
    """A compiler and its flags, for a library installed under `prefix`."""
    libraries = f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", f"-l{library}"
    # MPICH's MPI_STATUSES_IGNORE looks to GCC like an array that is too short.
    return "cc", f"-isystem{prefix}/include", "--param=min-pagesize=0", *libraries


def intel(prefix: Path, fabrics: str) -> tuple[str, tuple[str, ...]]:
    path = shlex.quote(f"PATH={prefix}/bin:{os.environ['PATH']}")
    settings = f"I_MPI_ROOT={prefix} I_MPI_FABRICS={fabrics} {path}"
    if fabrics != "shm":
        # Its collectives would still take shared memory.
        settings += " I_MPI_COLL_INTRANODE=pt2pt"
    return f"env {settings} mpiexec -np 2", linked_to(prefix)


def launchers(net: str | None) -> Launchers:
    """For each column that runs a C program, its launcher and its compiler."""
    ompi4, cc4 = "mpirun.openmpi -np 2 --bind-to core", ("mpicc.openmpi",)
    ours = f"{NEARWIRE} run -n 2 --pin core --"
    stand_in = *linked_to(ROOT / "target/c-library", "nearwire"), f"-I{HERE}/stand-in"
    installed = subprocess.check_output(
        ["ompi_info", "--path", "pkglibdir", "--parsable"], text=True
    )
    components = f"{ROOT}/target/release/openmpi:{installed.strip().split(':')[-1]}"
    plugin = f"{ompi4} --mca pml nearwire --mca mca_base_component_path {components}"
    peers = Path(os.environ["PEERS"])
    if net:
        ofi = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include"
        found: Launchers = {"ompi4-ofi": (f"{ompi4} {ofi} {os.environ['FI_PROVIDER']}", cc4)}
        # Intel MPI does not start on psm3 without an adapter.
        if net != "psm3":
            found["intel-ofi"] = intel(peers / "intel", "ofi")
        return found | {
            C: (f"env NEARWIRE_TRANSPORTS=fabric {ours}", stand_in),
            PLUGIN: (f"{plugin} -x NEARWIRE_TRANSPORTS=fabric", cc4),
        }
    ompi5, cc5 = f"{peers}/ompi5/bin/mpirun -np 2 --bind-to core", linked_to(peers / "ompi5")
    ucx = f"{ompi5} --mca pml ucx --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any"
    found = {
        "ompi4": (f"{ompi4} --mca pml ob1 --mca btl self,vader", cc4),
        "ompi5": (f"{ompi5} --mca pml ob1 --mca btl self,sm", cc5),
        "ucx": (f"{ucx} -x UCX_TLS=sm,self", cc5),
        "ucx-tuned": (f"{ucx} -x UCX_TLS=posix,self", cc5),
        "mpich5": (f"{peers}/mpich5/bin/mpiexec -np 2 -bind-to core", linked_to(peers / "mpich5")),
    }
    if (peers / "intel").exists():
        found["intel"] = intel(peers / "intel", "shm")
    return found | {C: (ours, stand_in), PLUGIN: (plugin, cc4)}


@cache
def build(source: str, compiler: tuple[str, ...], scratch: Path) -> Path:
    out = Path(tempfile.mkdtemp(dir=scratch)) / Path(source).stem
    flags = "-O2", "-Wall", "-Wextra", "-Werror"
    subprocess.run([compiler[0], *flags, HERE / source, "-o", out, *compiler[1:]], check=True)
    return out
