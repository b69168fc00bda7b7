# Sourced by the other scripts: makes .venv in the checkout, puts it on PATH, and defines install_xqa.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
wheels=$venv/wheel  # holds the one that is installed

[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
export PATH="$venv/bin:$PATH"

install_torch() {
  pip show --quiet torch 2>/dev/null && return
  # With no GPU, the CPU build saves gigabytes of CUDA libraries, where pip's indexes offer it.
  if [ ! -e /dev/nvidiactl ] && [ ! -e /dev/dxg ] && pip install --quiet 'torch==2.13.0+cpu' 2>/dev/null; then return; fi
  pip install torch
}

# Builds a wheel and installs it, unless these very sources are installed. The argument lists extras.
install_xqa() {
  local stamp=$venv/xqa-sources-${1:-plain} digest
  digest=$(cd "$root" && find cmake csrc xqa CMakeLists.txt pyproject.toml setup.py -type f ! -name '*.pyc' ! -name '*.so' \
    ! -path 'xqa/_cubins/*' -exec sha256sum {} + | sort | sha256sum)
  [ "$(cat "$stamp" 2>/dev/null)" = "$digest" ] && return
  echo "Building xqa and installing it into $venv; the first time takes a few minutes." >&2
  rm -rf "$venv"/xqa-sources-* "$wheels"
  install_torch
  pip wheel --quiet --no-deps --wheel-dir "$wheels" "$root"
  pip install --quiet --no-deps --force-reinstall "$wheels"/*.whl
  pip install --quiet numpy "$(echo "$wheels"/*.whl)${1:+[$1]}"
  echo "$digest" | tee "$venv/xqa-sources-plain" >"$stamp"
}
