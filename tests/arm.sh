#!/usr/bin/env bash
# The kernel tests on Arm, under qemu: arm.sh VENV [pytest's arguments]. It needs Debian's qemu-user-static and mmdebstrap.
set -euo pipefail
venv=$(realpath "$1") && shift
root=$venv/arm
cd "$(dirname "$0")/.."

if [ ! -e "$root/ready" ]; then
    rm -rf "$root"
    mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6,libgomp1 bookworm "$root"
    # torch only gives the references here. Its later Arm wheels need CUDA's libraries.
    "$venv/bin/uv" pip install --quiet --python "$venv" --target "$root/site" --python-version 3.11 \
        --python-platform aarch64-manylinux_2_36 --only-binary :all: --overrides <(echo torch==2.9.1) \
        -c <(grep -v '^torch=' constraints.txt) -r pyproject.toml pytest pytest-timeout pytest-xdist hypothesis flask
    touch "$root/ready"
fi

# qemu shows the host's /proc/cpuinfo, so Numba is told the processor. A test that starts a process cannot run.
cpu=${CPU:-neoverse-n1}
env -u PYTHONDONTWRITEBYTECODE PYTHONPATH="$root/site" NUMBA_CPU_NAME="$cpu" NUMBA_CPU_FEATURES=+neon \
    NUMBA_CACHE_DIR="$root/kernels" qemu-aarch64-static -L "$root" -cpu "$cpu" "$root/usr/bin/python3" -m pytest \
    tests/kernels/test_{codings,kernels,team}.py --timeout 0 -m "not slow" -k "not without_conversion" "$@"
