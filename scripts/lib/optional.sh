# shellcheck shell=bash disable=SC2154
# Fetches the libraries that sparch can do without, where it can. Each function prints where its
# library is, or nothing. With SPARCH_OPTIONAL=off, both are left out.

# keep_licenses PREFIX: packages ship with them, and conda leaves them in its own cache.
keep_licenses() {
  local record package
  mkdir "$1/licenses"
  for record in "$1"/conda-meta/{onnxruntime-cpp,libstdcxx}-[0-9]*.json; do
    package=$(sed -n 's/.*"extracted_package_dir": "\([^"]*\)".*/\1/p' "$record")
    [[ ! -d $package ]] || find "$package" -path '*/licenses/*' -type f -printf '\n---- %P\n\n' -exec cat {} ';' \
      >"$1/licenses/$(basename "$record" .json)"
  done
}

fetch_onnxruntime() {
  local home=$cache/onnxruntime-1.24.2 conda
  if [[ -n ${ONNXRUNTIME_ROOT:-} ]]; then
    echo "$ONNXRUNTIME_ROOT"
    return
  fi
  if [[ ! -f $home/fetched ]] && conda=$(command -v micromamba || command -v mamba || command -v conda); then
    say "Fetching ONNX Runtime"
    quietly "$conda" create --yes --prefix "$home" --override-channels --channel conda-forge \
      'onnxruntime-cpp=1.24.2=*cpu' && touch "$home/fetched"
  fi
  if [[ -f $home/fetched ]]; then
    [[ -d $home/licenses ]] || keep_licenses "$home"
    echo "$home"
  else
    say "No ONNX Runtime was fetched, so unless the system has it, models with a dense head are refused.
   To serve those, install micromamba or conda, or set ONNXRUNTIME_ROOT, and run this again."
  fi
}

# Apache's own wheel has the C++ libraries. conda-forge's would bring a second Protobuf.
fetch_arrow() {
  if (need_python arrow >&2); then
    echo "$venv"/lib/python3*/site-packages/pyarrow
  else
    say "Arrow was not fetched, so unless the system has it, sparch score cannot use Parquet."
  fi
}

# optional_flags PRESET: prints CMake's flags for them, one on each line.
optional_flags() {
  local onnxruntime=OFF arrow=OFF
  # The other presets are for code that needs neither, or for a bundle that must stay small.
  if [[ $1 =~ ^(release|asan|deb)$ && ${SPARCH_OPTIONAL:-on} != off ]]; then
    onnxruntime=$(fetch_onnxruntime)
    arrow=$(fetch_arrow)
  fi
  printf '%s\n' "-DSPARCH_ONNXRUNTIME_ROOT=$onnxruntime" "-DSPARCH_ARROW_ROOT=$arrow"
}
