#!/usr/bin/env bash
# Cross-compiles the extension and runs pytest, with these arguments, in an arm64 Python under qemu-user.
# Needs Debian with g++-aarch64-linux-gnu and qemu-user, and `make install`. Everything else goes into $ARM.
set -euo pipefail
cd "$(dirname "$0")/../../.."
ARM=${ARM:-$PWD/build/arm64}
root=$ARM/root
PATH=$PWD/.venv/bin:$PATH

# Unpacks an arm64 Python, without installing it.
if [ ! -d "$root" ]; then
  mkdir -p "$ARM"/apt/{lists,archives}/partial
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$ARM/apt"
       -o Dir::State="$ARM/apt" -o Dir::State::status=/dev/null)
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$ARM"/apt/archives/*.deb; do dpkg --extract "$package" "$root.new"; done
  mv "$root.new" "$root"
fi
version=$(readlink "$root/usr/bin/python3" | tr -dc 0-9.)

# Later releases of torch bring CUDA with them on arm64. pip would give this one the dependencies of the host's.
install=(python -m pip install --quiet --target "$ARM/packages.new" --only-binary :all:
         --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
if [ ! -d "$ARM/packages" ]; then
  "${install[@]}" --no-deps torch==2.9.1
  "${install[@]}" --constraint constraints.txt filelock fsspec jinja2 networkx sympy numpy psutil pytest hypothesis \
    transformers
  mv "$ARM/packages.new" "$ARM/packages"
fi

# Tests that start Python again find this script in sys.executable.
cat > "$ARM/python" << END
#!/bin/sh
exec qemu-aarch64 -cpu ${CPU:-neoverse-n1} -L "$root" -E PYTHONHOME="$root/usr" -0 "$ARM/python" "$root/usr/bin/python3" "\$@"
END
chmod +x "$ARM/python"

cmake -S . -B "$ARM/build" -G Ninja --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DPython_EXECUTABLE="$(command -v python)" -DPython_INCLUDE_DIR="$root/usr/include/python$version"
cmake --build "$ARM/build"
rm -rf "$ARM/src" && cp -r src "$ARM/src"
cp "$ARM"/build/_native*.so "$ARM/src/longstride/kernels/cpu/_native.so"
PYTHONPATH=$ARM/src:$ARM/packages exec "$ARM/python" -m pytest -m "not gpu" "$@"
