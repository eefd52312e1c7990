#!/bin/sh
# Builds an sdist, and a wheel from that, then runs the main job from the wheel, outside the checkout.
set -eu
cd "$(dirname "$0")/.."
. scripts/environment.sh
work=$(mktemp -d)

clean_up() {
    # The process that compiles kernels may outlast a short job, and it writes in this folder.
    for _ in $(seq 60); do
        [ -n "$(find "$work/cache" -name '*.compiling' 2> /dev/null)" ] || break
        sleep 1
    done
    rm -rf "$work"
}
trap clean_up EXIT

install_into .venv build
.venv/bin/python -m build --outdir "$work/dist" > "$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
install_into "$work/venv" "$work"/dist/*.whl
git ls-files gpu_iforest > "$work/files"
cd "$work"

installed=$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
while read -r file; do
    [ -f "$installed/$file" ] || { echo "the wheel lacks $file" >&2; exit 1; }
done < files
venv/bin/python -m gpu_iforest --version
export XDG_CACHE_HOME="$work/cache"  # so that the CPU kernels are compiled from the wheel
main_job venv/bin/gpu-iforest compiled --backend cpu
main_job venv/bin/gpu-iforest reference --backend numpy
cmp compiled/scores.csv reference/scores.csv
echo "The wheel holds every file, and its kernels agree with the reference."
